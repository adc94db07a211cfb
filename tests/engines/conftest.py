import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from kvgate import interpreter


@pytest.fixture(scope="module")
def process():
    """Starting an engine takes seconds and changes torch, so one other process does it for all."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=prepare) as executor:
        yield executor


def prepare():
    torch.set_num_threads(1)
    interpreter.enable()
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN
