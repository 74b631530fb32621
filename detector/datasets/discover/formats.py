"""The reader of each format, by the name that `sniff.format_of` gives it."""

from collections.abc import Callable

from detector.datasets.readers.coco import read_coco
from detector.datasets.readers.createml import read_createml
from detector.datasets.readers.cvat import read_cvat
from detector.datasets.readers.edge_impulse import read_edge_impulse
from detector.datasets.readers.kitti import read_kitti
from detector.datasets.readers.label_images import LABEL_IMAGES, read_label_images
from detector.datasets.readers.label_studio import read_label_studio
from detector.datasets.readers.labelbox import read_labelbox
from detector.datasets.readers.labelme import read_labelme
from detector.datasets.readers.sagemaker import read_sagemaker
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.readers.table import read_csv
from detector.datasets.readers.via import read_via
from detector.datasets.readers.voc import read_voc
from detector.datasets.readers.yolo import read_yolo

READERS: dict[str, Callable[[Source, Reading], Parsed]] = {
    "COCO": read_coco,
    "Pascal VOC": read_voc,
    "YOLO": read_yolo,
    "LabelMe": read_labelme,
    "CVAT": read_cvat,
    "Label Studio": read_label_studio,
    "CSV": read_csv,
    "CreateML": read_createml,
    "VIA": read_via,
    "KITTI": read_kitti,
    "Edge Impulse": read_edge_impulse,
    "SageMaker": read_sagemaker,
    "Labelbox": read_labelbox,
    LABEL_IMAGES: read_label_images,
}
