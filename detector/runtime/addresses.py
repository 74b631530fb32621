"""Showing a network address without its password."""

import re

ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+):/+(.*)", re.IGNORECASE | re.DOTALL)  # a Path keeps only one of the slashes
# A further @ makes it unclear where the password ends, and so what the host is.
_HOST = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[\w:.%]+])(?::\d+)?)(?:[/?#][^@]*)?", re.DOTALL)


def without_secrets(text: str) -> str:
    """Cut an address that ends the text down to scheme and host. Cameras also take passwords in paths and queries."""

    def shortened(address: re.Match[str]) -> str:
        host = _HOST.fullmatch(address[2])
        return f"{address[1]}://{host[1] if host else '...'}"

    return ADDRESS.sub(shortened, text)
