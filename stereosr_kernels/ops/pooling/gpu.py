from torch import Tensor

from stereosr_kernels.runtime.cuda import sum_axis
from stereosr_kernels.runtime.tensors import new_floats

_PIXELS_PER_PART = 128
_ENOUGH_PARTS = 1024  # over the whole batch: several blocks for each processor of the largest cards


def average(out: Tensor, x: Tensor) -> None:
    batch, channels, height, width = x.shape
    rows, columns = out.shape[2:]
    scale = 1 / ((height - rows + 1) * (width - columns + 1))
    if rows == columns == 1:
        parts = min(height * width // _PIXELS_PER_PART, _ENOUGH_PARTS // batch)
        if parts > 1:
            x, whole = new_floats(x, batch, parts, channels), x
            sum_axis("part_sums", x, whole, batch, channels)
        sum_axis("part_sums", out, x, batch, channels, scale)
        return
    column_sums = new_floats(x, batch, rows, width, channels)
    sum_axis("window_sums", column_sums, x, batch, width * channels)
    sum_axis("window_sums", out, column_sums, batch * rows, channels, scale)
