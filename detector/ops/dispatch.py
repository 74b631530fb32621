"""How an op meets PyTorch's tracers, and what runs it: our kernel, else torchvision's, else the reference."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, fx, nn

from detector.ops import torchvision_ops
from detector.ops.backend.launch import missing_reason
from detector.runtime.torch_private import in_dispatch_mode, in_func_transform, in_tracing_mode

Function = TypeVar("Function", bound=Callable[..., Any])
_PLAIN = Tensor, nn.Parameter
_UNUSUAL = fx.Proxy, np.generic
_warned_devices: set[torch.device] = set()


def public_op(function: Function) -> Function:
    """Lets a function take NumPy scalars, and makes it one node under `torch.fx`, whose proxies have no shapes."""

    def plain(value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        unusual = [value for value in (*args, *kwargs.values()) if isinstance(value, _UNUSUAL)]
        if not unusual:
            return function(*args, **kwargs)
        for value in unusual:
            if isinstance(value, fx.Proxy):
                return value.tracer.create_proxy("call_function", call, args, kwargs)
        return function(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})

    call.__prepare_scriptable__ = lambda: function  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]


class Operator:
    """The custom op `detector::NAME`, on any device. Its signature is that of `reference`.

    `launcher` runs the kernels in kernels/SOURCE.*. It reads addresses, so no tracer may see it.
    Without them the function NAME of `torchvision_ops` runs if it can, and otherwise `reference`.
    """

    def __init__(self, name: str, source: str, launcher: Callable, fake: Callable, reference: Callable) -> None:
        self.name, self.source, self.launcher, self.reference = name, source, launcher, reference
        schema = torch.library.infer_schema(reference, mutates_args=())
        self.custom_op = torch.library.custom_op(f"detector::{name}", self._run, mutates_args=(), schema=schema)
        self.custom_op.register_fake(fake)

    def __call__(self, *args: Any) -> Any:
        if is_eager(_features(args)) and not _needs_dispatcher(args):
            return self._run(*args)  # the dispatcher would cost a small call more than its kernel does
        # The custom op's backward is a kernel. Without one, autograd has to see the fallback's own steps.
        if not is_exporting() and not self._has_kernel(args) and _needs_gradient(args):
            return self._fall_back(*args)
        return self.custom_op(*args)

    def _run(self, *args: Any) -> Any:
        return self.launcher(*args) if self._has_kernel(args) else self._fall_back(*args)

    def _has_kernel(self, args: tuple[Any, ...]) -> bool:
        features = _features(args)
        return has_kernel(self.source, features.device, features.dtype)

    def _fall_back(self, *args: Any) -> Any:
        device = _features(args).device
        usable = torchvision_ops.runs_on(self.name, device.type)
        with torch.autocast(device.type, enabled=False):
            return (getattr(torchvision_ops, self.name) if usable else self.reference)(*args)


def _needs_gradient(args: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors(args))


def _needs_dispatcher(args: tuple[Any, ...]) -> bool:
    """Whether autograd, a subclass among the tensors or a dispatch mode expects to see the op."""
    for tensor in _tensors(args):
        if type(tensor) not in _PLAIN or (tensor.requires_grad and torch.is_grad_enabled()):
            return True
    return in_dispatch_mode()


def _tensors(args: tuple[Any, ...]) -> list[Tensor]:
    flat = (*args[0], *args[1:]) if isinstance(args[0], list) else args
    return [one for one in flat if isinstance(one, Tensor)]


def _features(args: tuple[Any, ...]) -> Tensor:
    """The tensor whose device and dtype an op runs in."""
    return args[0] if isinstance(args[0], Tensor) else args[0][0]


@torch.compiler.assume_constant_result
def has_kernel(source: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether our kernels run on this device. Where they do not, it warns once."""
    reason = missing_reason(source, device, dtype)
    if reason and device not in _warned_devices:
        _warned_devices.add(device)
        fallback = "torchvision's ops in fp32, or as plain PyTorch"
        warnings.warn(f"detector's ops run on {device} as {fallback}, which is slower: {reason}.", stacklevel=1)
    return reason is None


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether `torch.export` is tracing. Asked directly, PyTorch 2.11 says so under `torch.compile` too."""
    return torch.compiler.is_exporting()


def is_eager(tensor: Tensor) -> bool:
    """Whether this is a plain tensor that nothing traces, so that a kernel may read its address directly."""
    if torch.compiler.is_compiling() or type(tensor) not in _PLAIN or tensor.is_meta:
        return False
    return not (in_tracing_mode() or torch.jit.is_tracing() or in_func_transform())
