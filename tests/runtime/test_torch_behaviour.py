"""Every op behaves as torch's own do."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import stereosr_kernels as sk
from tests.support.calls import Calls
from tests.support.cases import every_op, small_case
from tests.support.devices import cpu_and_gpu


def tensors(inputs):
    return [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]


def trainable(inputs, prepare=torch.clone):
    return tree_map_only(torch.Tensor, lambda x: prepare(x).detach().requires_grad_(), inputs)


def loss(results):
    return sum(result.float().sin().sum() for result in tree_leaves(results))


def results_and_gradients(function, inputs):
    results = function(**inputs)
    return [*tree_leaves(results), *torch.autograd.grad(loss(results), tensors(inputs))]


@cpu_and_gpu
@every_op
def test_opcheck(device, name):
    if (device, name) == ("cuda", "conv3x3"):
        pytest.skip("on a GPU this op is cuDNN itself")
    function, inputs = small_case(name)
    inputs = trainable(inputs, lambda x: x.to(device))
    results_and_gradients(function, inputs)  # A GPU kernel checks itself on first use, with calls of its own.
    with Calls() as calls:
        results_and_gradients(function, inputs)
    (forward, forward_arguments), (backward, backward_arguments) = calls.ours
    torch.library.opcheck(forward, trainable(forward_arguments))
    torch.library.opcheck(backward, tree_map_only(torch.Tensor, torch.Tensor.detach, backward_arguments))


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 1]


def misaligned(x):
    return (
        torch.cat([x.new_zeros(1), x.movedim(1 % x.dim(), -1).flatten()])[1:]
        .view(x.movedim(1 % x.dim(), -1).shape)
        .movedim(-1, 1 % x.dim())
    )


@every_op
@pytest.mark.parametrize("layout", [with_gaps, misaligned])
def test_any_strides(name, layout):
    function, inputs = small_case(name)
    expected = results_and_gradients(function, trainable(inputs))
    torch.testing.assert_close(results_and_gradients(function, trainable(inputs, layout)), expected)


@every_op
def test_expanded_gradient(name):
    function, inputs = small_case(name)
    inputs = trainable(inputs)

    def gradients():
        return torch.autograd.grad(sum(r.sum() for r in tree_leaves(function(**inputs))), tensors(inputs))

    with sk.backend("reference"):
        expected = gradients()
    torch.testing.assert_close(gradients(), expected, atol=1e-4, rtol=1e-4)


@every_op
def test_empty_batch(name):
    function, inputs = small_case(name, (0, 8, 6, 9))
    inputs = trainable(inputs)
    results = function(**inputs)
    assert all(result.shape[0] == 0 for result in tree_leaves(results))
    for x, gradient in zip(tensors(inputs), torch.autograd.grad(loss(results), tensors(inputs)), strict=True):
        assert torch.equal(gradient, torch.zeros_like(x))


@every_op
def test_inference_mode(name):
    function, inputs = small_case(name)
    inputs = trainable(inputs)
    with torch.inference_mode():
        results = function(**inputs)
    torch.testing.assert_close(results, function(**inputs), atol=0, rtol=0)


@every_op
def test_activation_checkpointing(name):
    function, inputs = small_case(name)
    inputs = trainable(inputs)
    found = results_and_gradients(lambda **inputs: checkpoint(function, use_reentrant=False, **inputs), inputs)
    torch.testing.assert_close(found, results_and_gradients(function, inputs), atol=0, rtol=0)


@every_op
def test_same_bits_with_any_thread_count(name):
    function, inputs = small_case(name, (2, 24, 40, 50))
    threads, runs = torch.get_num_threads(), []
    try:
        for count in (1, 3, 3):
            torch.set_num_threads(count)
            leaves = trainable(inputs)
            results = tree_leaves(function(**leaves))
            runs.append([*results, *torch.autograd.grad(results, tensors(leaves), [r.detach() for r in results])])
    finally:
        torch.set_num_threads(threads)
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], atol=0, rtol=0)


@every_op
def test_each_input_alone_gets_the_same_gradient(name):
    function, inputs = small_case(name)
    inputs = trainable(inputs)
    expected = torch.autograd.grad(loss(function(**inputs)), tensors(inputs))
    for chosen, gradient in zip(tensors(inputs), expected, strict=True):
        for x in tensors(inputs):
            x.requires_grad_(x is chosen)
        assert torch.equal(torch.autograd.grad(loss(function(**inputs)), chosen)[0], gradient)


@pytest.mark.parametrize("name", ["pointwise_norm", "depthwise", "norm_gate", "large_kernel"])
def test_frozen_parameters_launch_nothing(name, monkeypatch):
    function, inputs = small_case(name)
    inputs["x"].requires_grad_()
    for kernel in ("pointwise_conv2d_weight_gradients", "depthwise_conv2d_weight_gradients"):
        monkeypatch.delattr(f"stereosr_kernels._cpu.{kernel}")
    loss(function(**inputs)).backward()
    assert inputs["x"].grad.isfinite().all()


@every_op
def test_second_derivative(name):
    function, inputs = small_case(name)
    inputs = trainable(inputs)

    def penalty_gradients():
        first = torch.autograd.grad(loss(function(**inputs)), tensors(inputs), create_graph=True)
        return torch.autograd.grad(sum(g.square().mean() for g in first), tensors(inputs))

    with sk.backend("reference"):
        expected = penalty_gradients()
    for found, exact in zip(penalty_gradients(), expected, strict=True):
        assert (found - exact).norm() <= 1e-4 * exact.norm()


def test_second_derivative_with_one_tensor_in_several_roles():
    x = torch.randn(1, 4, 2, 5, requires_grad=True)

    def gradient():
        return torch.autograd.grad(loss(sk.ops.epipolar_attention(x, x, x, x)), x, create_graph=True)

    with sk.backend("reference"):
        expected = gradient()
    torch.testing.assert_close(gradient(), expected)


def test_function_transforms_and_forward_mode():
    function, inputs = small_case("norm_gate")
    x = inputs.pop("x")
    leaf = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(loss(function(leaf, **inputs)), leaf)
    torch.testing.assert_close(
        torch.func.grad(lambda x: loss(function(x, **inputs)))(x), expected, atol=1e-4, rtol=1e-4
    )
    with torch.autograd.forward_ad.dual_level():
        dual = loss(function(torch.autograd.forward_ad.make_dual(x, expected), **inputs))
        torch.testing.assert_close(
            torch.autograd.forward_ad.unpack_dual(dual).tangent, expected.square().sum(), atol=0, rtol=1e-4
        )


@every_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_reference_dtypes(name, dtype):
    function, inputs = small_case(name)
    with torch.autocast("cpu", dtype):
        results = tree_leaves(function(**inputs))
        with sk.backend("reference"):
            expected = tree_leaves(function(**inputs))
    assert [result.dtype for result in results] == [result.dtype for result in expected]


@every_op
@pytest.mark.parametrize("target", [torch.float64, "meta"])
def test_float64_and_other_devices_run_the_reference(name, target):
    function, inputs = small_case(name)
    with Calls() as calls:
        results = function(**tree_map_only(torch.Tensor, lambda x: x.to(target), inputs))
    assert not calls.ours
    assert [r.shape for r in tree_leaves(results)] == [r.shape for r in tree_leaves(function(**inputs))]


def test_result_may_be_changed_in_place():
    function, inputs = small_case("pointwise_gain")
    inputs = trainable(inputs)
    expected = results_and_gradients(lambda **inputs: function(**inputs).relu(), inputs)
    torch.testing.assert_close(results_and_gradients(lambda **inputs: function(**inputs).relu_(), inputs), expected)


@every_op
def test_repeated_inference_sees_new_values_and_strides(name):
    function, inputs = small_case(name)
    for layout in (torch.clone, torch.neg, with_gaps, torch._neg_view):
        changed = tree_map_only(
            torch.Tensor, lambda x: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x, inputs
        )
        changed = tree_map_only(torch.Tensor, layout, changed)
        with sk.backend("reference"):
            expected = function(**changed)
        torch.testing.assert_close(function(**changed), expected)


def channels_last(x):
    return x.clone(memory_format=torch.channels_last if x.dim() == 4 else torch.contiguous_format)


@every_op
def test_repeated_training_gives_the_bits_of_the_operator(name):
    """After a first call with the same layouts, later ones skip the dispatcher."""
    function, inputs = small_case(name)
    inputs = trainable(inputs, channels_last)
    with Calls():
        expected = results_and_gradients(function, inputs)
    function(**inputs)
    torch.testing.assert_close(results_and_gradients(function, inputs), expected, atol=0, rtol=0)
    checkpointed = results_and_gradients(lambda **inputs: checkpoint(function, use_reentrant=False, **inputs), inputs)
    torch.testing.assert_close(checkpointed, expected, atol=0, rtol=0)
    (first,) = torch.autograd.grad(loss(function(**inputs)), tensors(inputs)[0], create_graph=True)
    assert first.requires_grad


def test_a_weight_that_is_resized_before_the_backward_pass_is_refused():
    x, weight = channels_last(torch.randn(1, 8, 3, 3)).requires_grad_(), torch.randn(8, 8, requires_grad=True)
    results = [sk.ops.pointwise_conv2d(x, weight) for _ in range(2)]
    weight.data = torch.randn(8, 2)
    for result in results:
        with pytest.raises(ValueError, match="the weight has shape"):
            result.sum().backward()
