"""The latency of a checkpoint on the CPU, from decoded pixels to final boxes, beside YOLO11n.

python -m benchmarks.latency RUN val.json --yolo ENVIRONMENT/bin/python

Each side is a process of its own, and they take turns. The images are those of the split's commonest size. YOLO11n has
random weights, and an input of the size to which the checkpoint resizes and pads them.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch

import detector
from benchmarks.command import Table, option_parser
from benchmarks.latency_side import ANSWER
from benchmarks.measure import milliseconds, speed_up
from detector.batch import round_up
from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.portable.pixels import resized_size

THIS_TREE = Path(__file__).parents[1]
OURS, PEER = "detector", "YOLO11n"
IMAGE_COUNT = 6
Contender = tuple[str, str]  # a side, and one of its detectors


def common_images(val: Path, classes: list[str], count: int) -> np.ndarray:
    """Return images [N, H, W, 3] of the split's commonest size."""
    split = load_val(DataConfig(val=str(val)), classes)[0]
    sizes, counts = np.unique(split.sizes, axis=0, return_counts=True)
    indices = np.flatnonzero((split.sizes == sizes[counts.argmax()]).all(1))[:count]
    return np.stack([split.decode(index)[0] for index in indices])


def exported(checkpoint: Path, folder: Path, *keys: str) -> str:
    """Export to ONNX, unless the folder has the file already."""
    if not (folder / "model.onnx").exists():
        command = ["export", f"checkpoint={checkpoint}", "format=onnx", f"output={folder}", *keys]
        subprocess.run([sys.executable, "-m", "detector", *command], cwd=THIS_TREE, stdout=sys.stderr, check=True)
    return str(folder / "model.onnx")


def peer_variables(folder: Path) -> dict[str, str]:
    """Return the variables with which Ultralytics sends, fetches and installs nothing, and has settings in `folder`."""
    settings = folder / "Ultralytics"
    settings.mkdir(parents=True, exist_ok=True)
    # It would download this font even when it draws nothing.
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), settings / "Arial.ttf")
    return {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}


@contextmanager
def started(python: str, module: str, job: dict[str, Any], cwd: Path, variables: dict[str, str]) -> Iterator[Any]:
    """Start a side. It takes the benchmarks, and `detector` if it needs that, from this tree."""
    variables = os.environ | variables | {"PYTHONPATH": str(THIS_TREE), "OMP_NUM_THREADS": str(job["threads"])}
    command = [python, "-m", module, json.dumps(job)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=cwd, env=variables) as side:
        yield side


def ask(side: Any, request: str | None = None) -> Any:
    if request:
        side.stdin.write(f"{request}\n".encode())
        side.stdin.flush()
    for line in side.stdout:
        if answer := line.decode(errors="replace").partition(ANSWER)[2]:
            return json.loads(answer)
    raise SystemExit("A side failed; its error is above.")


def report(results: dict[Contender, list[list[float]]], table: Table) -> None:
    """Give each of ours beside the peer in its runtime and dtype, then our fastest file beside the peer's fp32."""
    seconds = {contender: [one[0] for one in rounds] for contender, rounds in results.items()}

    def against(ours: Contender, name: str) -> str:
        rival = seconds.get((PEER, name))
        return speed_up(rival, seconds[ours]) if rival else ""

    for (side, name), times in seconds.items():
        ratio = against((side, name), name) if side == OURS else ""
        table.row(f"{side}, {name}", milliseconds(times), f"{results[side, name][0][1]:.0f}", ratio)
    files = [(side, name) for side, name in seconds if side == OURS and not name.startswith("PyTorch")]
    fastest = min(files, key=lambda contender: statistics.median(seconds[contender]))
    for runtime in ("ONNX Runtime", "OpenVINO"):
        table.row(f"our fastest ({fastest[1]}), against {runtime}, fp32", "", "", against(fastest, f"{runtime}, fp32"))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = option_parser(__doc__, rounds=7)
    parser.set_defaults(device="cpu")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("val", type=Path, help="as `data.val`: the images, and int8's calibration")
    parser.add_argument(
        "--yolo", type=Path, help="the Python of an environment with ultralytics, nncf, ONNX and both runtimes"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    parser.add_argument("--keep", type=Path, help="a folder for the exports, which a later run then reuses")
    options = parser.parse_args(arguments)
    if options.device.type != "cpu":
        parser.error("this benchmark is for the CPU")
    torch.set_num_threads(options.threads)
    checkpoint, val, model = options.checkpoint.resolve(), options.val.resolve(), detector.load(options.checkpoint)
    if model.config.tile:
        parser.error("the checkpoint has tiles, which its bare graph does not cut")
    images = common_images(val, model.classes, 1 if options.toy else IMAGE_COUNT)
    input_size = list(map(round_up, resized_size(*images.shape[1:3], model.config.min_size, model.config.max_size)))

    with ExitStack() as cleanup:
        folder = Path(options.keep or cleanup.enter_context(tempfile.TemporaryDirectory())).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "images.npy", images)
        common = {"images": str(folder / "images.npy"), "threads": options.threads, "cpu_time": options.cpu_time}
        files = {
            "fp32": exported(checkpoint, folder / "fp32"),
            "int8": exported(checkpoint, folder / "int8", "dtype=int8", f"data.val={val}"),
        }
        job = common | {"checkpoint": str(checkpoint), "files": files}
        sides = {OURS: cleanup.enter_context(started(sys.executable, "benchmarks.latency_side", job, folder, {}))}
        if options.yolo:
            job = common | {"input_size": input_size, "classes": len(model.classes)}
            python, variables = str(options.yolo.absolute()), peer_variables(folder)
            sides[PEER] = cleanup.enter_context(started(python, "benchmarks.latency_yolo", job, folder, variables))
        results: dict[Contender, list[list[float]]] = {(side, name): [] for side in sides for name in ask(sides[side])}
        for _ in range(options.rounds):
            for (side, name), rounds in results.items():
                rounds.append(ask(sides[side], name))

    sizes = "{} images of {}x{}, run at {}x{}".format(len(images), *images.shape[2:0:-1], *input_size[::-1])
    setting = f"{sizes}; {'CPU' if options.cpu_time else 'wall'} time. The ratios are speed-ups."
    report(results, Table(options, setting, ("", "an image", "boxes", f"against {PEER}")))


if __name__ == "__main__":
    main()
