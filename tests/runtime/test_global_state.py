"""Nothing that the library does outlasts its block, or takes the process down."""

import subprocess
import sys
import textwrap
import threading

import pytest

import stereosr_kernels as sk
from stereosr_kernels import backends, precision
from stereosr_kernels.runtime import self_check


def run(program, *arguments):
    """In a process of its own, since some of torch's settings cannot be put back."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]


def test_inference_is_exact_and_leaves_torchs_precision_settings_alone():
    run("""
        import torch
        import stereosr_models as sm
        from stereosr_models.ensemble import Ensemble

        b = torch.backends
        leaves = b.cudnn.conv, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.matmul
        getters = torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32

        def outcome(getter):
            try:
                return getter()
            except RuntimeError:
                return "raises"

        def state():
            # What each setting does when the root changes shows whether it still inherits.
            found, root = [outcome(getter) for getter in getters], b.fp32_precision
            for b.fp32_precision in ("ieee", "tf32", root):
                found += [setting.fp32_precision for setting in (b.cudnn, b.cudnn.rnn, *leaves)]
            return found

        ensemble, inside = Ensemble(sm.build("nafssr-t", 2, width=4, depth=1)), []
        ensemble.networks[0].body.register_forward_hook(lambda *_: inside.extend(s.fp32_precision for s in leaves))
        for change in [
            "pass",
            "b.fp32_precision = 'tf32'",
            "b.fp32_precision = 'none'; torch.set_float32_matmul_precision('medium')",
            "b.cudnn.allow_tf32 = False",
            "b.cudnn.fp32_precision = 'tf32'",
            "b.cuda.matmul.allow_tf32 = True",
        ]:
            exec(change)
            before = state()
            ensemble(torch.rand(2, 3, 4, 4))
            assert state() == before, change
        assert set(inside) == {"ieee"}
    """)


@pytest.mark.parametrize(
    ("block", "read"),
    [
        (lambda: sk.backend("reference"), backends.selected),
        (lambda: sk.tf32(True), precision.matmuls_allow_tf32),
        (self_check.skipped, lambda: self_check._skipping.value),
    ],
    ids=["backend", "tf32", "self-check"],
)
def test_blocks_in_two_threads_may_overlap(block, read):
    before, entered, first_has_left, seen = read(), threading.Event(), threading.Event(), []

    def second():
        with block():
            entered.set()
            first_has_left.wait()
            seen.append(read())

    thread = threading.Thread(target=second)
    with block():
        inside = read()
        thread.start()
        entered.wait()
    first_has_left.set()
    thread.join()
    assert seen == [inside] != [before]
    assert read() == before


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_running_out_of_memory_inside_a_kernel_is_an_error_and_not_the_end():
    run("""
        import os, resource, sys
        os.environ["MALLOC_ARENA_MAX"] = "1"  # A thread's own arena has address space in reserve.
        if len(sys.argv) == 1:
            os.execv(sys.executable, [*sys.orig_argv, "again"])
        import torch
        import stereosr_kernels as sk

        torch.set_num_threads(4)
        torch.rand(1 << 20).sin_()
        x = torch.randn(1, 8, 64, 64).contiguous(memory_format=torch.channels_last)
        weight, bias = torch.ones(8), torch.zeros(8)
        with sk.backend("reference"):
            expected = sk.ops.layer_norm2d(x, weight, bias)
        sk.describe_backend(x.device)
        sk.ops.layer_norm2d(x[:0], weight, bias)

        def with_spare(mebibytes):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), resource.RLIM_INFINITY))
            try:
                return sk.ops.layer_norm2d(x, weight, bias)
            except MemoryError:
                return None
            finally:
                resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)

        assert with_spare(4) is None  # A thread's scratch memory is 8 MiB.
        torch.testing.assert_close(with_spare(12), expected)
    """)
