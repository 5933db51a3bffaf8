"""Finds the layers that a model repeats."""

from torch import nn


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists whose modules are all of one class and have weights, in order."""
    children = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len({type(child) for child in children}) == 1
    if is_list and next(children[0].parameters(), None) is not None:
        return children
    return [block for child in children for block in repeated_blocks(child)]
