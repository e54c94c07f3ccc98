"""Keeps maps channels-last from one swapped block to the next, where a sequence holds nothing else."""

from typing import Any

import torch
from torch import nn

from stereosr_kernels.fusion import inspection, swap
from stereosr_kernels.fusion.layouts import arrange, as_tuple, is_channels_last
from stereosr_kernels.fusion.pattern import Inputs, Pattern
from stereosr_kernels.fusion.verification import laboratory, observe_layouts, private_randomness, randomised_copy


class Chain(Pattern):
    """Runs the sequence's own code on channels-last inputs, which each swapped block then hands on."""

    name = "sequence"

    def forward(self, module: Any, *inputs: Any) -> Any:
        return swap.original_class(module).forward(module, *[arrange(x, channels_last=True) for x in inputs])

    def pays(self, module: Any, *inputs: Any) -> bool:
        return not is_channels_last(inputs[0])


def link(model: nn.Module) -> None:
    """Makes a chain of each outermost sequence that gives the same results on channels-last inputs."""
    if swap.installed(model):
        return
    blocks = _blocks(model) if isinstance(model, nn.Sequential) else None
    if not (blocks and len(blocks) > 1 and _try_chain(model, blocks)):
        for child in model.children():
            link(child)


def _blocks(module: nn.Module) -> list[nn.Module] | None:
    """The swapped blocks in a module that has no other parameters or state, else None."""
    if installed := swap.installed(module):
        keeps_layout = installed.layouts is not None and all(installed.layouts.from_channels_last or [False])
        return [module] if keeps_layout and not isinstance(installed.pattern, Chain) else None
    if module._parameters or module._buffers or not (module._modules or type(module) is nn.Identity):
        return None
    found = [_blocks(child) for child in module.children()]
    return None if None in found else [block for blocks in found for block in blocks or ()]


def _try_chain(sequence: nn.Module, blocks: list[nn.Module]) -> bool:
    chain, swaps = Chain(), [installed for block in blocks if (installed := swap.installed(block))]
    if inspection.obstacle(sequence, chain):
        return False
    arity = max(len(installed.argument_names) for installed in swaps)
    channels = swaps[0].pattern.probes(blocks[0])[0][0].shape[1]
    with laboratory(), torch.no_grad():
        probe = tuple(torch.randn(2, channels, 3, 5) for _ in range(arity))
        try:
            twin = _shortened_copy(sequence)
            if not all(_ignores_layout(twin.train(training), chain, probe) for training in (True, False)):
                return False
        except Exception:  # Foreign code, given inputs that it may not expect. Its blocks stay swapped one by one.
            return False
        layouts = observe_layouts(twin.forward, probe)
    swap.install(sequence, swap.describe(sequence, chain, arity, layouts))
    return True


def _shortened_copy(sequence: nn.Module) -> nn.Module:
    """A copy with one step of each kind, which runs all the code that lies between the blocks."""
    steps = {inspection.kind(step, Chain()): step for step in sequence.children()}
    shell = sequence.__new__(type(sequence))
    vars(shell).update(vars(sequence), _modules={str(index): step for index, step in enumerate(steps.values())})
    return randomised_copy(shell, torch.float32)


def _ignores_layout(twin: nn.Module, chain: Chain, probe: Inputs) -> bool:
    with private_randomness():
        expected = as_tuple(twin.forward(*probe))
    with private_randomness():
        found = as_tuple(chain.forward(twin, *probe))
    return all(a.dim() == 4 and (a - b).norm() <= 1e-4 * a.norm() for a, b in zip(expected, found, strict=True))
