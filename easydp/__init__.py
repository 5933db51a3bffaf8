"""Data-parallel training for PyTorch. Names load on first use, so the command line starts without torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from easydp.callbacks.base import Callback
    from easydp.parallel.wrapper import EasyDataParallel
    from easydp.recipe import Recipe

__all__ = ["Callback", "EasyDataParallel", "Recipe"]

_HOMES = {
    "Callback": "easydp.callbacks.base",
    "EasyDataParallel": "easydp.parallel.wrapper",
    "Recipe": "easydp.recipe",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'easydp' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
