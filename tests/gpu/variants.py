"""The kernel variants that the networks use, and a way to compile one without allocating its maps."""

from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import stereosr_kernels as sk
from benchmarks.emulation.cuda import recorded_cuda
from benchmarks.emulation.fake_driver import compiled_for
from stereosr_kernels.ops import epipolar, gate, norm, pointwise
from stereosr_kernels.runtime.arguments import tensors_in
from stereosr_kernels.runtime.precision import tf32

# The dtypes of the parameters and the residual stream, and of the products.
PRECISIONS = {
    "bf16-autocast": (torch.float32, torch.bfloat16),
    "fp16-autocast": (torch.float32, torch.float16),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "tf32": (torch.float32, torch.float32),
    "fp32": (torch.float32, torch.float32),
}
FORMS = ("norm", "plain", "normed", "gains", "pooled", "simple", "gelu", "flat", "query", "value", "attention")


class Variant(NamedTuple):
    form: str
    channels: int
    precision: str

    def __str__(self):
        return f"{self.form}-{self.channels}-{self.precision}"

    def call(self, batch, height, width):
        """The op's module and its arguments, uninitialised."""
        channels, (stored, dtype) = self.channels, PRECISIONS[self.precision]

        def new_map(dtype, size=(height, width)):
            return torch.empty(batch, channels, *size, dtype=dtype, memory_format=torch.channels_last)

        def parameter(*shape):
            return [torch.empty(shape, dtype=stored) for _ in range(2)]

        stream, hidden, vector = new_map(stored), new_map(dtype), parameter(channels)
        normed, bare = (vector, vector, 1e-6), ([], [], 0.0)
        linear = parameter(channels, channels), vector

        def projection(x, before, gains=(None, None), after=([], None)):
            return pointwise, pointwise.Pointwise(x, *before, *gains, *linear, *after, dtype)

        def gated(before, outputs, name, depthwise=True):
            stencil = (parameter(outputs, 1, 3, 3), parameter(outputs)) if depthwise else ([], [])
            weights = parameter(outputs, channels), parameter(outputs)
            return gate, gate.NormGate(stream, *before, *weights, *stencil, name, dtype)

        return {
            "norm": (norm, norm.LayerNorm(stream, *normed, stored)),
            "plain": projection(hidden, bare),
            "normed": projection(stream, normed),
            "gains": projection(hidden, bare, (hidden, new_map(dtype, (1, 1))), (vector, stream)),
            "pooled": projection(hidden, bare, (None, new_map(dtype, (1, 1))), (vector, stream)),
            "simple": gated(normed, 2 * channels, "simple"),
            "gelu": gated(normed, 2 * channels, "gelu"),
            "flat": gated(normed, 2 * channels, "simple", depthwise=False),
            "query": gated(normed, channels, "none"),
            "value": gated(bare, channels, "none"),
            "attention": (epipolar, epipolar.Epipolar([hidden], [hidden], dtype)),
        }[self.form]

    def launches(self, capability, size=(16, 30, 90)):
        """The Triton launches of a forward and a backward pass."""
        precision = tf32(self.precision == "tf32")
        with sk.backend("gpu"), precision, recorded_cuda(), compiled_for(capability) as launches, FakeTensorMode():
            op, arguments = self.call(*size)
            outputs = arguments.new_outputs()
            op.forward(arguments, outputs)
            wanted = [name for name, value in zip(arguments._fields, arguments, strict=True) if tensors_in(value)]
            op.backward(arguments, outputs[0], outputs, wanted)
        return launches
