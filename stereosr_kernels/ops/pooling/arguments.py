from typing import Any, NamedTuple

import torch
from torch import Tensor

from stereosr_kernels.native.memory import new_map
from stereosr_kernels.runtime.checks import check_map

WHOLE_IMAGE = 1 << 40
"""A box side that no image reaches."""


def at_most(size: Any, limit: int) -> Any:
    # torch.jit.trace gives sizes as tensors.
    return size.clamp(max=limit) if isinstance(size, Tensor) else torch.sym_min(size, limit)


class BoxMean(NamedTuple):
    x: Tensor
    box_height: int
    box_width: int
    dtype: torch.dtype

    def box(self) -> tuple[Any, Any]:
        """The box, clipped to the image. Its sides are symbolic under a trace."""
        return at_most(self.x.shape[2], self.box_height), at_most(self.x.shape[3], self.box_width)

    def check(self) -> None:
        check_map("the input", self.x, self.x)
        if self.box_height < 1 or self.box_width < 1:
            raise ValueError(f"the box must be at least 1 x 1, not {self.box_height} x {self.box_width}")

    def new_outputs(self) -> list[Tensor]:
        batch, channels, height, width = self.x.shape
        rows, columns = self.box()
        rows = 1 if self.box_height == WHOLE_IMAGE else height - rows + 1
        columns = 1 if self.box_width == WHOLE_IMAGE else width - columns + 1
        return [new_map(self.x, self.x.dtype, (batch, channels, rows, columns))]
