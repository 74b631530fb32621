import pytest

from detector.errors import UserError


@pytest.fixture
def two_images(write_image):
    write_image("images/a.png"), write_image("images/b.png")


@pytest.fixture
def refused(write, load):
    """Check that a file is refused with that message, whether it or its folder is named."""

    def refused(name, content, message):
        write(name, content)
        for path in (".", name):
            with pytest.raises(UserError, match=message):
                load(path)

    return refused
