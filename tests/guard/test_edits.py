"""A block computes what its layers say, whatever is done to them."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import stereosr_kernels as sk
from tests.guard.edits import EDITS
from tests.guard.subjects import NAMES, editable_paths, subject

pytestmark = [pytest.mark.usefixtures("any_size_pays"), pytest.mark.filterwarnings("ignore:Full backward hook")]


@functools.cache
def choices(name):
    """Each edit's layers. The block itself can only have its settings changed."""
    (ours, plain), paths = subject(name)[:2], editable_paths(name)
    found = {
        edit: [
            path
            for path in paths
            if all(applies(model.get_submodule(path)) for model in (ours, plain))
            and (path or not edit.endswith(("hook", "wrapper")))
        ]
        for edit, (applies, _) in EDITS.items()
    }
    return {edit: paths for edit, paths in found.items() if paths}


def evaluate(call, model, inputs):
    torch.manual_seed(1)
    leaves = {f"input {index}": x.clone().requires_grad_() for index, x in enumerate(inputs)}
    results = tree_leaves(call(*leaves.values()))
    leaves |= {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    loss = sum((result * torch.linspace(-1, 2, result.numel()).sin().view(result.shape)).sum() for result in results)
    gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, materialize_grads=True)
    return {f"result {index}": result for index, result in enumerate(results)} | dict(
        zip(leaves, gradients, strict=True)
    )


def check(name, edit, path, called_before, compiled):
    ours, plain, shapes, call_ours, call_plain = subject(name)
    inputs, run = [torch.rand(shape) for shape in shapes], functools.partial(call_ours, ours)
    if compiled:
        torch.compiler.reset()
        run = functools.partial(call_ours, torch.compile(ours, backend="aot_eager"))
    if called_before:
        evaluate(run, ours, inputs)
    for model in (ours, plain):
        torch.manual_seed(2)
        EDITS[edit][1](model, path, model.get_submodule(path))
    evaluate(run, ours, inputs)  # Pruning fails only in a second step.
    found, expected = evaluate(run, ours, inputs), evaluate(functools.partial(call_plain, plain), plain, inputs)
    assert found.keys() == expected.keys()
    floor = 1e-5 * max(value.norm() for value in expected.values())  # Some gradients cancel to zero.
    wrong = [key for key, value in expected.items() if not (found[key] - value).norm() <= 1e-3 * value.norm() + floor]
    assert wrong == []


def draw_and_check(name, data, compiled):
    edit = data.draw(st.sampled_from(list(choices(name))))
    check(name, edit, data.draw(st.sampled_from(choices(name)[edit])), data.draw(st.booleans()), compiled)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=25)
@given(data=st.data())
def test_in_eager_mode(name, data):
    draw_and_check(name, data, compiled=False)


@settings(max_examples=16)
@given(name=st.sampled_from([name for name in NAMES if not name.endswith(("SSR", "FSR"))]), data=st.data())
def test_under_torch_compile(name, data):
    # By default a compiled graph overlooks new hooks on the layers that it calls, in plain PyTorch too.
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        draw_and_check(name, data, compiled=True)


@pytest.mark.parametrize(
    ("name", "edit", "path"),
    [
        ("NAFBlock", "forward_hook", "conv3"),
        ("fused NAFNet block", "forward_pre_hook", "sg"),
        ("fused SwinIR layer", "mask_buffer", ""),
        ("fused SwinIR layer", "forward_hook", "drop_path"),
    ],
)
def test_a_compiled_graph_notices_what_dynamos_own_guards_do_not(name, edit, path):
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=True):  # The default in torch 2.11.
        check(name, edit, path, called_before=True, compiled=True)


@pytest.mark.parametrize("name", NAMES)
def test_an_unedited_block_runs_on_kernels(name):
    ours, _, shapes, call, _ = subject(name)
    wrapper = torch.nn.Module()
    wrapper.block, wrapper.forward = ours, functools.partial(call, ours)
    report = sk.explain(wrapper, *(torch.rand(shape) for shape in shapes))
    assert report.swapped
    assert [outcome for outcome in report.left if "faster" not in outcome.reason] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_every_edit_of_every_layer(name):
    failures = []
    for edit, paths in choices(name).items():
        for path, called_before in itertools.product(paths, [False, True]):
            try:
                check(name, edit, path, called_before, compiled=False)
            except Exception as error:
                failures.append(f"{edit} {path}: {error!r:.200}")
    assert not failures, "\n".join(failures)
