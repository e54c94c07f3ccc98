"""Compares a back end with the reference in float64."""

import contextlib

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import stereosr_kernels as sk

# Largest error, as a share of the largest exact value: a few roundings of each format.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def normal(*shape, scale=1.0):
    return torch.randn(shape) * scale


def assert_close(actual, exact, tolerance, name="result"):
    assert actual.shape == exact.shape, name
    error = (actual.detach().cpu().double() - exact).abs().max().item()
    # What cancels to zero, as the gradient of a softmax over one key does, is measured against the inputs' scale.
    largest = exact.abs().max().item()
    bound = tolerance * (largest if largest > 1e-6 else 1.0)
    assert error <= bound, f"{name}: error {error:.3g} exceeds {bound:.3g}"


def _evaluate(function, inputs, prepare, context, gradients):
    leaves, structure = tree_flatten(inputs)
    leaves = [prepare(x).requires_grad_(gradients) if isinstance(x, torch.Tensor) else x for x in leaves]
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    before = [x.detach().clone() for x in tensors]
    with context:
        results = tree_leaves(function(**tree_unflatten(leaves, structure)))
    named = {f"result {index}": result for index, result in enumerate(results)}
    if gradients:
        generator = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(r.shape, generator=generator).bfloat16().to(r) for r in results]
        tensors += cotangents
        before += [x.clone() for x in cotangents]
        found = torch.autograd.grad(results, tensors[: -len(cotangents)], cotangents)
        names = [name for name, value in inputs.items() for x in tree_leaves(value) if isinstance(x, torch.Tensor)]
        named |= {f"gradient {index} ({names[index]})": gradient for index, gradient in enumerate(found)}
    assert all(torch.equal(x, copy) for x, copy in zip(tensors, before, strict=True)), "an input was modified"
    return named


def check_against_float64(function, inputs, device, dtype=torch.float32, autocast=False, gradients=True, slack=1):
    """Runs `function(**inputs)` on the current back end, and checks its results and all gradients.

    With `autocast`, the inputs stay float32 and `dtype` is autocast's. `slack` is for chains and large scores.
    """
    stored = torch.float32 if autocast else dtype
    with sk.backend("reference"):
        exact = _evaluate(function, inputs, lambda x: x.to(stored).double(), contextlib.nullcontext(), gradients)
    precision = torch.autocast(device, dtype) if autocast else contextlib.nullcontext()
    actual = _evaluate(function, inputs, lambda x: x.to(device, stored, copy=True), precision, gradients)
    for name, value in actual.items():
        assert_close(value, exact[name].detach(), slack * TOLERANCE[dtype], name)
