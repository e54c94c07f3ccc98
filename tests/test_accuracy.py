import itertools

import pytest
import torch

from tests.support.accuracy import Comparison, check_against_float64, normal


def matmul_with(fault):
    """A matmul whose first half-precision call, the one under test, has a fault. Later calls stand for torch's."""
    calls = itertools.count()
    return lambda a, b: fault(a @ b) if a.dtype != torch.float64 and next(calls) == 0 else a @ b


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("side", [1, 40])
def test_an_error_of_four_roundings_fails(dtype, side):
    inputs = {"a": 1 + normal(side, 32), "b": 1 + normal(32, side)}
    check_against_float64(matmul_with(lambda y: y), inputs, "cpu", dtype)
    with pytest.raises(AssertionError, match="exceeds"):
        check_against_float64(matmul_with(lambda y: y * (1 + 2 * torch.finfo(dtype).eps)), inputs, "cpu", dtype)


def test_one_wrong_tensor_fails_a_joint_check():
    comparison = Comparison(matmul_with(lambda y: y), {"a": normal(9, 32), "b": normal(32, 9)}, "cpu", torch.bfloat16)
    found = comparison.ours()
    comparison.check_jointly(found)
    with pytest.raises(AssertionError, match=r"gradient 1 \(b\) is the worst"):
        comparison.check_jointly(found | {"gradient 1 (b)": found["gradient 1 (b)"] * 1.02})
