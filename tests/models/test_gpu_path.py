import copy

import pytest
import torch
import torch.nn.functional as F

import stereosr_models as sm
from benchmarks.case import randomise
from benchmarks.emulation import emulated_gpu
from stereosr_models.devices import PRECISIONS
from tests.support.accuracy import TOLERANCE, Comparison, assert_close
from tests.support.devices import cpu_and_gpu
from tests.support.modules import as_function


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


@pytest.fixture
def shallow(monkeypatch):
    """Builds one stage at its real widths, which decide the kernels' tiles, with nothing random in training."""
    # A rounding that crosses LeakyReLU's kink changes a gradient wholly, which would drown the kernels' own errors.
    for name in ("leaky_relu", "leaky_relu_"):
        monkeypatch.setattr(F, name, lambda x, *_: F.silu(x, inplace=True))

    def build(name):
        options = {"layers": 2, "dropout": 0.0} if name.startswith("swinfsr") else {"pool_box": (3, 7)}
        return sm.build(name, scale=2, depth=1, stochastic_depth=0.0, **options)

    return build


def checked_values(model, pair, device, dtype, **options):
    """The comparison with float64, and the result and gradients that passed it."""
    comparison = Comparison(*as_function(model, (pair,)), device, dtype, dtype != torch.float32, **options)
    found = comparison.ours()
    jointly = {name: value for name, value in found.items() if "gradient" in name and dtype != torch.float32}
    for name in found.keys() - jointly.keys():
        comparison.check(name, found[name], slack=2)
    if jointly:
        comparison.check_jointly(jointly)
    return comparison, found


@cpu_and_gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["cvhssr-s", "nafssr-t", "swinfsr-s"])
def test_each_family_matches_float64(shallow, device, name, precision):
    checked_values(shallow(name).eval(), torch.rand(1, 6, 11, 29), device, PRECISIONS[precision])


@cpu_and_gpu
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ["cvhssr-s", "swinfsr-s"])
def test_a_busy_card_repeats_its_bits(monkeypatch, shallow, device, name, training):
    """An operand that is overwritten while a Hopper matmul still reads it may show only when every SM has work."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    busy = (16, 6, 30, 90) if training else (1, 6, 270, 480)
    shape, repeats = (busy, 20) if device == "cuda" else ((2, 6, 6, 30), 2)
    model, pair = shallow(name).train(training), torch.rand(shape)
    comparison, first = checked_values(model, pair, device, torch.bfloat16, gradients=training, exact_on=device)
    for _ in range(repeats):
        assert [key for key, value in comparison.ours().items() if not torch.equal(value, first[key])] == []
