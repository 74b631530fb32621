"""Whether a module is still as we built it, so that a faster path may stand in for its `forward`."""

from torch import nn
from torch.nn.modules import module as global_hooks


def is_unmodified(module: nn.Module | None, *classes: type[nn.Module]) -> bool:
    """Return whether `module` is exactly one of `classes`, and calling it would run only that class's `forward`.

    Wrapping, replacing or parametrizing a layer changes its class, and pruning adds a hook.
    """
    if module is None or type(module) not in classes:
        return False
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or global_hooks._has_any_global_hook()
    )
