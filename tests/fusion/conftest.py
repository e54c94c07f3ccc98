import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import stereosr_kernels as sk
from tests.support.calls import Calls


@pytest.fixture(autouse=True)
def _small_maps_run_kernels(request):
    if "usual_sizes" not in request.node.name:
        request.getfixturevalue("any_size_pays")


@pytest.fixture
def kernels_run_by():
    def run(model, *inputs, **keywords):
        with Calls() as calls:
            model(*inputs, **keywords)
        return [op.__name__.split(".")[0] for op, _ in calls.ours]

    return run


@pytest.fixture
def fuse_and_compare():
    """Fuses a model, and holds its results, their strides and all gradients to those of an untouched copy."""

    def evaluate(model, inputs):
        torch.manual_seed(5)
        results = tree_leaves(model(*inputs))
        loss = sum((result * torch.randn(result.shape).to(result.device)).sum() for result in results)
        parameters = [p for p in model.parameters() if p.requires_grad]
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
        return results, torch.cat([gradient.flatten() for gradient in gradients])

    def run(model, *inputs, **options):
        original = copy.deepcopy(model)
        report = sk.fuse(model, **options)
        for training in (True, False):
            results, gradient = evaluate(model.train(training), inputs)
            expected, expected_gradient = evaluate(original.train(training), inputs)
            for result, exact in zip(results, expected, strict=True):
                assert (result - exact).abs().max() <= 1e-4 * exact.abs().max()
                assert result.stride() == exact.stride()
            assert (gradient - expected_gradient).norm() <= 1e-3 * expected_gradient.norm()
        return report

    return run
