"""Picks the device and the Hypothesis profile.

pytest -n 2                                  # a GPU if there is one, else the interpreter
pytest --kvgate-device cpu --kvgate-profile full
"""

import os

import hypothesis
import pytest

from tests import HAS_TRITON

pytest_plugins = ["kvgate.plugin"]  # for a checkout that is not installed

collect_ignore = [] if HAS_TRITON else ["tests/interpreter", "tests/kernels"]

hypothesis.settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True)
hypothesis.settings.register_profile("full", max_examples=1000, deadline=None)


def pytest_configure(config):
    # For the processes that the tests start, xdist's too. NumPy's idle threads would spin, and take
    # the cores from other tests.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    import torch

    from kvgate import interpreter

    option = config.option
    option.kvgate_device = option.kvgate_device or ("cuda" if torch.cuda.is_available() else "cpu")
    chosen = option.kvgate_profile or getattr(option, "hypothesis_profile", None)
    option.kvgate_profile = "full" if chosen == "full" else "quick"
    if not getattr(option, "hypothesis_profile", None):
        hypothesis.settings.load_profile(option.kvgate_profile)
    torch.set_num_threads(1)
    if option.kvgate_device == "cpu" and HAS_TRITON:
        interpreter.enable()


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.option.kvgate_device


@pytest.fixture(scope="session")
def pool():
    """One CPU worker, for tests that run the gate on other kernels."""
    from kvgate.runner.workers.pool import Pool

    with Pool("cpu", workers=1) as workers:
        yield workers
