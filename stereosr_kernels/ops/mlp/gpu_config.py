"""Launch settings of the feed-forward step."""

from stereosr_kernels.ops.mlp.arguments import NormMlp
from stereosr_kernels.precision import layer_allows_tf32
from stereosr_kernels.triton_utils.launch import Config
from stereosr_kernels.triton_utils.tiling import block_and_tail, matmul_plan

_WIDEST = 192

GELU_BACKWARD_CONFIG = Config({"BLOCK_M": 16, "BLOCK_N": 128})


def forward_config(a: NormMlp) -> Config | None:
    """None for pixels whose results do not fit a program's registers."""
    channels = a.x.shape[1]
    if channels > _WIDEST:
        return None
    plan = matmul_plan(channels, a.dtype, layer_allows_tf32(a.weight[0]))
    # Resident pixels are read once, for the norm's statistics too, but the very widest would then spill on sm_80.
    norm_plan = plan if plan.resident and channels < _WIDEST else matmul_plan(channels, a.x.dtype, True)
    block_m, block_n = (128, 32) if plan.resident else (64, 16)
    if channels > 128 and a.residual is None:
        block_n = 16  # At 32, Triton 3.6 spills this variant on sm_80.
    block_d, tail_d = block_and_tail(channels, 128)
    blocks = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_D": block_d, "TAIL_D": tail_d}
    return Config({"PLAN": plan, "NORM_PLAN": norm_plan, **blocks}, num_warps=8, num_stages=2 if plan.resident else 1)
