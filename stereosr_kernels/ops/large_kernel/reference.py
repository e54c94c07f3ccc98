from torch import Tensor

from stereosr_kernels.ops.depthwise.reference import depthwise_conv2d
from stereosr_kernels.ops.large_kernel.arguments import LargeKernel
from stereosr_kernels.ops.pointwise.reference import pointwise_conv2d


def large_kernel_attention(a: LargeKernel) -> Tensor:
    context = depthwise_conv2d(a.dilated_filter(depthwise_conv2d(a.local_filter())))
    return a.x * pointwise_conv2d(a.projection(context))
