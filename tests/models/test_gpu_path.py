import copy

import pytest
import torch

import stereosr_models as sm
from benchmarks.case import randomise
from benchmarks.emulation import emulated_gpu
from tests.support.accuracy import TOLERANCE, assert_close


@torch.no_grad()
def test_a_whole_network_matches_float64_on_the_gpu_kernels():
    pytest.importorskip("triton")
    # A box smaller than the crop, so that pooling is local.
    model = sm.build("cvhssr-t", pool_box=(2, 4)).eval()
    randomise(model)
    pair = torch.rand(1, 6, 3, 7)
    with emulated_gpu():
        result = model(pair)
    assert_close(result, copy.deepcopy(model).double()(pair.double()), TOLERANCE[torch.float32])
