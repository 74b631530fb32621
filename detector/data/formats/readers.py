"""The reader of each format, by the name that `sniff.format_of` gives it."""

from collections.abc import Callable

from detector.data.formats.coco import read_coco
from detector.data.formats.createml import read_createml
from detector.data.formats.cvat import read_cvat
from detector.data.formats.edge_impulse import read_edge_impulse
from detector.data.formats.kitti import read_kitti
from detector.data.formats.label_images import LABEL_IMAGES, read_label_images
from detector.data.formats.label_studio import read_label_studio
from detector.data.formats.labelbox import read_labelbox
from detector.data.formats.labelme import read_labelme
from detector.data.formats.sagemaker import read_sagemaker
from detector.data.formats.source import Parsed, Reading, Source
from detector.data.formats.table import read_csv
from detector.data.formats.via import read_via
from detector.data.formats.voc import read_voc
from detector.data.formats.yolo import read_yolo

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
