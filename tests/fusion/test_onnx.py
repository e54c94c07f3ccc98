"""Exported models hold at a size other than the one that they were exported at."""

import io

import numpy as np
import pytest
import torch

import stereosr_kernels as sk
import stereosr_models as sm
from benchmarks.case import randomise
from benchmarks.peers.exported import import_without_telemetry
from benchmarks.plain import networks

pytest.importorskip("onnxscript")


def fused():
    model = networks.Network(True, 8, 1, 2, (6, 8))
    sk.fuse(model, strict=True)
    return model


MODELS = {
    "cvhssr": lambda: sm.build("cvhssr-t", 2, width=8, depth=1, pool_box=(6, 8)),
    "swinfsr": lambda: sm.build("swinfsr-s", 2, width=8, depth=1, layers=2, heads=2, window=(2, 3)),
    "fused": fused,
}


@pytest.mark.parametrize(("name", "size"), [("cvhssr", (4, 5)), ("swinfsr", (9, 13)), ("fused", (9, 13))])
def test_matches_at_other_sizes(name, size):
    """An example smaller than the pooling box must not fix the pooling as global."""
    model, sides = randomise(MODELS[name]()).eval(), {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    example = torch.rand(1, 3, *size), torch.rand(1, 3, *size)
    program = torch.onnx.export(model, example, dynamic_shapes=(sides, sides), verbose=False)
    check_at_sizes(model, program.model_proto.SerializeToString(), size)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["cvhssr", "fused"])
def test_the_torchscript_exporter(name):
    model, file, axes = randomise(MODELS[name]()).eval(), io.BytesIO(), {2: "height", 3: "width"}
    example, dynamic = (torch.rand(1, 3, 9, 13), torch.rand(1, 3, 9, 13)), {"left": axes, "right": axes}
    torch.onnx.export(model, example, file, dynamo=False, input_names=list(dynamic), dynamic_axes=dynamic)
    check_at_sizes(model, file.getvalue(), (9, 13))


@pytest.mark.filterwarnings("ignore")
def test_the_torchscript_exporter_keeps_rcams_centring():
    model, file, axes = randomise(sk.nn.RCAM(8)).eval(), io.BytesIO(), {2: "height", 3: "width"}
    example, dynamic = (torch.rand(1, 8, 9, 13), torch.rand(1, 8, 9, 13)), {"left": axes, "right": axes}
    torch.onnx.export(model, example, file, dynamo=False, input_names=list(dynamic), dynamic_axes=dynamic)
    check_at_sizes(model, file.getvalue(), (9, 13), channels=8)


def check_at_sizes(model, graph, size, channels=3):
    session = import_without_telemetry("onnxruntime").InferenceSession(graph)
    for other in [size, (14, 21), (3, 7)]:
        views = torch.rand(1, channels, *other), torch.rand(1, channels, *other)
        feed = {port.name: view.numpy() for port, view in zip(session.get_inputs(), views, strict=True)}
        for found, expected in zip(session.run(None, feed), model(*views), strict=True):
            np.testing.assert_allclose(found, expected.detach(), atol=1e-4 * expected.abs().max().item())
