"""An int8 export: calibrating on a split's images, and scoring the result beside the fp32 file."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from detector.config.model import ModelConfig
from detector.datasets.annotations import Annotations
from detector.inference.onnx_detector import OnnxDetector
from detector.inference.predictor import Predictor
from detector.inference.sources.inputs import Input
from detector.loading.decoding import DecodedImage
from detector.portable.detecting import tile_pixels
from detector.portable.images import read_options
from detector.portable.runner import graph_input
from detector.portable.tiles import Tiling
from detector.reports.progress import track
from detector.runtime.log import log
from detector.scoring.coco_metrics import score_and_match
from detector.scoring.results import Results

_CALIBRATION_INPUTS = 64
_MAX_AP_LOSS = 0.01


@dataclass(frozen=True)
class Trial:
    """How a file did on the split."""

    megabytes: float
    milliseconds: float  # the median, from an image's pixels to its detections
    aps: dict[str, float]  # AP, and that of each further geometry. A split without boxes has none.


def calibration_inputs(val: Annotations, config: ModelConfig, batch: bool) -> Iterator[dict[str, np.ndarray]]:
    """Yield inputs of the graph from all over the split: whole images, or a few tiles of each."""
    random, tiling = np.random.default_rng(0), Tiling.of(config)
    indices = random.permutation(len(val))[:_CALIBRATION_INPUTS].tolist()
    for index in track(indices, "calibrating"):
        pixels, _ = val.decode(index, read_options(config))
        if tiling is None:
            yield graph_input(pixels, batch)
            continue
        tiles = [tile for level in tiling.levels(*pixels.shape[:2]) for tile in level]
        for number in random.permutation(len(tiles))[: _CALIBRATION_INPUTS // len(indices)]:
            yield graph_input(tile_pixels(pixels, tiles[number]), batch)


def try_file(path: Path, val: Annotations, title: str) -> Trial:
    detector, found, seconds = OnnxDetector(path, {}), [], []
    predictor = Predictor(detector, torch.device("cpu"), "fp32")
    for index in track(range(len(val)), title):
        image = DecodedImage.of(*val.decode(index, read_options(detector.config)))
        start = time.perf_counter()
        found += [one.detections for one in predictor.stream([[Input(image)]])]
        seconds.append(time.perf_counter() - start)
    aps = {}
    if val.labelled:
        aps = score_and_match(val, Results.of(found, val), detector.config.max_detections)[0].aps
    return Trial(path.stat().st_size / 1e6, 1e3 * statistics.median(seconds), aps)


def report(fp32: Trial, int8: Trial, val: Annotations) -> None:
    """Print the two side by side, and warn if int8 loses too much."""
    rows = [["", *fp32.aps, "ms/image", "MB"]]
    for name, trial in (("fp32", fp32), ("int8", int8)):
        aps = [f"{ap:.3f}" for ap in trial.aps.values()]
        rows.append([name, *aps, f"{trial.milliseconds:.1f}", f"{trial.megabytes:.1f}"])
    table = "\n".join(f"{name:4}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in rows)
    log.info(
        f"On the {len(val):,} images of {val.source}, in ONNX Runtime (threads: {torch.get_num_threads()}):\n{table}"
    )
    if not fp32.aps:
        log.warning(f"Warning: {val.source} has no boxes, so what int8 loses in accuracy is unknown.")
    for name, ap in fp32.aps.items():
        if not (loss := ap - int8.aps.get(name, 0.0)) <= _MAX_AP_LOSS:
            log.warning(
                f"Warning: int8 loses {loss:.3f} {name}. "
                "Ship dtype=fp32 unless the speed is worth that. On few images, AP also moves by chance."
            )
