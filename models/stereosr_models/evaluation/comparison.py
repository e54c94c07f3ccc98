"""A picture of crops: bicubic, result and truth, side by side."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin

_CROP, _ZOOM, _CAPTION, _GAP = 144, 2, 20, 4

Panel = tuple[str, np.ndarray]
"""A caption, and H x W x 3 uint8 levels."""


def hardest_crops(panels: Sequence[Panel]) -> list[Panel]:
    """The same crop of each panel, where the first is furthest from the last. No other panel has a say."""
    error = np.square(panels[0][1].astype(np.float32) - panels[-1][1]).sum(2)
    rows, columns = (range(0, max(side - _CROP, 0) + 1, _CROP // 2) for side in error.shape)
    crops = [(slice(y, y + _CROP), slice(x, x + _CROP)) for y in rows for x in columns]
    crop = max(crops, key=lambda crop: error[crop].sum())
    return [(caption, levels[crop].copy()) for caption, levels in panels]


def encode_comparison(rows: Sequence[Sequence[Panel]], suffix: str, comment: str) -> bytes:
    across, down = _CROP * _ZOOM + _GAP, _CROP * _ZOOM + _CAPTION
    sheet = Image.new("RGB", (len(rows[0]) * across - _GAP, len(rows) * down), "white")
    for y, row in enumerate(rows):
        for x, (caption, levels) in enumerate(row):
            cell = Image.new("RGB", (across - _GAP, down), "white")
            ImageDraw.Draw(cell).text((2, 2), caption, fill="black", font_size=14)
            cell.paste(Image.fromarray(levels.repeat(_ZOOM, 0).repeat(_ZOOM, 1)), (0, _CAPTION))
            sheet.paste(cell, (x * across, y * down))
    file, text = io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_text("comment", comment)
    sheet.save(file, Image.registered_extensions().get(suffix.lower(), "PNG"), pnginfo=text, comment=comment)
    return file.getvalue()
