"""What a run and its workers say to each other, one line of JSON a message."""

import msgspec

from kvgate.core.case import Case
from kvgate.core.verdict import Diagnosis, Failure, Verdict


class Target(msgspec.Struct, frozen=True):
    name: str = "triton"
    source: str | None = None
    strict: bool = False
    timeout: float = 20.0
    model: tuple[Case, ...] = ()  # the layers that the search is narrowed to
    widened: bool = False  # give it features and page sizes that it does not declare


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Describe(_Message, frozen=True):
    target: Target


class Survey(_Message, frozen=True):
    target: Target
    case: Case | None


class Draw(_Message, frozen=True):
    target: Target
    property: str
    profile: str
    seed: int


class Run(_Message, frozen=True):
    target: Target
    case: Case


class Explain(_Message, frozen=True):
    target: Target
    case: Case
    failure: Failure
    witnesses: list[Case]
    needs: list[str]


class Description(_Message, frozen=True):
    device: str
    gpu: bool
    room_for_workers: int | None  # in the GPU's memory
    versions: dict[str, str]
    assumes: list[str]
    skipped: dict[str, str]  # the properties that do not apply, and why
    declared: dict[str, list[str]]  # by field of a case: the values that should be covered
    simplest: dict[str, list[int | str]]  # by field of a case: what to shrink toward, best first
    caveats: list[str]


class Surveyed(_Message, frozen=True):
    declares: dict[str, str]
    reasons: list[str]  # against the case
    probes: dict[str, Case]


class Drawn(_Message, frozen=True):
    cases: list[Case]
    edges: int
    refusals: dict[str, int]


class Judged(_Message, frozen=True):
    verdict: Verdict
    spent: bool = False  # the worker's GPU context is broken, so it must be replaced


class Explained(_Message, frozen=True):
    diagnosis: Diagnosis


class Ready(_Message, frozen=True):
    pid: int


class Clock(_Message, frozen=True):
    """The target's code now has this long to return; None when other code is running."""

    seconds: float | None
    in_target: bool = True


class Died(_Message, frozen=True):
    status: int  # the exit code, or minus the signal


class Unable(_Message, frozen=True):
    reason: str


Request = Describe | Survey | Draw | Run | Explain
Reply = Description | Surveyed | Drawn | Judged | Explained
Event = Reply | Ready | Clock | Died | Unable
