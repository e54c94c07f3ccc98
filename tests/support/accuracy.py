"""Compares a back end with the reference in float64."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import stereosr_kernels as sk

# Largest error, as a share of the largest exact value: a few roundings of float32, and one of each half format.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2**-11, torch.bfloat16: 2**-8}
TF32_SLACK = 200
"""Tensor cores cut both operands to float16's digits, without rounding."""
# Some of torch's own sums are far off in half precision, which is no excuse.
_CEILING = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
_ENOUGH_SAMPLES, _REDRAWS = 256, (1.01, 0.99, 1.02, 0.98, 1.03, 0.97, 1.04)


def normal(*shape, scale=1.0):
    return torch.randn(shape) * scale


def _cancels(exact):
    return exact.abs().max().item() <= 1e-6


def _relative_error(actual, exact):
    # What cancels to zero, as the gradient of a softmax over one key does, is measured against the inputs' scale.
    error = (actual.detach().to(exact.device).double() - exact).abs().max().item()
    return error if _cancels(exact) else error / exact.abs().max().item()


def assert_close(actual, exact, tolerance, name="result"):
    assert actual.shape == exact.shape, name
    error = _relative_error(actual, exact)
    assert error <= tolerance, f"{name}: relative error {error:.3g} exceeds {tolerance:.3g}"


def _evaluate(function, inputs, prepare, context, gradients):
    leaves, structure = tree_flatten(inputs)
    leaves = [prepare(x).requires_grad_(gradients) if isinstance(x, torch.Tensor) else x for x in leaves]
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    before = [x.detach().clone() for x in tensors]
    with context:
        results = tree_leaves(function(**tree_unflatten(leaves, structure)))
    named = {f"result {index}": result.detach() for index, result in enumerate(results)}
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


@dataclass(eq=False)
class Comparison:
    """Evaluates `function(**inputs)` and its gradients on the current back end, by torch, and in float64.

    With `autocast`, the inputs stay float32 and `dtype` is autocast's. A `factor` makes them round anew.
    """

    function: Callable
    inputs: dict
    device: str
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    gradients: bool = True
    exact_on: str = "cpu"

    def __post_init__(self):
        self.stored = torch.float32 if self.autocast else self.dtype
        self.exact, self.torchs = functools.cache(self._exact), functools.cache(self._torchs)

    def ours(self, factor=1):
        precision = torch.autocast(self.device, self.dtype) if self.autocast else contextlib.nullcontext()
        return _evaluate(self.function, self.inputs, self._scaled(factor), precision, self.gradients)

    def _scaled(self, factor):
        return lambda x: (x * factor).to(self.device, self.stored)

    def _torchs(self, factor):
        with sk.backend("reference"):
            return self.ours(factor)

    def _exact(self, factor):
        def widen(x):
            return self._scaled(factor)(x).to(self.exact_on, torch.float64)

        with sk.backend("reference"):
            return _evaluate(self.function, self.inputs, widen, contextlib.nullcontext(), self.gradients)

    def check(self, name, value, slack=1):
        """Half precision may be off by twice as much as torch is in that dtype, or by one rounding of the result.

        `slack` is for chains and large scores. It widens float32's tolerance, and never that factor of two.
        """
        exact, tolerance = self.exact(1)[name], slack * TOLERANCE[self.dtype]
        if self.dtype != torch.float32:
            tolerance = TOLERANCE[torch.float32 if _cancels(exact) else self.dtype]
            # Over a few elements torch may be lucky, so its error is then sampled several times.
            for factor in (1, *_REDRAWS[: _ENOUGH_SAMPLES // exact.numel()]):
                if _relative_error(value, exact) > tolerance:
                    tolerance = max(tolerance, 2 * _relative_error(self.torchs(factor)[name], self.exact(factor)[name]))
            if exact.numel() > _ENOUGH_SAMPLES:  # A few sums may all cancel, and then torch's error has no limit.
                tolerance = min(tolerance, slack * _CEILING[self.dtype])
        assert_close(value, exact, tolerance, name)

    def check_jointly(self, values):
        """Holds the root mean square of these tensors' relative errors to twice torch's.

        In a network, one rounding of a pooled value can decide a whole gradient's error. Each is then a single sample.
        """
        names = [name for name in values if not _cancels(self.exact(1)[name])]

        def errors(found, exact):
            return torch.stack([(found[n].to(exact[n]) - exact[n]).norm() / exact[n].norm() for n in names])

        ours = errors(values, self.exact(1))
        torchs = (errors(self.torchs(factor), self.exact(factor)) for factor in (1, *_REDRAWS[:2]))
        worst = f"{names[ours.argmax()]} is the worst, with {ours.max():.3g}"
        assert any(ours.norm() <= 2 * theirs.norm() for theirs in torchs), f"the error exceeds twice torch's; {worst}"


def check_against_float64(function, inputs, device, dtype=torch.float32, autocast=False, gradients=True, slack=1):
    """Runs `function(**inputs)` on the current back end, and checks its results and all gradients."""
    comparison = Comparison(function, inputs, device, dtype, autocast, gradients)
    for name, value in comparison.ours().items():
        comparison.check(name, value, slack)
