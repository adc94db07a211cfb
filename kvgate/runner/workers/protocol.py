"""What a run and its workers say to each other, one line of JSON a message."""

import msgspec

from kvgate.core.launches import Trace
from kvgate.core.verdict import Diagnosis, Failure, Picture, Verdict
from kvgate.models.inference import Inference, InferenceResult
from kvgate.properties.spec.capabilities import Declared
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.coverage import Requirement
from kvgate.properties.spec.shrinking import Simplest
from kvgate.properties.spec.waiver import Waiver

DEFAULT_TIMEOUT = 20.0  # seconds


class Target(msgspec.Struct, frozen=True):
    name: str = "triton"
    source: str | None = None
    strict: bool = False
    timeout: float = DEFAULT_TIMEOUT
    model: tuple[BaseCase, ...] = ()  # the layers that the search is narrowed to
    widened: bool = False  # give it features and page sizes that it does not declare
    arch: str | None = None  # the GPU that other projects' code is told it runs on
    known_causes: tuple[str, ...] = ()  # the mistakes that may explain a wrong output
    waived: tuple[Waiver, ...] = ()

    def knowing(self, causes: tuple[str, ...]) -> "Target":
        return msgspec.structs.replace(self, known_causes=causes)


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Describe(_Message, frozen=True):
    target: Target


class Survey(_Message, frozen=True):
    target: Target
    case: BaseCase | None


class Draw(_Message, frozen=True):
    target: Target
    property: str
    profile: str
    seed: int


class DrawLarge(_Message, frozen=True):
    target: Target
    profile: str
    seed: int
    interpreted: bool
    property: str


class DrawSteered(_Message, frozen=True):
    target: Target
    profile: str
    seed: int
    traced: list[tuple[BaseCase, Trace]]  # passing cases that ran Triton kernels
    property: str


class DrawLayers(_Message, frozen=True):
    target: Target
    count: int
    seed: str


class DrawSteps(_Message, frozen=True):
    target: Target
    layer: BaseCase
    properties: list[str]
    count: int
    seed: str


class Illustrate(_Message, frozen=True):
    target: Target
    case: BaseCase
    failure: Failure


class Compile(_Message, frozen=True):
    target: Target
    case: BaseCase


class DrawForCompiling(_Message, frozen=True):
    target: Target
    layers: int


class RunModel(_Message, frozen=True):
    target: Target
    inference: Inference


class Run(_Message, frozen=True):
    target: Target
    case: BaseCase


class Explain(_Message, frozen=True):
    target: Target
    case: BaseCase
    failure: Failure
    similar: list[BaseCase]  # larger cases that fail alike
    needs: list[str]


class Description(_Message, frozen=True):
    device: str
    gpu: bool
    room_for_workers: int | None  # in the GPU's memory
    versions: dict[str, str]
    assumes: list[str]
    skipped: dict[str, str]  # the properties that do not apply, and why
    main: list[str]  # the properties that must each judge every declared value
    large: list[str]  # those that get cases as large as the device can afford
    steered: list[str]  # those that get cases on the edges of the kernels' tiles
    simplest: Simplest
    caveats: list[str]
    declares: dict[str, str]  # in words
    declared: Declared
    stand_ins: list[str] = []
    left_out: list[str] = []  # the layers of a model that the target does not declare
    loaded: list[str] = []  # the target's files, here and below


class Surveyed(_Message, frozen=True):
    declares: dict[str, str]
    reasons: list[str]  # against the case
    probes: dict[str, tuple[BaseCase, bool]]  # each with whether `unsupported` refuses it


class Suite(_Message, frozen=True):
    cases: list[BaseCase]
    required: list[BaseCase]  # those of them that a pass depends on
    edges: int
    requirements: list[tuple[Requirement, str]]  # each with a reason, if the target refuses it
    refusals: dict[str, int]


class Drawn(_Message, frozen=True):
    cases: list[BaseCase]
    refusals: dict[str, int] = {}


class Judged(_Message, frozen=True):
    verdict: Verdict
    spent: bool = False  # the worker's GPU context is broken, so it must be replaced
    compiling: float = 0.0  # seconds
    loaded: list[str] = []


class Explained(_Message, frozen=True):
    diagnosis: Diagnosis


class Illustrated(_Message, frozen=True):
    script: str | None
    picture: Picture | None


class Binary(msgspec.Struct, frozen=True):
    kernel: str
    shared_memory: int = 0
    spills: int = 0  # bytes of a thread's stack, or on AMD registers
    failure: Failure | None = None
    registers: int = 0  # of a thread, on NVIDIA


class Compiled(_Message, frozen=True):
    binaries: list[Binary]  # those that this worker had not compiled before
    stopped: str | None  # why the target's Python code did not get to its end
    loaded: list[str] = []


class ModelRan(_Message, frozen=True):
    result: InferenceResult
    loaded: list[str] = []


class Ready(_Message, frozen=True):
    pid: int
    template: int = 0  # the process that it was forked from, if that has a target loaded


class Clock(_Message, frozen=True):
    """The target's code now has this long to return; None when other code is running."""

    seconds: float | None
    in_target: bool = True
    may_be_slow: bool = False  # so that running out of time is no hang


class Died(_Message, frozen=True):
    status: int  # the exit code, or minus the signal


class Unable(_Message, frozen=True):
    reason: str


_Drawing = Draw | DrawLarge | DrawSteered | DrawLayers | DrawSteps | DrawForCompiling
Request = Describe | Survey | _Drawing | Run | Explain | Illustrate | Compile | RunModel
_Cases = Suite | Drawn
Reply = Description | Surveyed | _Cases | Judged | Explained | Illustrated | Compiled | ModelRan
Event = Reply | Ready | Clock | Died | Unable
