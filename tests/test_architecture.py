"""The rules of docs/architecture.md."""

import ast
import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import stereosr_kernels as sk

ROOT = Path(__file__).parents[1]
KERNELS, MODELS = (sorted((ROOT / folder).rglob("*.py")) for folder in ("stereosr_kernels", "models"))
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name) for package in (sk.ops, sk.nn) for name in package.__all__
}


def test_private_torch_names_stand_in_one_file():
    attributes = "|".join(name for name in dir(torch.nn.Conv2d(1, 1, 1)) if re.match("_[a-z]", name))
    private = re.compile(
        rf"\b(torch|nn|forward_ad)(\.\w+)*\._[A-Za-z]|(?<!self)[.\"]({attributes})\b|def ({attributes})\b"
    )
    assert [path.name for path in KERNELS + MODELS if private.search(path.read_text())] == ["torch_internals.py"]


def test_the_networks_import_only_public_names():
    imported = {
        (node.module, alias.name)
        for path in MODELS
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("stereosr_kernels")
        for alias in node.names
    }
    assert {module for module, _ in imported} == {"stereosr_kernels", "stereosr_kernels.nn", "stereosr_kernels.utils"}
    assert [name for module, name in imported if name not in importlib.import_module(module).__all__] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_each_op_and_module_documents_its_arguments_and_has_an_example_that_runs(name):
    text = PUBLIC[name].__doc__
    entries = dict(re.findall(r"^ {8}(\w+): (.*(?:\n {12}.*)*)", text, re.MULTILINE))
    for parameter in inspect.signature(PUBLIC[name]).parameters.values():
        assert ("Default" in entries[parameter.name]) == (parameter.default is not parameter.empty), parameter.name
    example = doctest.DocTestParser().get_doctest(text, {"torch": torch, "sk": sk}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
