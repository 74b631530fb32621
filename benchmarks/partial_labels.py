"""Writing a COCO file as two sets, of which the second labels only some classes, to measure what merging them costs.

Train on `data.train=[OUTPUT/full.json,OUTPUT/partial.json]`, and compare the other classes' AP with that from the
whole file. `listed.json` is `partial.json` with every class in its list, so there the other objects are background.
"""

import argparse
import json
from pathlib import Path
from typing import Any


def subset(content: dict[str, Any], images: list[dict[str, Any]], names: list[str]) -> dict[str, Any]:
    categories = [category for category in content["categories"] if category["name"] in names]
    image_ids, category_ids = {image["id"] for image in images}, {category["id"] for category in categories}
    boxes = [
        box for box in content["annotations"] if box["image_id"] in image_ids and box["category_id"] in category_ids
    ]
    return {"images": images, "annotations": boxes, "categories": categories}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--classes", nargs="+", required=True, help="those that every second image keeps")
    args = parser.parse_args()

    content = json.loads(args.labels.read_bytes())
    full = subset(content, content["images"][::2], [category["name"] for category in content["categories"]])
    partial = subset(content, content["images"][1::2], args.classes)
    listed = partial | {"categories": content["categories"]}
    args.output.mkdir(parents=True, exist_ok=True)
    for name, part in ("full", full), ("partial", partial), ("listed", listed):
        (args.output / f"{name}.json").write_text(json.dumps(part))
        print(f"{name}.json: {len(part['images'])} images, {len(part['annotations'])} boxes")


if __name__ == "__main__":
    main()
