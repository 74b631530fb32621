import numpy as np

from detector.datasets.objects import Objects
from detector.datasets.segmentations import Segmentations
from detector.loading.sample import Sample
from detector.loading.sample_masks import SampleMasks


def sample_of(image, boxes=(), labels=(), masks=None, **columns):
    if masks is not None:
        columns["segmentations"] = SampleMasks.of_outlines(Segmentations.pack(masks.rle()), masks.size)
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Sample(image, Objects(boxes=boxes, labels=np.array(labels, np.int64), **columns))
