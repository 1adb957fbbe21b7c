import os

import pytest

os.environ.setdefault("MPLBACKEND", "agg")
# The tensors are tiny, and parallel test workers would only fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
