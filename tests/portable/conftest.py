from tests.datasets.conftest import write_image  # noqa: F401
