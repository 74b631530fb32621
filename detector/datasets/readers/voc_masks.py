"""Pascal VOC's SegmentationObject: for some images, a PNG with a value for each object of the XML file."""

from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_iou

from detector.datasets.annotations import corners
from detector.datasets.locate import FileFinder, folders_at
from detector.datasets.readers.entries import Entry
from detector.datasets.readers.mask_files import read_mask_file
from detector.datasets.readers.source import Reading
from detector.errors import UserError

_MIN_IOU = 0.25  # of a region's box with its object's. Boxes often include hidden parts


def add_voc_masks(entries: list[Entry], label_folder: Path, reading: Reading) -> None:
    """Give the objects their masks, if the set has any."""
    homes = (label_folder, label_folder.parent)
    folder = next((found for home in homes for found in folders_at(home, ["SegmentationObject"])), None)
    finder = FileFinder((".png",))
    for entry in entries:
        if folder and (file := finder.find(folder, f"{entry.image}.png")):
            reading.files_read.add(Path(file))
            try:
                _add_masks(entry, Path(file), reading)
            except UserError as error:
                reading.mask_problems.add("mask files that cannot be read, whose objects keep only their box", error)


def _add_masks(entry: Entry, file: Path, reading: Reading) -> None:
    """Pair regions with objects by their boxes, the best first, since tools do not all keep the objects' order."""
    masks = read_mask_file(file, reading).masks
    boxes = corners(np.array([one.box for one in entry.objects], np.float64).reshape(-1, 4))
    overlaps = box_iou(torch.from_numpy(masks.boxes()).double(), torch.from_numpy(boxes)).nan_to_num().numpy()
    unpaired = dict(enumerate(masks.rle()))
    while overlaps.size and overlaps.max() >= _MIN_IOU:
        region, index = divmod(int(overlaps.argmax()), len(boxes))
        entry.objects[index] = entry.objects[index]._replace(outline=unpaired.pop(region))
        overlaps[region], overlaps[:, index] = 0, 0
    if unpaired:
        kind = "regions in SegmentationObject that fit no object's box, left out"
        reading.mask_problems.add(kind, "{} of {}x{}".format(file, *masks.size[::-1]), len(unpaired))
