"""Fetching pretrained weights by name. The libraries' own caches are used first, so this works offline once fetched."""

import socket
from pathlib import Path
from urllib.parse import urlparse

import torch

from detector.errors import UserError

_TIMEOUT_SECONDS = 10
_HUB_FILE = "model.safetensors"


def from_hub(repository: str) -> Path:
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repository, _HUB_FILE), str):
        return Path(cached)
    url = hub.hf_hub_url(repository, _HUB_FILE)
    try:
        # One request first, because the download itself retries for a long time where there is no network.
        hub.get_session().head(url, timeout=_TIMEOUT_SECONDS)
        return Path(hub.hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # the client's errors differ between its versions
        raise _unreachable(repository, url, error) from error


def from_torchvision_url(url: str, name: str) -> Path:
    """The file in the cache that torchvision itself uses."""
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    if not path.is_file():
        timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(_TIMEOUT_SECONDS)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
        except (OSError, RuntimeError) as error:
            raise _unreachable(name, url, error, f" or put it at {path}") from error
        finally:
            socket.setdefaulttimeout(timeout)
    return path


def _unreachable(name: str, url: str, error: Exception, alternative: str = "") -> UserError:
    reason = str(error).strip().partition("\n")[0][:160]
    backbone = "weights=imagenet needs only a backbone from the Hugging Face hub, and " if name == "coco" else ""
    return UserError(
        f"The weights '{name}' are not on this machine and cannot be downloaded ({reason}).\n"
        f"Fetch {url} elsewhere, then pass weights=FILE{alternative}.\n"
        f"{backbone}weights=null trains from scratch."
    )
