import atexit
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from kvgate import interpreter


def engine_process():
    """Starting an engine takes seconds and changes torch, so another process does it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=prepare)


@pytest.fixture(scope="module")
def process():
    with engine_process() as executor:
        yield executor


@pytest.fixture
def own_process():
    """For a backend of another GPU, since a process poses as only one."""
    with engine_process() as executor:
        yield executor


def prepare():
    atexit.register(os._exit, 0)  # Python takes seconds to take an engine's modules apart
    torch.set_num_threads(1)
    interpreter.enable()
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN
