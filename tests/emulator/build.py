"""Host builds for the tests: the stand-in driver, and the .cu and .cpp kernels under AddressSanitizer and UBSan."""

import functools
import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from detector.ops.backend import cpu, cuda
from detector.ops.backend.sources import DTYPES, KERNELS
from detector.runtime.paths import cache_folder

HERE = Path(__file__).parent
_BUILDS = cache_folder().absolute() / "tests"  # read once: builds run in the background while tests move the cache
OPS = sorted(path.stem for path in KERNELS.glob("*.cu"))
# Every build that the launcher can ask for, as (op, dtype, channels per load).
VARIANTS = [
    (op, dtype, pack)
    for op in OPS
    for dtype in DTYPES
    for pack in ((16 // dtype.itemsize, 1) if "PACK" in (KERNELS / f"{op}.cu").read_text() else (1,))
]
_SANITIZERS = ["-O0", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


@functools.cache
def sanitizer_runtime():
    """The libraries to preload into Python, or None without Linux, g++ and its sanitizers."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return None
    paths = [_ask_compiler(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    return paths if all(Path(path).is_absolute() for path in paths) else None


def uncached():
    """Options that turn off NVRTC's own cache, which calls into the driver and gives no report on a hit."""
    return ["--no-cache"] if cuda.nvrtc_version() >= (12, 9) else []


def driver():
    sources = "".join(f'#include "{name}"\n' for name in ("scheduler.cpp", "driver.cpp"))
    return _compiled("libcuda.so.1", sources, ["-O2", "-fcf-protection=none", "-Wl,-soname,libcuda.so.1", "-ldl"], HERE)


def emulated_kernels(op, dtype, pack, folder=KERNELS):
    kernels = re.findall(r"^KERNEL\((.*?)\)", (folder / f"{op}.cu").read_text(), re.MULTILINE)
    source = f'#include "cuda.h"\n#include "{op}.cu"\n' + "".join(f"EXPORT_KERNEL({kernel})\n" for kernel in kernels)
    # __FMA__ makes multiply_add round once, as on a GPU.
    flags = [*_SANITIZERS, *cuda.defines(dtype, pack), "-D__FMA__", "-Wl,-Bsymbolic", str(driver())]
    flags.append("-fno-gnu-unique")  # or the builds for all dtypes would share one copy of a template's shared memory
    flags.append(f"-D__CUDA_ARCH__={800 if dtype == torch.bfloat16 else 900}")  # so that both kinds of atomics run
    return _compiled(f"{op}.so", source, flags, folder)


def sanitized_cpu_kernels(op, dtype, folder=KERNELS):
    """Two dtypes take the flags that most machines get; the others take the last resort, with its own threads."""
    optional = cpu._OPTIONAL_FLAGS[0 if dtype in (torch.float16, torch.float32) else -1]
    flags = [*optional, *_SANITIZERS, f"-DSTORAGE={DTYPES[dtype]}"]
    return _compiled(f"{op}.so", f'#include "{op}.cpp"\n', flags, folder)


@functools.cache
def _ask_compiler(*questions):
    return subprocess.run(["g++", *questions], capture_output=True, text=True, check=True).stdout.strip()


def _compiled(name, source, flags, folder):
    """Built once for all processes and runs, until the text of a file that it includes changes."""
    import fcntl

    flags = [*cpu._FLAGS, *flags]
    key = repr((_with_includes(source, folder), flags, _ask_compiler("--version"), cpu._processor()))
    path = _BUILDS / hashlib.sha256(key.encode()).hexdigest()[:16] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_name("partial")
            command = ["g++", f"-I{folder}", f"-I{HERE}", "-xc++", "-", "-xnone", *flags, "-o", str(partial)]
            result = subprocess.run(command, input=source, capture_output=True, text=True)
            if result.returncode:
                raise OSError(f"g++ cannot build {name}:\n{result.stderr}")
            partial.replace(path)
    return path


def _with_includes(text, folder):
    paths = [folder / name if (folder / name).exists() else HERE / name for name in re.findall('#include "(.*)"', text)]
    return [text, *(_with_includes(path.read_text(), folder) for path in paths)]
