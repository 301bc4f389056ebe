"""Which test files `--quick` leaves out, and which ones start first."""

from support import ROOT

# The slowest come first, so that no worker is left with a long file after the other has finished.
SLOW = [
    "e2e/test_main_job.py",
    "stages/decode/model/test_kernels.py",
    "stages/decode/test_real_model.py",
    "e2e",
    "stages/decode/model/test_triton_kernels.py",
    "stages/decode/model/test_graph_steps.py",
    "stages/decode/model/test_cuda_start.py",
    "test_gpu_check.py",
]


def start_order(path):
    """The index of the first entry of `SLOW` that holds the path. All other paths come after those."""
    return next((at for at, name in enumerate(SLOW) if path.is_relative_to(ROOT / "tests" / name)), len(SLOW))


def is_slow(path):
    return start_order(path) < len(SLOW)
