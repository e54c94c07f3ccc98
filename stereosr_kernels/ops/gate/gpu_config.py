"""Launch settings of the norm-gate fusion."""

from stereosr_kernels.ops.gate.arguments import NormGate
from stereosr_kernels.precision import layer_allows_tf32
from stereosr_kernels.triton_utils.launch import Config
from stereosr_kernels.triton_utils.tiling import BUSY_PROGRAMS, cdiv, matmul_plan, padded

# Short bands repeat more halo rows and weight loads; tall ones leave multiprocessors idle.
_SHORTEST_BAND, _TALLEST_BAND = 6, 36


def config_of(a: NormGate) -> Config:
    """For both passes."""
    plan = matmul_plan(a.x.shape[1], a.dtype, layer_allows_tf32(a.weight[0]), streamed_bytes=64)
    two_stencils = a.gate != "none" and a.depthwise_weight
    blocks = {"BLOCK_M": 32 if plan.resident and not two_stencils else 16, "BLOCK_N": min(64, padded(a.outputs()))}
    return Config({"PLAN": plan, **blocks, "LOOP_STAGES": 3 if plan.resident else 1}, 4 if plan.tensor_cores else 8)


def band_count(height: int, programs_per_band: int) -> int:
    return cdiv(height, min(max(programs_per_band * height // BUSY_PROGRAMS, _SHORTEST_BAND), _TALLEST_BAND))
