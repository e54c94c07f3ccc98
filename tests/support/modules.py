import torch

from tests.support.accuracy import check_against_float64


def randomise(module):
    """Makes every branch matter: fresh residual scales are zero, which would hide any error."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn_like(parameter)
            if name.endswith(("beta", "gamma", "bias")):
                parameter.copy_(0.3 * noise)
            elif parameter.dim() == 1:
                parameter.copy_(1 + 0.1 * noise)
            else:
                parameter.copy_(noise / parameter[0].numel() ** 0.5)
    return module


def check_module(module, inputs, device, dtype=torch.float32, autocast=False, slack=2):
    """Checks a module's results and all its gradients against its own reference path in float64."""

    def call(inputs, **parameters):
        return torch.func.functional_call(module, parameters, inputs)

    parameters = {name: value.detach() for name, value in randomise(module).named_parameters()}
    check_against_float64(call, {"inputs": inputs, **parameters}, device, dtype, autocast, slack=slack)
