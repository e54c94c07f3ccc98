"""Keeps a network that diverges from spoiling a picture.

Trained on shrunk photos, the published weights have never seen detail as sharp as text or stripes, and one caption can
turn a whole result into noise. So that detail is kept from the network, and enlarged bicubically instead.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stereosr_models.ensemble import Enlarge

# On photos the published weights stay under 0.06 and 0.3; divergence goes far beyond 1.
MOST_SHRINK_ERROR, MOST_OVERSHOOT = 0.1, 0.75
DETAIL_LIMITS = (0.22, 0.12, 0.05, 0.0)
"""The strongest pixel-sized detail that each further try lets through. Photos seldom exceed the first."""
GAVE_UP = "the network's result does not shrink back to its input, even a blurred one, so bicubic took its place"


def is_sound(result: Tensor, pair: Tensor) -> bool:
    """Whether a result shrinks back to its input, and stays near [0, 1]."""
    lowest, highest = torch.aminmax(result)
    if not (lowest >= -MOST_OVERSHOOT and highest <= 1 + MOST_OVERSHOOT):
        return False
    error = (F.interpolate(result, pair.shape[2:], mode="bicubic", antialias=True) - pair).abs_()
    # No enlargement within [0, 1] shrinks back to pixel-sized detail of full contrast, so such detail is allowed for.
    return bool(
        error.max() <= MOST_SHRINK_ERROR or (error <= MOST_SHRINK_ERROR + _strength(pair - _blurred(pair))).all()
    )


def _strength(detail: Tensor) -> Tensor:
    return F.max_pool2d(detail.abs().amax(1, keepdim=True), 5, stride=1, padding=2)


def _blurred(x: Tensor) -> Tensor:
    x = F.pad(x, (1, 1, 1, 1), mode="replicate")
    x = (x[:, :, :-2] + 2 * x[:, :, 1:-1] + x[:, :, 2:]) / 4
    return (x[..., :-2] + 2 * x[..., 1:-1] + x[..., 2:]) / 4


def excess_detail(pair: Tensor, limit: float) -> Tensor:
    """What to take from the pair so that its finest detail stays under `limit`. Zero wherever it already does."""
    detail = pair - _blurred(pair)
    return detail * _blurred((1 - limit / _strength(detail).clamp(min=1e-6)).clamp(min=0))


class Guard:
    """Runs a network, repairs its result if that is not sound, and notes how much of the picture was treated."""

    def __init__(self, scale: int) -> None:
        self.scale = scale
        self.treated: list[float] = []
        """For each run, the share of pixels whose detail was enlarged bicubically."""
        self.gave_up = False

    def __call__(self, enlarge: Enlarge, pair: Tensor) -> Tensor:
        result = enlarge(pair)
        if is_sound(result, pair):
            self.treated.append(0)
            return result
        for limit in DETAIL_LIMITS:
            excess = excess_detail(pair, limit)
            if not excess.any():
                continue
            del result
            if is_sound(result := enlarge(pair - excess), pair - excess):
                self.treated.append((excess != 0).any(1).float().mean().item())
                return result.add_(self._bicubic(excess))
        if not result.isfinite().all():
            return result  # Broken weights or too narrow a precision, which is an error and not for us to hide.
        self.gave_up = True
        return self._bicubic(pair)

    def _bicubic(self, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=self.scale, mode="bicubic")

    def remark(self) -> str | None:
        if self.gave_up:
            return GAVE_UP
        if not any(self.treated):
            return None
        share = max(sum(self.treated) / len(self.treated), 0.01)
        return f"repaired: the network diverged, so the sharpest detail, in {share:.0%} of the picture, is bicubic"
