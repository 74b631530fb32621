"""Paste a set's images into 3x3 mosaics, on which tiles can be compared with the single images.

python -m benchmarks.mosaics aquarium/val.json mosaics/val
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.runtime.files import write_json


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="as data.val")
    parser.add_argument("output", type=Path, help="a folder for the images and annotations.json")
    options = parser.parse_args(arguments)
    config = DataConfig(val=options.source)
    split = load_val(config, load_val(config, None)[0].classes)[0]
    cell, images, boxes = int(split.sizes.max()), [], []
    options.output.mkdir(parents=True, exist_ok=True)
    for first in range(0, len(split), 9):
        picture = Image.new("RGB", (3 * cell, 3 * cell))
        for place, index in enumerate(range(first, min(first + 9, len(split)))):
            left, top = place % 3 * cell, place // 3 * cell
            picture.paste(Image.fromarray(split.decode(index)[0]), (left, top))
            for (x1, y1, x2, y2), label in zip(*(tensor.tolist() for tensor in split.targets(index))):
                box = [left + x1, top + y1, x2 - x1, y2 - y1]
                boxes.append({"id": len(boxes) + 1, "image_id": first, "category_id": label, "bbox": box})
        picture.save(options.output / f"{first}.jpg", quality=95)
        images.append({"id": first, "file_name": f"{first}.jpg", "width": picture.width, "height": picture.height})
    categories = [{"id": label, "name": name} for label, name in enumerate(split.classes, 1)]
    write_json(options.output / "annotations.json", {"images": images, "annotations": boxes, "categories": categories})


if __name__ == "__main__":
    main()
