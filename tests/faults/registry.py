"""The list of planted faults: what kind each is, and what a right diagnosis may call it."""

import importlib
from typing import NamedTuple


class Fault(NamedTuple):
    target: str
    kind: str
    causes: tuple[str, ...]

    @property
    def opt_in(self):
        module = self.target.partition(":")[0].removeprefix("tests.faults.")
        return module in ("in_extras", "in_sparse", "at_serving_sizes")


FAULTS: dict[str, Fault] = {}


def fault(kind, *causes):
    def register(backend):
        assert backend.__name__ not in FAULTS, f"two faults are named {backend.__name__}"
        FAULTS[backend.__name__] = Fault(f"{backend.__module__}:{backend.__name__}", kind, causes)
        return backend

    return register


def every_fault():
    for part in ("visibility", "memory", "numerics", "writes", "triton", "extras", "sparse"):
        importlib.import_module(f"tests.faults.in_{part}")
    importlib.import_module("tests.faults.at_serving_sizes")
    return FAULTS
