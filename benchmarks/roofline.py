"""The least time that an H100 could take. Every figure from here is calculated, not measured."""

BYTES_PER_SECOND = 3.0e12
FLOPS_PER_SECOND = {"bf16": 798e12, "fp16": 798e12, "fp32": 67e12}
"""Half precision on tensor cores, and exact float32 without them."""


def floor_seconds(moved_bytes: int, flops: int, precision: str) -> float:
    return max(moved_bytes / BYTES_PER_SECOND, flops / FLOPS_PER_SECOND[precision])
