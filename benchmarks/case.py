"""What a benchmark is made of: a case, run at one setting, gives a workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from stereosr_models.devices import PRECISIONS

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class Size(NamedTuple):
    """A batch of stereo pairs, in low-resolution pixels."""

    batch: int
    height: int
    width: int

    @classmethod
    def parse(cls, text: str) -> "Size":
        sides = [int(side) for side in text.split("x")]
        if len(sides) not in (2, 3) or min(sides) < 1:
            raise ValueError(f"a size is HxW or NxHxW, not {text!r}")
        return cls(*[1, *sides][-3:])

    def __str__(self) -> str:
        return f"{self.batch}x{self.height}x{self.width}"


PICTURE, PATCHES = Size(1, 540, 960), Size(8, 30, 90)
"""The sizes of the GPU targets, for inference and for training."""


@dataclass(frozen=True)
class Setting:
    size: Size
    precision: str = "fp32"
    backward: bool = False
    device: str = "cpu"

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    def autocast(self) -> torch.autocast:
        return torch.autocast(torch.device(self.device).type, self.dtype, self.precision != "fp32")


@dataclass(frozen=True)
class Case:
    """Two modules that compute the same thing, with the same state-dict keys: ours, and one in plain PyTorch.

    `narrow_inputs` says that under autocast a network would hand this op half-precision inputs. Our module gets
    channels-last inputs, as inside a network, unless `channels_last` is off.
    """

    name: str
    modules: Callable[[], tuple[nn.Module, nn.Module]]
    inputs: Callable[[Size], list[Tensor]]
    narrow_inputs: bool = False
    channels_last: bool = True
    input_gradients: bool = True
    by_default: bool = True
    has_windows: bool = False
    usual_size: Size | None = None
    """For inference, where it is not the runner's; a backward pass then takes one training patch."""


@dataclass(frozen=True, eq=False)
class Workload:
    """A case's modules, with equal weights, and its inputs, all on the setting's device."""

    case: Case
    setting: Setting
    ours: nn.Module
    plain: nn.Module
    inputs: list[Tensor]


def prepare(case: Case, setting: Setting) -> Workload:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        ours, plain = case.modules()
        randomise(ours)
        inputs = case.inputs(setting.size)
    for name, parameter in plain.named_parameters():
        parameter.detach().copy_(ours.get_parameter(name).detach())
    for module in (ours, plain):
        module.to(setting.device).train(setting.backward)
    dtype = setting.dtype if case.narrow_inputs else torch.float32
    return Workload(case, setting, ours, plain, [x.to(setting.device, dtype) for x in inputs])


@torch.no_grad()
def randomise(module: AnyModule) -> AnyModule:
    """Weights with which every branch counts, as in a trained network. Fresh residual scales would hide all errors."""
    for name, parameter in module.named_parameters():
        if name.endswith(("beta", "gamma")):
            parameter.normal_(0, 0.2)
        elif name.endswith("bias_table"):
            parameter.normal_()
        elif name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.dim() == 1:
            parameter.normal_(1, 0.1)
        else:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
    return module
