"""The contestants. Each turns a workload into a step, and may raise if it cannot."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.case import Setting, Workload
from benchmarks.peers import exported, pytorch
from benchmarks.peers.pytorch import Step


class Contestant(NamedTuple):
    name: str
    prepare: Callable[[Workload], Step]
    applies: Callable[[Setting], bool] = lambda setting: True


def _cpu_inference(setting: Setting) -> bool:
    return setting.device == "cpu" and not setting.backward


OURS = Contestant("stereosr", pytorch.ours)
PEERS = [
    Contestant("eager", pytorch.eager),
    Contestant("channels-last", pytorch.channels_last),
    Contestant("compile", pytorch.compiled),
    Contestant("compile-channels-last", pytorch.compiled_channels_last),
    Contestant("onnxruntime", exported.onnx_runtime, _cpu_inference),
    Contestant("openvino", exported.openvino, _cpu_inference),
]


def describe_refusal(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
