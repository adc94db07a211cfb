"""Judge the outputs that a port wrote into a pack, by playing them back as a backend."""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

import kvgate
from kvgate.core.backend import reference_write
from kvgate.core.case import Case
from kvgate.core.errors import Violation
from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure
from kvgate.core.vocabulary import EXTREME_INPUTS
from kvgate.ports import manifest
from kvgate.properties.diagnosis.explain import explain
from kvgate.properties.diagnosis.picture import picture
from kvgate.properties.diagnosis.residual import name_token
from kvgate.properties.evaluate import evaluate
from kvgate.properties.subject import Subject
from kvgate.runner.result import Finding, Result

_DIAGNOSES = 8  # for each symptom
_CHEAP = 30  # effort; trying every known mistake on a larger case is slow
Failing = tuple[Case, Failure]


class _Recorded(kvgate.Backend):
    def __init__(self, folder: Path, pack: manifest.Pack) -> None:
        self.folder, self.pack = folder, pack
        self.capabilities = dataclasses.replace(pack.capabilities, forward_writes_cache=False)

    @contextmanager
    def playing(self, case: Case) -> Iterator[None]:
        self.case = case
        yield

    def unsupported(self, case: Case) -> str | None:
        return None if case in self.pack.entries else "the case is not in the pack"

    def update_cache(self, batch: kvgate.Batch) -> None:
        if not (self.pack.writes and self.case.paged):
            return reference_write(batch, batch.layout or "nhd")
        names = ["key_cache", "value_cache"][: 2 - batch.latent]
        for name in names + ["k_scale", "v_scale"] * (batch.k_scale.ndim == 3):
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
        if got.dtype != like.dtype:
            raise Violation("bad-return", f"{file}: {name} is {got.dtype}, not {like.dtype}", "")
        return got


def verify(folder: Path) -> Result:
    start, pack = time.monotonic(), manifest.load(folder)
    torch.set_num_threads(1)
    backend = _Recorded(folder, pack)
    subject = Subject(backend, backend.capabilities, "cpu", backend.playing)
    result = Result(target=str(folder), profile="verify", device="the port's device")
    result.versions, result.caveats = {"kvgate": kvgate.__version__}, [*pack.left_out]
    result.assumed = sorted({*pack.capabilities.assumes} - {"dense_strides"})
    if not pack.writes:
        result.skipped["write"] = "the pack was exported without --writes"
    failing: dict[str, list[Failing]] = {}
    for case in pack.entries:
        verdict = evaluate(subject, case, lambda other: other in pack.entries)
        result.record(case, verdict)
        for failure in verdict.failures:
            failing.setdefault(SYMPTOMS[failure.code], []).append((case, failure))
    for group in failing.values():
        result.findings += _findings(subject, pack, group)
    result.passed = bool(result.cases) and not result.findings
    result.error = None if result.cases else "nothing was checked"
    result.seconds = round(time.monotonic() - start, 1)
    return result


def _traits(case: Case) -> set[str]:
    found = {*case.features, *case.hazards}
    return found | {"inputs"} if case.inputs in EXTREME_INPUTS else found


def _findings(subject: Subject, pack: manifest.Pack, failing: list[Failing]) -> list[Finding]:
    """Nothing can be rerun, so the smallest failing cases stand in for shrunk ones."""
    failing.sort(
        key=lambda each: (
            each[1].statistical,
            each[0].inputs in EXTREME_INPUTS,  # they hide the token
            each[0].effort // _CHEAP,
            len(_traits(each[0])),
            each[0].keys,
        )
    )
    cases = [case for case, _ in failing]
    # What all of them have says something only if they are many, and most cases lack it.
    common = set.intersection(*map(_traits, cases)) if len(cases) >= 4 else set()
    having = Counter(name for case in pack.entries for name in _traits(case))
    needs = sorted(name for name in common if 2 * having[name] < len(pack.entries))
    found: dict[str | None, Finding] = {}
    tried: list[set[str]] = []
    for case, failure in failing:
        if (
            len(tried) == _DIAGNOSES
            or (tried and (not failure.row or case.effort > _CHEAP))
            or tried.count(_traits(case)) > 1
        ):
            continue
        tried.append(_traits(case))
        alike = [
            x for x in cases if x != case and x.features == case.features and x.effort < _CHEAP
        ]
        diagnosis = Diagnosis(failure.code)
        if failure.code != "missing-output":
            diagnosis = explain(subject, case, failure, alike[:5], needs, name_token)
        if diagnosis.cause not in found:
            remarks = [f"inputs: {pack.entries[case].inputs}"]
            remarks += [f"every failing case has {', '.join(needs)}"] * bool(needs)
            shown = picture(subject, case, failure)
            found[diagnosis.cause] = Finding(
                case, failure, diagnosis, remarks=remarks, picture=shown
            )
    findings = [finding for cause, finding in found.items() if cause] or [*found.values()]
    findings[0].occurrences = len(failing) - len(findings) + 1
    return findings
