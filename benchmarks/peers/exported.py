"""Inference runtimes, given the plain module as an ONNX graph of fixed size, with torch's number of threads."""

import functools
import importlib
import os
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Workload
from benchmarks.peers.pytorch import Step

_OPENVINO_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


def import_without_telemetry(name: str) -> ModuleType:
    """Both runtimes would report to their makers. OpenVINO uses a stub when its telemetry cannot be imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module(name)


@functools.lru_cache(maxsize=1)
def _graph(workload: Workload) -> bytes:
    with torch.no_grad():
        program = torch.onnx.export(workload.plain, tuple(x.float() for x in workload.inputs), verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()


def _arrays(workload: Workload) -> list[Any]:
    return [x.float().numpy() for x in workload.inputs]


def _named(outputs: Any) -> dict[str, Tensor]:
    return {f"output {index}": torch.from_numpy(output) for index, output in enumerate(outputs)}


def onnx_runtime(workload: Workload) -> Step:
    if workload.setting.precision != "fp32":
        raise NotImplementedError("its CPU provider has no mixed-precision mode")
    runtime = import_without_telemetry("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its idle threads would spin through the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(_graph(workload), options, providers=["CPUExecutionProvider"])
    feed = {port.name: array for port, array in zip(session.get_inputs(), _arrays(workload), strict=True)}
    return lambda: _named(session.run(None, feed))


def openvino(workload: Workload) -> Step:
    core = import_without_telemetry("openvino").Core()
    precision = _OPENVINO_PRECISIONS[workload.setting.precision]
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        # Latency mode would otherwise leave a core's second thread idle, and use fewer threads than the others.
        "ENABLE_HYPER_THREADING": True,
    }
    model = core.compile_model(core.read_model(_graph(workload)), "CPU", settings)
    if (chosen := model.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != precision:
        raise NotImplementedError(f"on this processor it would compute in {chosen}")
    request, arrays = model.create_infer_request(), _arrays(workload)
    return lambda: _named(request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple())
