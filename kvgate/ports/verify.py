"""Judge the outputs that a port wrote into a pack, by playing them back as a backend."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvgate.core.errors import Violation, described
from kvgate.ports import manifest
from kvgate.properties import operations
from kvgate.properties.checks.call import ResultForm
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.result import Result
from kvgate.runner.run import Progress, Run, Settings
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers import protocol
from kvgate.runner.workers.answers import InProcess
from kvgate.runner.workers.pool import Pool


class _Recorded(Backend):
    """It has the method of each operation whose cases the pack holds."""

    def __init__(self, folder: Path, pack: manifest.Pack) -> None:
        self.folder, self.pack, c = folder, pack, pack.capabilities
        carried = set(map(operations.owner_of, pack.properties))
        absent = {each.name for each in operations.every().values() if each not in carried}
        c = dataclasses.replace(c, features=set(c.features) - absent)
        if isinstance(c, Capabilities):
            c = dataclasses.replace(c, forward_writes_cache=False)
        self.capabilities: Any = c
        for operation in carried:
            setattr(self, operation.method, operation.played_back(self._read, self.capabilities))
        if pack.writes:
            played_back = operations.named("write").played_back(self._read, self.capabilities)
            setattr(self, "update_cache", partial(self._write, played_back))  # noqa: B010

    @contextmanager
    def playing(self, case: BaseCase) -> Iterator[None]:
        self.case = case
        yield

    def unsupported(self, case: BaseCase) -> str | None:
        return None if case in self.pack.entries else "the case is not in the pack"

    def _write(self, played_back: Any, batch: Any) -> None:
        """In the inputs of any other operation than attention, the step is in the cache already."""
        if manifest.includes_the_write(self.case) and batch.key_cache.numel():
            played_back(batch)
        else:
            super().update_cache(batch)

    def _read(self, name: str, form: ResultForm) -> Tensor:
        """The shape is checked first, so that a wrong file cannot ask for much memory."""
        file = self.pack.entries[self.case].outputs if self.case in self.pack.entries else "?"
        try:
            with safe_open(self.folder / file, "pt") as tensors:
                shape = tensors.get_slice(name).get_shape()
                if not form.fits(torch.empty(shape, dtype=form.dtypes[0], device="meta")):
                    message = f"{file}: {name} is {shape}, not {list(form.shape)}"
                    raise Violation("bad-return", message, "")
                got: Tensor = tensors.get_tensor(name)
        except FileNotFoundError:
            raise Violation("missing-output", f"{file} was not written", "") from None
        except (SafetensorError, OSError) as error:
            raise Violation("missing-output", f"{file} holds no `{name}`: {error}", "") from None
        except (MemoryError, RuntimeError) as error:
            message = f"{file} could not be read: {described(error)}"
            raise Violation("missing-output", message, "") from None
        if got.dtype not in form.dtypes:
            raise Violation(
                "bad-return", f"{file}: {name} is {got.dtype}, not {form.dtypes[0]}", ""
            )
        return got


def verify(folder: Path, progress: Progress | None = None) -> Result:
    pack = manifest.load(folder)
    torch.set_num_threads(1)
    backend = _Recorded(folder, pack)
    tested = BackendUnderTest(
        backend, backend.capabilities, "cpu", backend.playing, is_recorded=True
    )
    # Nothing can be rerun, so the smallest failing cases stand in for shrunk ones.
    with Pool(workers=InProcess(tested)) as pool:
        run = Run(
            pool, protocol.Target(str(folder)), Settings(effort=Effort(shrink=False)), progress
        )
        result = run.result
        with run.concluding():
            run.begin()
            result.profile, result.device = "verify", "the port's device"
            result.left_out += manifest.not_carried(pack.capabilities, pack.properties)
            result.caveats += pack.left_out
            result.assumed = [name for name in result.assumed if name != "dense_strides"]
            run.require(pack.requirements, pack.entries)
            run.scheduler.add(pack.entries)
            run.work()
    for finding in result.findings:
        finding.remarks.append(f"inputs: {pack.entries[finding.case].inputs}")
        finding.picture = operations.of(finding.case).picture(tested, finding.case, finding.failure)
    return result
