import torch

from benchmarks.case import randomise
from tests.support.accuracy import check_against_float64


def as_function(module, inputs):
    """(function, inputs) for a module with random weights, which are among the inputs."""
    trained = {name: value.detach() for name, value in randomise(module).named_parameters() if value.requires_grad}
    fixed = {
        name: value for name, value in (*module.named_parameters(), *module.named_buffers()) if name not in trained
    }

    def call(inputs, **parameters):
        like = inputs[0]
        moved = {name: x.to(like if x.is_floating_point() else like.device) for name, x in fixed.items()}
        return torch.func.functional_call(module, parameters | moved, inputs)

    return call, {"inputs": inputs, **trained}


def check_module(module, inputs, device, dtype=torch.float32, autocast=False):
    """Checks a module's results and all its gradients against its own reference path in float64."""
    check_against_float64(*as_function(module, inputs), device, dtype, autocast, slack=2)
