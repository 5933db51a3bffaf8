"""Finding the class that a `_target_` names."""

import pkgutil
from importlib import import_module
from types import ModuleType
from typing import Any

from easydp.errors import UsageError, suggest


def locate(path: str) -> Any:
    """The object at a dotted path such as `torch.optim.AdamW`, importing modules on the way."""
    parts = str(path).split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise UsageError(f"_target_={path} is not a dotted path: write it like package.module.ClassName.")

    found: Any = _import(parts[0], path)
    if found is None:
        installed = (module.name for module in pkgutil.iter_modules())
        raise UsageError(
            f"_target_={path} was not found: there is no module {parts[0]} in the current folder or among "
            f"the installed packages.{suggest(parts[0], installed)}"
        )
    for depth, name in enumerate(parts[1:], start=1):
        owner, owner_path = found, ".".join(parts[:depth])
        found = getattr(owner, name, None)
        if found is None and hasattr(owner, "__path__"):
            found = _import(f"{owner_path}.{name}", path)
        if found is None:
            submodules = [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))]
            hint = suggest(name, [*dir(owner), *submodules])
            raise UsageError(f"_target_={path} was not found: {owner_path} has no {name}.{hint}")
    return found


def _import(module: str, path: str) -> ModuleType | None:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name == module:
            return None
        raise UsageError(f"_target_={path} needs {error.name}, which is not installed: install it.") from error
