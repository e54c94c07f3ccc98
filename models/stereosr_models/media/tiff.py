"""Reads the TIFFs that Pillow cuts to 8 bits, misreads or cannot open."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2


@contextlib.contextmanager
def unusual_page(path: Path) -> Iterator[Any]:
    """tifffile's first page, or None for any file that is Pillow's to read."""
    with path.open("rb") as file:
        if file.read(4) not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
            yield None
            return
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        grey_and_more = page.photometric <= _BLACK_IS_ZERO and page.samplesperpixel > 1
        usual = np.max(page.bitspersample) <= 8 and page.sampleformat == 1 and not grey_and_more
        yield None if usual else page


def levels(page: Any) -> np.ndarray:
    """H x W x C over the whole range of their type, with straight alpha."""
    if page.sampleformat != 1 or page.dtype not in (np.uint8, np.uint16):
        raise ValueError("its values are integers or floats of unknown range; save it as an 8- or 16-bit PNG")
    if page.photometric > _RGB:
        kind = getattr(page.photometric, "name", str(page.photometric)).replace("SEPARATED", "CMYK")
        raise ValueError(f"a {page.bitspersample}-bit {kind} TIFF is not supported; save it as RGB")
    samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    top, count = np.iinfo(samples.dtype).max, 3 if page.photometric == _RGB else 1
    if (stored_top := (1 << page.bitspersample) - 1) != top:
        samples = (samples * np.float32(top / stored_top) + 0.5).astype(samples.dtype)
    colours, alpha = samples[..., :count], samples[..., :0]
    # OpenCV writes alpha without naming it.
    for index, kind in enumerate(page.extrasamples or [_ALPHA] * (samples.shape[2] == count + 1), count):
        if kind in (_PREMULTIPLIED, _ALPHA):
            alpha = samples[..., index : index + 1]
            if kind == _PREMULTIPLIED:
                colours = np.minimum(colours * (np.float32(top) / np.maximum(alpha, 1)) + 0.5, top).astype(alpha.dtype)
            break
    return np.concatenate([top - colours if page.photometric == _WHITE_IS_ZERO else colours, alpha], 2)
