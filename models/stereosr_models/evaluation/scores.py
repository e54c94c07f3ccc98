"""PSNR and SSIM as the stereo super-resolution papers compute them: RGB, 8 bits, no border shaved."""

import statistics
from collections.abc import Collection

import numpy as np
from skimage.metrics import structural_similarity

LEFT_MARGIN = 64
"""High-resolution columns, at any scale, that the Left score leaves out because the right view does not see them."""
BEST_PSNR = 100.0
"""Stands for the infinity of equal pictures, which JSON cannot hold."""
METRICS = ("psnr", "ssim", "psnr_left", "ssim_left")
_SSIM_WINDOW = 7

Scores = dict[str, float | None]
"""By metric. The Left scores are None for a picture no wider than the margin and SSIM's window."""


def psnr(result: np.ndarray, truth: np.ndarray) -> float:
    error = np.mean(np.square(result.astype(np.int32) - truth), dtype=np.float64)
    return float(10 * np.log10(255**2 / error)) if error else BEST_PSNR


def score_pair(result: np.ndarray, truth: np.ndarray) -> Scores:
    """For 2 x H x W x 3 uint8 pairs. The pair scores are the means of the two views' scores."""
    if min(truth.shape[1:3]) < _SSIM_WINDOW:
        raise ValueError(f"SSIM needs pictures of at least {_SSIM_WINDOW}x{_SSIM_WINDOW} pixels")
    (left_ssim, left_map), (right_ssim, _) = (
        structural_similarity(a, b, channel_axis=-1, full=True) for a, b in zip(result, truth, strict=True)
    )
    pair_psnr = (psnr(result[0], truth[0]) + psnr(result[1], truth[1])) / 2
    scores: Scores = {
        "psnr": pair_psnr,
        "ssim": float(left_ssim + right_ssim) / 2,
        "psnr_left": None,
        "ssim_left": None,
    }
    if truth.shape[2] >= LEFT_MARGIN + _SSIM_WINDOW:
        rim = _SSIM_WINDOW // 2  # SSIM averages only the windows that lie wholly inside a picture.
        scores["psnr_left"] = psnr(result[0, :, LEFT_MARGIN:], truth[0, :, LEFT_MARGIN:])
        scores["ssim_left"] = float(left_map[rim:-rim, LEFT_MARGIN + rim : -rim].mean())
    return scores


def mean_scores(scenes: Collection[Scores]) -> Scores:
    columns = {name: [value for scores in scenes if (value := scores[name]) is not None] for name in METRICS}
    return {name: statistics.fmean(column) if len(column) == len(scenes) else None for name, column in columns.items()}
