import torch

import stereosr_models as sm
from benchmarks.case import randomise
from benchmarks.emulation import emulated_gpu
from tests.support.accuracy import TOLERANCE, assert_close


def result_and_gradients(model, pair):
    result = model(pair)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(result.square().sum(), list(trained.values()))
    return {"result": result.detach(), **dict(zip(trained, gradients, strict=True))}


def test_a_small_network_matches_float64_on_the_gpu_kernels():
    """Its second layer is rolled and masked, and the pair needs padding."""
    model = randomise(sm.build("swinfsr-s", scale=2, width=12, depth=1, layers=2, heads=2, window=(2, 4))).eval()
    pair = torch.rand(1, 6, 3, 7)
    with emulated_gpu():
        found = result_and_gradients(model, pair)
    for name, exact in result_and_gradients(model.double(), pair.double()).items():
        assert_close(found[name], exact, TOLERANCE[torch.float32], name)
