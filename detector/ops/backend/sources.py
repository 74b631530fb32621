"""The kernel sources: where they are, and the argument struct that each op's header declares."""

import functools
import hashlib
import re
import struct
from collections.abc import Mapping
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
    layout, places = _struct_layout(op)
    words: list[Any] = [0] * (layout.size // 8)
    for name, value in values.items():
        if name not in places:
            raise KeyError(f"{op}.h has no field {name}")
        first, length = places[name]
        if type(value) is int:  # most are
            words[first] = value
        elif length == 1:
            words[first] = _word(value)
        else:
            words[first : first + length] = [*map(_word, value), *[0] * (length - len(value))]
    return layout.pack(*words)


def _word(value: Any) -> Any:
    return value.data_ptr() if hasattr(value, "data_ptr") else value or 0


@functools.cache
def _struct_layout(op: str) -> tuple[struct.Struct, dict[str, tuple[int, int]]]:
    """The struct's format, and each field's first word and length, from the header. Words have 8 bytes: no padding."""
    header = re.sub("//.*", "", (KERNELS / f"{op}.h").read_text())
    body = header.partition("Args {")[2].partition("};")[0]
    layout, places = "", {}
    for declaration in body.split(";")[:-1]:
        kind, name = declaration.strip().rsplit(" ", 1)
        name, _, length = name.rstrip("]").partition("[")
        places[name] = len(layout), int(length or 1)
        layout += ("Q" if kind.endswith("*") else {"i64": "q", "f64": "d"}[kind]) * places[name][1]
    return struct.Struct("=" + layout), places
