"""The authors' weights: downloaded once, and checked against their hash on every use."""

import hashlib
import http.client
import os
import re
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from stereosr_models.checkpoints.reading import CheckpointError
from stereosr_models.files import atomic_write

ORIGIN = "https://raw.githubusercontent.com/AlexZou14/CVHSSR/252cd388265ab90cc29cc6c39727514d9f98be93/ckpt"
MIRROR_VARIABLE = "STEREOSR_WEIGHTS_URL"
DEFAULT_NAME = "cvhssr-t"
DEFAULT_SCALE = 4
_TIMEOUT_SECONDS = 30
_MOST_BYTES = 64 << 20


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def git_blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class DownloadError(CheckpointError):
    pass


class Weights(NamedTuple):
    file: str
    hash: Callable[[bytes], str]
    digest: str


PUBLISHED = {
    "cvhssr-t-x2": Weights(
        "CVHSSR_Tx2.pth", sha256, "29b5b8643274730102baaf1fe83711bd2d3c67a1c2aaa0bfe06c03da33e764c3"
    ),
    "cvhssr-t-x4": Weights(
        "CVHSSR_Tx4.pth", sha256, "ae8a06b4c2a9fe5fa295fed210adcdffa9535891f68abfc5442bbcf3e0e5daac"
    ),
    "cvhssr-s-x2": Weights("CVHSSR_Sx2.pth", git_blob_id, "f313e6014ad013785689a952fdb563917f45b299"),
    "cvhssr-s-x4": Weights("CVHSSR_Sx4.pth", git_blob_id, "f4f3b8378b89583319378d787ba9cd5d3bcbfd09"),
}


def cache_folder() -> Path:
    return Path(torch.hub.get_dir()) / "stereosr"


def fetch(name: str, scale: int | None = None) -> Path:
    """The cached file of `cvhssr-t-x4`, or of `cvhssr-t` at a scale."""
    full_name = name if re.search(r"-x\d+$", name) else f"{name}-x{DEFAULT_SCALE if scale is None else scale}"
    if full_name not in PUBLISHED:
        asked = name if scale is None else f"{name} at x{scale}"
        raise CheckpointError(f"{asked} is neither a file nor one of the published weights: {', '.join(PUBLISHED)}")
    weights = PUBLISHED[full_name]
    path = cache_folder() / weights.file
    if not path.is_file() or weights.hash(path.read_bytes()) != weights.digest:
        data = _download(weights)
        with atomic_write(path) as file:
            file.write(data)
    return path


def _download(weights: Weights) -> bytes:
    url = f"{os.environ.get(MIRROR_VARIABLE, ORIGIN).rstrip('/')}/{weights.file}"
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            data = response.read(_MOST_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(f"cannot download {url} ({error}); put a copy in {cache_folder()}") from error
    if (digest := weights.hash(data)) != weights.digest:
        raise CheckpointError(f"{url} gave {len(data)} bytes with hash {digest}, not {weights.digest}")
    return data
