"""The time of `detector predict` with pictures, as a multiple of the model's calls and the decoding alone.

The sides share one opened model. "Alone" decodes each photo as the model needs it, so a large JPEG at a reduced size,
and then detects in it. The picture of such a photo needs a second decoding, in full, which the last ratio allows for.
"""

import argparse
import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks.command import Table, option_parser
from benchmarks.loading import write_photo
from benchmarks.measure import milliseconds, speed_up, time_rounds
from detector.cli.allocator import keep_freed_memory
from detector.config.composer import compose
from detector.config.inference import PredictConfig
from detector.inference.predict import predict_files
from detector.inference.predictor import Predictor
from detector.inference.sources.inputs import inputs_of
from detector.portable.images import read_options
from detector.runtime.log import log
from detector.runtime.stop import Stop


def compare(source: Path, threshold: float | None, output: Path, options: argparse.Namespace) -> list[str]:
    """Return a row of the table, after checking that both sides find the same."""
    keys = {"checkpoint": options.checkpoint, "device": str(options.device), "source": source, "output": output}
    resolved = compose(PredictConfig, keys | {"draw_threshold": threshold})
    predictor = Predictor.open(resolved)
    if threshold is not None:  # at so low a threshold the caps would be raised, and the model's time would hide ours
        predictor.model.given_keys |= {"max_detections", "test_proposals", "test_candidates"}

    def alone() -> list[np.ndarray]:
        batches = predictor.batches(inputs_of(source, read_options(predictor.model.config)))
        return [np.c_[found.coco_boxes(), found.scores] for _, found in predictor.stream(batches)]

    def alone_with_all_decoding() -> None:
        for one, _ in predictor.stream(predictor.batches(inputs_of(source, read_options(predictor.model.config)))):
            if one.path and one.image.reduction > 1:
                with Image.open(one.path) as image:
                    image.load()

    def command() -> None:
        with patch.object(Predictor, "open", return_value=predictor):
            predict_files(resolved, Stop())

    expected = alone()
    command()
    rows = [[*row["bbox"], row["score"]] for row in json.loads((output / "detections.json").read_bytes())]
    pictures = sum(path.is_file() for path in (output / "pictures").rglob("*"))
    if not np.array_equal(np.reshape(rows, (-1, 5)), np.concatenate(expected)) or pictures != len(expected):
        raise SystemExit(f"{source}: the command's detections or pictures are not those of the model alone")
    *times, with_all = time_rounds([alone, command, alone_with_all_decoding], predictor.device, options.rounds, burst=0)
    per_photo = [milliseconds([seconds / pictures for seconds in side]) for side in times]
    drawn = sum(row[4] >= predictor.counted_score for row in rows)
    ratios = speed_up(times[1], times[0]), speed_up(times[1], with_all)
    return [source.name, str(pictures), f"{drawn / pictures:.0f}", *per_photo, *ratios]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = option_parser(__doc__, rounds=5)
    parser.add_argument("checkpoint", help="a trained model, such as a run of experiment=quick")
    parser.add_argument("--folder", type=Path, help="photos of your own, measured besides the generated ones")
    options = parser.parse_args(arguments)
    keep_freed_memory()  # as the command line does
    size, count = ((640, 480), 3) if options.toy else ((4032, 3024), 24)
    columns = ["source", "photos", "boxes drawn", "alone", "predict", "ratio", "ratio to all decoding"]
    table = Table(options, "Times for one photo.", columns)
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory() as folder:
            generated = Path(folder, "{}x{}".format(*size))
            generated.mkdir()
            write_photo(generated / "0.jpg", size)
            for number in range(1, count):
                shutil.copy(generated / "0.jpg", generated / f"{number}.jpg")
            table.row(*compare(generated, 0.0, Path(folder, "first"), options))  # of no object, so draw every guess
            if options.folder:
                table.row(*compare(options.folder, None, Path(folder, "second"), options))
    finally:
        log.setLevel(level)


if __name__ == "__main__":
    main()
