from tests.datasets.conftest import load_masks, write  # noqa: F401
