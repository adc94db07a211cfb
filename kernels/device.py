"""What the launchers need to know about the GPU."""

import warnings
from functools import cache
from typing import NamedTuple

import torch
import triton


class Gpu(NamedTuple):
    sms: int  # streaming multiprocessors
    shared_memory: int  # the bytes that one program may use
    fp8: frozenset[torch.dtype]  # the formats that it converts in hardware
    hopper: bool = False  # the kernels of hopper/ can run
    overlaps: bool = False  # a kernel can start before the previous one ends, and wait for it
    wants_other_triton: bool = False  # it is a Hopper, but hopper/ does not support this Triton


_OCP_FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})

# Gluon is experimental: these are the versions whose output has passed the gate.
_GLUON = ("3.6.", "3.7.", "3.8.", "3.9.")

# The interpreter pretends to have few SMs, so that small inputs are split as large ones are on a
# GPU.
INTERPRETER = Gpu(sms=4, shared_memory=227 * 1024, fp8=_OCP_FP8)


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return INTERPRETER
    if device.type == "cpu" and not getattr(triton.runtime.driver._active, "compiles_only", False):
        raise ValueError(
            "the tensors are on the CPU: move them to a GPU, or call "
            "kvgate.interpreter.enable() before anything imports triton"
        )
    driver = triton.runtime.driver.active
    properties, target = (
        driver.utils.get_device_properties(device.index),
        driver.get_current_target(),
    )
    converts = target.backend == "cuda" and target.arch >= 90
    is_hopper, gluon = converts and target.arch == 90, triton.__version__.startswith(_GLUON)
    return Gpu(
        properties["multiprocessor_count"],
        properties["max_shared_mem"],
        _OCP_FP8 if converts else frozenset(),
        hopper=is_hopper and gluon,
        overlaps=converts,
        wants_other_triton=is_hopper and not gluon,
    )


def runs_hopper(gpu: Gpu) -> bool:
    """Return whether the Hopper kernels can run, and warn if only Triton's version stops them."""
    if gpu.wants_other_triton:
        warn_of_triton_version()
    return gpu.hopper


@cache  # so that the warning appears once
def warn_of_triton_version() -> None:
    warnings.warn(
        f"kvgate's Hopper kernels need Triton {_GLUON[0]}x to {_GLUON[-1]}x. With "
        f"{triton.__version__} the portable ones run, which can take several times as long.",
        stacklevel=1,
    )
