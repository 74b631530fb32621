"""What we need of PyTorch that has no public name. After an upgrade of PyTorch, look here first."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils import _pytree

tree_map_only = _pytree.tree_map_only
assert_on_device = torch._assert_async  # the host does not wait for the answer
assume_in_trace = torch._check  # of a size that depends on values
plain_torch_function = torch._C._disabled_torch_function_impl  # with it, operations on a subclass give plain tensors
in_func_transform = torch._C._are_functorch_transforms_active  # vmap, grad and the others of torch.func
has_avx512_bf16 = torch.cpu._is_avx512_bf16_supported

# One launch for a whole list of tensors.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_div = torch._foreach_div
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sub = torch._foreach_sub
foreach_zero_ = torch._foreach_zero_

_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_tracing_mode() -> bool:
    """Whether `make_fx` or fake tensors are at work."""
    return in_dispatch_mode() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def has_kernel_for(op: str, device_type: str) -> bool:
    key = torch._C._dispatch_key_for_device(device_type)
    return torch._C._dispatch_has_kernel(op) and torch._C._dispatch_has_kernel_for_dispatch_key(op, key)


def enable_amx() -> bool:
    """Ask the system for the use of Intel's matrix units, and return whether we have them."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs a hook, its own or a global one."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return bool(nn.modules.module._has_any_global_hook())


class StaysFp32(nn.Module):
    """A module whose tensors stay fp32 through `.half()` and `.bfloat16()`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            narrowed = converted.is_floating_point() and converted.dtype.itemsize < 4
            return tensor.to(converted.device, torch.float32) if narrowed else converted

        return super()._apply(convert, recurse)


def end_workers(loader_iterator: Any) -> None:
    """End the worker processes behind a DataLoader's iterator."""
    loader_iterator._shutdown_workers()
    for worker in loader_iterator._workers:
        worker.kill()  # one that is stuck in a read has ignored the loader's SIGTERM


def found_overflow(scaler: GradScaler, optimizer: Optimizer) -> Tensor:
    """Whether the gradients that `scaler` has just looked at were not all finite, as a bool on the device."""
    return torch.stack([*scaler._found_inf_per_device(optimizer).values()]).any()


def scaler_tensors(scaler: GradScaler) -> list[Tensor]:
    """The tensors that `scaler.update` changes."""
    return [tensor for tensor in (scaler._scale, scaler._growth_tracker) if tensor is not None]


def forget_unfinished_step(scaler: GradScaler) -> None:
    scaler._per_optimizer_states.clear()


def silence_uncaptured_warning(optimizer: Any) -> None:
    """PyTorch warns that a capturable optimiser is slower outside a CUDA graph, which a fused one is not."""
    optimizer._warned_capturable_if_run_uncaptured = True


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Tell the allocator that a capture has ended. It does not notice when CUDA voids one."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Ask torch.compile for a graph that serves every size of this dimension, if it can make one."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def dynamo_settings(**settings: Any) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(**settings)


def lazy_graph_modules() -> AbstractContextManager[Any]:
    """In this context, a tracer writes and compiles Python for a graph only when the graph is run."""
    from torch.fx._lazy_graph_module import _use_lazy_graph_module

    return _use_lazy_graph_module(True)
