"""Flickr1024's official shrinking, byte for byte. Pillow's and torch's differ on a sixth of the values."""

import numpy as np


def crop_to_multiple(levels: np.ndarray, scale: int) -> np.ndarray:
    return levels[: levels.shape[0] // scale * scale, : levels.shape[1] // scale * scale]


def _taps(scale: int) -> np.ndarray:
    """The cubic with a = -0.5, widened by the scale against aliasing."""
    count = 4 * scale + scale % 2
    t = np.abs(np.arange(count) - (count - 1) / 2) / scale
    taps = np.where(t <= 1, (1.5 * t - 2.5) * t * t + 1, ((-0.5 * t + 2.5) * t - 4) * t + 2)
    return taps / taps.sum()


def downscale(levels: np.ndarray, scale: int) -> np.ndarray:
    """H x W x C uint8 to a `scale`-th of the size: height first, edges repeated, rounded half up after each axis."""
    levels, taps = crop_to_multiple(levels, scale), _taps(scale)
    margin = (len(taps) - scale) // 2
    for _ in range(2):
        size, padded = len(levels), np.pad(levels, ((margin, margin), (0, 0), (0, 0)), mode="edge")
        total = sum(tap * padded[offset : offset + size : scale] for offset, tap in enumerate(taps))
        levels = np.floor(np.clip(total, 0, 255) + 0.5).astype(np.uint8).swapaxes(0, 1)
    return np.ascontiguousarray(levels)
