"""What a judge says about one case."""

from itertools import zip_longest
from typing import Literal, SupportsFloat

import msgspec

from kvgate.core.launches import Trace

Status = Literal["passed", "failed", "refused", "inconclusive"]

# Each code, and the symptom that it belongs to. One bug often shows as several codes of a symptom.
SYMPTOMS = {
    "wrong-output": "output",
    "non-finite-output": "output",
    "unwritten-output": "output",
    "imprecise-output": "output",
    "answer-changed": "output",
    "bits-changed": "bits",
    "wrong-lse": "lse",
    "bad-return": "return",
    "wrong-write": "write",
    "stray-write": "write",
    "wrong-copy": "copy",
    "wrong-rotation": "rotation",
    "wrong-merge": "merge",
    "wrong-logits": "logits",
    "wrong-selection": "selection",
    "wrong-entry": "entry",
    "wrong-address": "address",
    "wrong-input": "tokens",
    "wrong-answer": "answer",
    "stalled": "stalled",
    "modified-input": "input",
    "out-of-bounds": "bounds",
    "race": "race",
    "missing-output": "missing",
    "compile-error": "compile",
    "too-much-shared-memory": "shared",
    "too-much-tensor-memory": "shared",
    "tampered": "tampered",
    "raised": "raised",
    "crashed": "crashed",
    "hung": "hung",
}

# Reasons of an inconclusive verdict.
NO_ROOM = "the device ran out of memory"
TOO_SLOW = "a step of a server's size took too long on a CPU (see --timeout)"


class Row(msgspec.Struct, frozen=True):
    seq: int
    query: int
    head: int


GROSS = 1.0  # the largest size of an error, and that of one that cannot be measured


class Evidence(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What was wrong in a failing case, by which one failure is told from another."""

    # Numbers that sum up where the error is and how large, each with its tolerance.
    fingerprint: tuple[tuple[float, float], ...] = ()
    # The worst error that no known mistake accounts for, over the largest value of its sequence.
    # It is 0 if the known mistakes reproduce the output.
    size: float = GROSS
    exception: str = ""  # its type, if the kernel raised one

    def repeats(self, earlier: "Evidence") -> bool:
        """Return whether one case, run twice, went wrong in the same way."""
        if self.exception != earlier.exception:
            return False
        pairs = zip_longest(self.fingerprint, earlier.fingerprint, fillvalue=(0.0, 0.0))
        return all(
            abs(now - then) <= max(tolerance, earlier_tolerance)
            for (now, tolerance), (then, earlier_tolerance) in pairs
        )


class Failure(msgspec.Struct, frozen=True):
    code: str
    message: str
    location: str = ""  # the kernel's file and line, where known
    row: Row | None = None
    statistical: bool = False  # could be chance, so it must repeat on fresh values
    evidence: Evidence | None = None


class Error(msgspec.Struct, frozen=True):
    """Norms of errors on randn inputs, over the norm of the output."""

    kernel: float  # against the oracle on the stored values
    quantisation: float = 0.0  # of that oracle, against the oracle on the unquantised values


class Verdict(msgspec.Struct, frozen=True):
    status: Status
    failures: tuple[Failure, ...] = ()
    reason: str = ""  # why it was refused or inconclusive
    margins: dict[str, float] = {}  # each judge's worst error over its limit
    caveats: tuple[str, ...] = ()
    error: Error | None = None
    trace: Trace = Trace()
    hazards: tuple[str, ...] = ()  # those of the case that changed what the backend was given
    events: tuple[str, ...] = ()  # what was seen to happen in the target, such as a preemption


class Diagnosis(msgspec.Struct, frozen=True):
    cause: str | None = None  # a stable name, or None where the cause is not known
    lines: tuple[str, ...] = ()


class Picture(msgspec.Struct, frozen=True):
    """The error over its limit, by token and head, near the worst of it. Above 1 is wrong."""

    tokens: list[tuple[int, int]]  # each one's sequence and position
    heads: list[int]
    excess: list[list[float]]  # [tokens][heads]
    page_size: int  # 0 without pages
    before_shrinking: bool = False  # In a result before version 4, it shows the original case.


def contrasted(got: SupportsFloat, wanted: SupportsFloat, least: int = 5) -> str:
    """Return a phrase like "1.00001, not 1", with enough digits to tell the two apart."""
    for digits in range(least, 10):
        texts = [f"{float(x):.{digits}g}" for x in (got, wanted)]
        if texts[0] != texts[1]:
            break
    return ", not ".join(texts)
