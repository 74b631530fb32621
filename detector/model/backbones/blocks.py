"""A backbone as a row of blocks, for learning rates that fall towards its input."""

from collections.abc import Iterator

from torch import nn


def trained_blocks(backbone: nn.Module) -> list[list[nn.Parameter]]:
    """Return the trained parameters of each block that has some, from the input on.

    A block is an entry of the innermost lists of modules, like a ResNet's bottleneck. A lone layer, like the norm after
    a transformer's last block, counts as part of the block before it.
    """
    blocks: list[list[nn.Parameter]] = [[]]
    for module, is_block in _parts(backbone):
        if is_block:
            blocks.append([])
        blocks[-1] += [one for one in module.parameters(recurse=is_block) if one.requires_grad]
    return [block for block in blocks if block]


def _parts(module: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    yield module, False
    for child in module.children():
        if _has_layers(child) and not any(map(_lists_blocks, child.modules())):
            yield child, True
        else:
            yield from _parts(child)


def _has_layers(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _lists_blocks(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList) and any(map(_has_layers, module))
