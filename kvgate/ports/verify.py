"""Judge the outputs that a port wrote into a pack, by playing them back as a backend."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

import kvgate
from kvgate.core.errors import Violation, described
from kvgate.core.vocabulary import OPERATIONS
from kvgate.ports import manifest
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.backend import reference_write
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.diagnosis.picture import picture
from kvgate.properties.ops.attention.diagnosis.residual import name_token
from kvgate.runner.result import Result
from kvgate.runner.run import Progress, Run, Settings
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers import protocol
from kvgate.runner.workers.answers import InProcess
from kvgate.runner.workers.pool import Pool


class _Recorded(kvgate.Backend):
    def __init__(self, folder: Path, pack: manifest.Pack) -> None:
        self.folder, self.pack = folder, pack
        # No operation has cases in a pack. The result lists those that were declared.
        features = set(pack.capabilities.features) - OPERATIONS.keys()
        self.capabilities = dataclasses.replace(
            pack.capabilities, features=features, forward_writes_cache=False
        )

    @contextmanager
    def playing(self, case: Case) -> Iterator[None]:
        self.case = case
        yield

    def unsupported(self, case: Case) -> str | None:
        return None if case in self.pack.entries else "the case is not in the pack"

    def update_cache(self, batch: kvgate.Batch) -> None:
        if not (self.pack.writes and self.case.paged):
            return reference_write(batch, batch.layout or "nhd")
        names = ["key_cache"] if batch.latent else ["key_cache", "value_cache"]
        for name in names + (["k_scale", "v_scale"] if batch.k_scale.ndim == 3 else []):
            getattr(batch, name).copy_(self._read(name, getattr(batch, name)))

    def forward(self, batch: kvgate.Batch) -> Tensor | tuple[Tensor, Tensor]:
        output = self._read("output", batch.output, batch.num_actual_tokens)
        if "lse" not in self.capabilities.features:
            return output
        return output, self._read("lse", batch.output[..., 0].float(), batch.num_actual_tokens)

    def _read(self, name: str, like: Tensor, rows: int | None = None) -> Tensor:
        """The shape is checked first, so that a wrong file cannot ask for much memory."""
        file = self.pack.entries[self.case].outputs if self.case in self.pack.entries else "?"
        try:
            with safe_open(self.folder / file, "pt") as tensors:
                shape = tensors.get_slice(name).get_shape()
                if shape not in (list(like.shape), [rows, *like.shape[1:]]):
                    raise Violation(
                        "bad-return", f"{file}: {name} is {shape}, not {list(like.shape)}", ""
                    )
                got: Tensor = tensors.get_tensor(name)
        except FileNotFoundError:
            raise Violation("missing-output", f"{file} was not written", "") from None
        except (SafetensorError, OSError) as error:
            raise Violation("missing-output", f"{file} holds no `{name}`: {error}", "") from None
        except (MemoryError, RuntimeError) as error:
            message = f"{file} could not be read: {described(error)}"
            raise Violation("missing-output", message, "") from None
        if got.dtype != like.dtype:
            raise Violation("bad-return", f"{file}: {name} is {got.dtype}, not {like.dtype}", "")
        return got


def verify(folder: Path, progress: Progress | None = None) -> Result:
    pack = manifest.load(folder)
    torch.set_num_threads(1)
    backend = _Recorded(folder, pack)
    tested = BackendUnderTest(backend, backend.capabilities, "cpu", backend.playing)
    target = protocol.Target(str(folder))
    # Nothing can be rerun, so the smallest failing cases stand in for shrunk ones.
    with Pool(workers=InProcess(tested, name_token)) as pool:
        run = Run(pool, target, Settings(effort=Effort(shrink=False)), progress)
        result = run.result
        with run.concluding():
            run.begin()
            result.profile, result.device = "verify", "the port's device"
            result.left_out += manifest.not_carried(pack.capabilities, pack.writes)
            result.caveats += pack.left_out
            result.assumed = [name for name in result.assumed if name != "dense_strides"]
            run.require(pack.requirements, pack.entries)
            run.scheduler.add(pack.entries)
            run.work()
    for finding in result.findings:
        finding.remarks.append(f"inputs: {pack.entries[finding.case].inputs}")
        finding.picture = picture(tested, finding.case, finding.failure)
    return result
