import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from stereosr_kernels import ops
from stereosr_kernels.ops.pooling.reference import spread
from tests.support.accuracy import check_against_float64, normal
from tests.support.cases import precisions, shapes


@precisions
@given(shape=shapes(height=20), box=st.none() | st.tuples(st.integers(1, 12), st.integers(1, 30)))
def test_matches_float64(device, dtype, autocast, shape, box):
    torch.manual_seed(0)
    check_against_float64(ops.box_mean, {"x": 1 + normal(*shape), "box": box}, device, dtype, autocast)


def test_published_box_on_a_larger_image(device):
    check_against_float64(ops.box_mean, {"x": 3 + normal(1, 16, 190, 300), "box": (45, 135)}, device)


def test_each_pixel_reads_the_box_around_it():
    x = normal(1, 2, 7, 9).double()
    pooled = spread(ops.box_mean(x, (4, 5)), 7, 9)
    for row, column in itertools.product(range(7), range(9)):
        top, left = min(max(row - 1, 0), 3), min(max(column - 2, 0), 4)
        torch.testing.assert_close(pooled[:, :, row, column], x[:, :, top : top + 4, left : left + 5].mean((2, 3)))


@precisions
def test_global_mean_over_many_parts(device, dtype, autocast):
    check_against_float64(ops.box_mean, {"x": 1 + normal(2, 72, 29, 91)}, device, dtype, autocast)
