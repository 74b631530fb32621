"""The kernel sources: where they are, and the argument struct that each op's header declares."""

import functools
import hashlib
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from detector.runtime.paths import shipped_folder

KERNELS = shipped_folder("kernels")
# In the order of `enum Dtype` in numeric.h.
DTYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}


class BuildError(RuntimeError):
    """A kernel cannot be compiled on this machine."""


def fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def digest() -> str:
    files = sorted(path for path in KERNELS.iterdir() if path.suffix in (".h", ".cu", ".cpp"))
    return fingerprint(b"".join(path.name.encode() + path.read_bytes() for path in files))


def kernel_names(device_type: str) -> dict[str, set[str]]:
    """By op, the kernels that the sources declare for this kind of device."""
    sources = sorted(KERNELS.glob("*.cu" if device_type == "cuda" else "*.cpp"))
    return {path.stem: set(re.findall(r"^KERNEL\((\w+)", path.read_text(), re.MULTILINE)) for path in sources}


def pack_arguments(op: str, values: Mapping[str, Any]) -> bytes:
    """The bytes of the op's struct. Tensors become pointers; fields left out, or None, are zero."""
    layout, lengths = _struct_layout(op)
    if not values.keys() <= lengths.keys():
        raise KeyError(f"{op}.h has no field {sorted(values.keys() - lengths.keys())}")
    words: list[Any] = []
    for name, length in lengths.items():
        value = values.get(name)
        items = value if isinstance(value, Sequence) else [value]
        words += [item.data_ptr() if isinstance(item, torch.Tensor) else item or 0 for item in items]
        words += [0] * (length - len(items))
    return layout.pack(*words)


@functools.cache
def _struct_layout(op: str) -> tuple[struct.Struct, dict[str, int]]:
    """The struct's format and each field's length, read from the header. Fields have 8 bytes, so none is padded."""
    header = re.sub("//.*", "", (KERNELS / f"{op}.h").read_text())
    body = header.partition("Args {")[2].partition("};")[0]
    layout, lengths = "=", {}
    for declaration in body.split(";")[:-1]:
        kind, name = declaration.strip().rsplit(" ", 1)
        name, _, length = name.rstrip("]").partition("[")
        lengths[name] = int(length or 1)
        layout += ("Q" if kind.endswith("*") else {"i64": "q", "f64": "d"}[kind]) * lengths[name]
    return struct.Struct(layout), lengths
