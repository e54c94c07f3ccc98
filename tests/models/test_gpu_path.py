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


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")
@pytest.mark.parametrize("name", ["cvhssr-s", "swinfsr-s"])
def test_a_busy_card_repeats_its_bits(name):
    """ptxas before 13.3 can reuse a Hopper product's registers too early, which a small probe may not show."""
    model = sm.build(name, depth=1).eval()
    randomise(model)
    model, pair = model.cuda(), torch.rand(1, 6, 270, 480, device="cuda")
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        first = model(pair)
        assert all(torch.equal(model(pair), first) for _ in range(20))
