from tests.datasets.conftest import load, load_masks, write, write_image, write_voc  # noqa: F401
