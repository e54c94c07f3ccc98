import importlib.util
import os
import subprocess
import sys

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def under_oldest_triton():
    """Gives a function that runs pytest with its arguments under Triton 3.6, and requires a pass."""
    import triton

    from tests.gpu.matrix import INSTALL_OLDEST, OLDEST_TRITON, ROOT

    if triton.__version__.startswith("3.6"):
        pytest.skip("this run already uses Triton 3.6")
    if not (OLDEST_TRITON / "triton").exists():
        pytest.skip(INSTALL_OLDEST)

    def run(*arguments):
        command, environment = [sys.executable, "-m", "pytest", "-q", *arguments], {"PYTHONPATH": str(OLDEST_TRITON)}
        result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-5000:]

    return run
