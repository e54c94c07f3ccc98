"""Decides whether a GPU kernel variant may run."""

from stereosr_kernels.runtime.arguments import A
from stereosr_kernels.runtime.definition import Definition


def trusted(definition: Definition[A], arguments: A, backward: bool) -> bool:
    return True
