"""The images per second that one loader worker makes of 12-megapixel photos, with and without reduced decoding."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image, JpegImagePlugin

from benchmarks.measure import hardware, speed_up, time_rounds
from detector.config.data import AugmentConfig
from detector.datasets.annotations import Category, collect
from detector.loading.loader import TrainingBatches


def write_photo(path: Path, size: tuple[int, int]) -> None:
    """Smooth shapes under a sensor's noise, which at 4032x3024 takes about 3 MB as a phone's files do."""
    random = np.random.default_rng(0)
    scene = Image.fromarray(random.integers(20, 230, (60, 80, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    noisy = np.asarray(scene) + 4 * random.standard_normal((*size[::-1], 1), np.float32)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, help="a JPEG of your own, in place of the generated one")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)  # as in a worker
    with tempfile.TemporaryDirectory() as folder:
        path = options.photo or Path(folder, "photo.jpg")
        if not options.photo:
            write_photo(path, (4032, 3024))
        box = {"box_images": [0], "boxes": [[0, 0, 50, 50]], "box_categories": [0]}
        split = collect(
            path, [Category(1, "a")], image_ids=[1], paths=[str(path)], sizes=[Image.open(path).size[::-1]], **box
        )
        print(f"{hardware(torch.device('cpu'))}; a file of {path.stat().st_size / 1e6:.1f} MB\n")
        print("| resized to | decoded in full | reduced | speed-up |\n| --- | ---: | ---: | ---: |")
        for limits in ((800, 1333), (320, 533)):
            batches = TrainingBatches(split, AugmentConfig(), *limits, seed=0, batch_size=4)

            def in_full(batches: TrainingBatches = batches) -> None:
                with patch.object(JpegImagePlugin.JpegImageFile, "draft"):
                    batches.read(0)

            times = time_rounds([in_full, lambda batches=batches: batches.read(0)], torch.device("cpu"), options.rounds)
            rates = " | ".join(f"{4 / statistics.median(seconds):.1f} images/s" for seconds in times)
            print(f"| {limits[0]} px | {rates} | {speed_up(*times)} |")


if __name__ == "__main__":
    main()
