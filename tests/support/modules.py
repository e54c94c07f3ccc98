import torch

from benchmarks.case import randomise
from tests.support.accuracy import check_against_float64


def check_module(module, inputs, device, dtype=torch.float32, autocast=False):
    """Checks a module's results and all its gradients against its own reference path in float64."""

    def call(inputs, **parameters):
        return torch.func.functional_call(module, parameters, inputs)

    parameters = {name: value.detach() for name, value in randomise(module).named_parameters()}
    check_against_float64(call, {"inputs": inputs, **parameters}, device, dtype, autocast, slack=2)
