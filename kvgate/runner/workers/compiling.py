"""Stand in for a GPU inside a worker, so that a launch compiles its kernel but does not run it."""

import os
import re
import subprocess
import tempfile
from typing import Any

from kvgate.core import posing
from kvgate.core.errors import CannotRun
from kvgate.core.gpus import GPUS, Gpu
from kvgate.core.verdict import Failure
from kvgate.properties.checks.evaluate import evaluate
from kvgate.properties.checks.tested import BackendUnderTest, raised
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.workers import protocol

_TMEM_COLUMNS = 512  # on the GPUs that have tensor memory
_compiled_hashes: set[object] = set()
_binaries: list[protocol.Binary] = []


def stand_in(name: str) -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    try:
        import triton
    except ImportError:
        raise CannotRun("compiling needs Triton, which is not installed") from None

    gpu, driver = GPUS[name], posing.triton_driver(name)
    driver.compiles_only = True
    triton.runtime.driver.set_active(driver)
    posing.pose_as(name)  # Launchers ask torch about the GPU too.

    launch = triton.JITFunction.run

    def compile_only(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        try:
            kernel = launch(self, *args, warmup=True, **kwargs)
        except Exception as error:
            failure = raised(error)
            failure = Failure("compile-error", failure.message, failure.location)
            _binaries.append(protocol.Binary(self.__name__, failure=failure))
            return None
        if kernel.hash not in _compiled_hashes:
            _compiled_hashes.add(kernel.hash)
            _binaries.append(_inspect(self.__name__, kernel, gpu))
        return kernel

    triton.JITFunction.run = compile_only
    triton.runtime.Autotuner._bench = lambda *args, **kwargs: [0.0] * 3


def _inspect(name: str, kernel: Any, gpu: Gpu) -> protocol.Binary:
    import triton

    shared, failure, registers = kernel.metadata.shared, None, 0
    if shared > gpu.shared_memory:
        message = f"{name} needs {shared:,} bytes of shared memory, of {gpu.shared_memory:,}"
        failure = Failure("too-much-shared-memory", message)
    if (columns := getattr(kernel.metadata, "tmem_size", None) or 0) > _TMEM_COLUMNS:
        message = f"{name} needs {columns:,} columns of tensor memory, of {_TMEM_COLUMNS}"
        failure = Failure("too-much-tensor-memory", message)
    if gpu.backend == "hip":
        counts = re.findall(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(kernel.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        counts = re.findall(r"STACK:(\d+)", usage)
        registers = max(map(int, re.findall(r"REG:(\d+)", usage)))
    return protocol.Binary(name, shared, max(map(int, counts), default=0), failure, registers)


def compile_case(tested: BackendUnderTest, case: BaseCase) -> protocol.Compiled:
    """Compile the kernels that a case launches. Outputs mean nothing, so only exceptions count."""
    _binaries.clear()
    error = next((x for x in evaluate(tested, case).failures if x.code == "raised"), None)
    stopped = f"{error.location}: {error.message.splitlines()[0]}" if error else None
    return protocol.Compiled(list(_binaries), stopped)
