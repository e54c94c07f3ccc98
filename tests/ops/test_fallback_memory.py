"""The attention references, which run where the kernels cannot, hold a bounded number of scores in inference."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stereosr_kernels as sk
from stereosr_kernels.ops import chunking
from stereosr_kernels.runtime import self_check
from tests.support import cases

WIDTH = 64
CALLS = {
    "epipolar": (sk.ops.epipolar_attention, lambda: cases.epipolar_inputs((1, 2, 16, WIDTH))),
    "projected": (sk.ops.stacked_epipolar_attention, lambda: cases.projected_epipolar_inputs((2, 2, 16, WIDTH))),
    "window": (sk.ops.window_attention, lambda: cases.window_inputs(1, (4, 4), (8, 8), 1, 2, roll=(3, 4))),
}


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "MOST_SCORES", 3 * WIDTH**2)


@pytest.mark.parametrize("name", CALLS)
def test_chunks_give_the_same_result(name):
    function, inputs = CALLS[name][0], CALLS[name][1]()
    with sk.backend("reference"), LargestTensor() as largest:
        found = function(**inputs)
    assert largest.elements == chunking.MOST_SCORES
    torch.testing.assert_close(found, function(**inputs))


@pytest.fixture
def softmax_sizes(monkeypatch):
    sizes, softmax = [], torch.Tensor.softmax
    monkeypatch.setattr(torch.Tensor, "softmax", lambda x, axis: sizes.append(x.numel()) or softmax(x, axis))
    return sizes


def test_after_a_failed_self_check(monkeypatch, softmax_sizes):
    monkeypatch.setattr(self_check, "trusted", lambda *_, **__: False)
    inputs = CALLS["projected"][1]()
    inputs["weight"][0].requires_grad_()
    with sk.backend("gpu"):
        sk.ops.stacked_epipolar_attention(**inputs)
    assert max(softmax_sizes) == chunking.MOST_SCORES


def test_under_torch_compile(softmax_sizes):
    inputs = CALLS["epipolar"][1]()
    torch.compiler.reset()
    with sk.backend("reference"):
        found = torch.compile(sk.ops.epipolar_attention, fullgraph=True, backend="aot_eager")(**inputs)
    assert max(softmax_sizes) == chunking.MOST_SCORES
    torch.testing.assert_close(found, sk.ops.epipolar_attention(**inputs))
