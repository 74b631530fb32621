from tests.datasets.conftest import coco, load, load_coco, write, write_image  # noqa: F401
