"""Paste a set's images into 3x3 mosaics, on which tiles can be compared with the single images.

python -m benchmarks.mosaics aquarium/val.json mosaics/val
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.inference.writers.labels import Labelled, write_labels


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="as data.val")
    parser.add_argument("output", type=Path, help="a folder for the images and annotations.json")
    options = parser.parse_args(arguments)
    config = DataConfig(val=options.source)
    split = load_val(config, load_val(config, None)[0].classes)[0]
    cell, mosaics = int(split.sizes.max()), []
    options.output.mkdir(parents=True, exist_ok=True)
    for first in range(0, len(split), 9):
        picture, objects = Image.new("RGB", (3 * cell, 3 * cell)), []
        for place, index in enumerate(range(first, min(first + 9, len(split)))):
            left, top = place % 3 * cell, place // 3 * cell
            picture.paste(Image.fromarray(split.decode(index)[0]), (left, top))
            for (x1, y1, x2, y2), label in zip(*(tensor.tolist() for tensor in split.targets(index))):
                objects.append((label, [left + x1, top + y1, x2 - x1, y2 - y1]))
        picture.save(options.output / f"{first}.jpg", quality=95)
        mosaics.append(Labelled(first, f"{first}.jpg", *picture.size, objects))
    write_labels("coco", mosaics, list(split.classes), list(range(1, len(split.classes) + 1)), options.output)


if __name__ == "__main__":
    main()
