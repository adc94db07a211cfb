"""The messages between a run and its workers. Each message is one line of JSON."""

import msgspec

from kvgate.core.launches import Trace
from kvgate.core.verdict import Diagnosis, Failure, Picture, Verdict
from kvgate.models.inference import Inference, InferenceResult
from kvgate.properties.spec.capabilities import Declared
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.coverage import Requirement
from kvgate.properties.spec.region import Region, Waiver
from kvgate.properties.spec.shrinking import Simplest

DEFAULT_TIMEOUT = 20.0  # seconds


class Target(msgspec.Struct, frozen=True):
    """Which backend a worker loads, and how the worker runs it."""

    name: str = "triton"
    source: str | None = None
    strict: bool = False
    timeout: float = DEFAULT_TIMEOUT
    model: tuple[BaseCase, ...] = ()  # the layers that the search is narrowed to
    widened: bool = False  # also run the features and page sizes that it does not declare
    arch: str | None = None  # the GPU that other projects' code is told it runs on
    known_causes: tuple[str, ...] = ()  # the mistakes that may explain a wrong output
    waived: tuple[Waiver, ...] = ()
    only: Region | None = None  # the region that every drawn case must lie in
    followed: bool = False  # record the comparisons that its code makes

    def with_known_causes(self, causes: tuple[str, ...]) -> "Target":
        return msgspec.structs.replace(self, known_causes=causes)


class _Message(msgspec.Struct, tag=True):
    pass


class _Request(_Message):
    target: Target


class _WithLoadedFiles(_Message, kw_only=True):
    loaded: list[str] = []  # the files that the target has imported


class Describe(_Request):
    pass


class Survey(_Request):
    case: BaseCase | None


class Draw(_Request):
    property: str
    profile: str
    seed: int


class DrawLarge(Draw):
    interpreted: bool  # whether the target runs Triton kernels in the slow interpreter


class DrawSteered(Draw):
    traced: list[tuple[BaseCase, Trace]]  # passing cases, each with the Triton kernels that it ran


class DrawStarts(Draw):
    """Ask for the small steps from which the run follows the target's comparisons."""


class DrawForPaths(DrawSteered):
    """Ask for sweeps, and for more steps on each path that following has found."""

    opened: list[BaseCase]  # the steered cases that took a new path


class Accept(_Request):
    """Ask which of these cases the target declares and does not refuse."""

    cases: list[BaseCase]


class DrawLayers(_Request):
    count: int
    seed: str


class DrawSteps(_Request):
    layer: BaseCase
    properties: list[str]
    count: int
    seed: str


class Illustrate(_Request):
    case: BaseCase
    failure: Failure


class Compile(_Request):
    case: BaseCase


class DrawForCompiling(_Request):
    layers: int


class RunModel(_Request):
    inference: Inference


class RunCase(_Request):
    case: BaseCase


class Explain(_Request):
    case: BaseCase
    failure: Failure
    similar: list[BaseCase]  # larger cases that fail in the same way
    needs: list[str]  # the traits without which the case passes


class Description(_WithLoadedFiles):
    device: str
    gpu: bool
    compiles_each_shape: bool
    room_for_workers: int | None  # how many workers fit in the GPUs' memory
    versions: dict[str, str]
    assumes: list[str]
    skipped: dict[str, str]  # the properties that do not apply, and why
    main: list[str]  # the properties that must each judge every declared value
    large: list[str]  # the properties that get cases as large as the device can afford
    steered: list[str]  # the properties that get cases on the edges of the kernels' tiles
    followed: list[str]  # the properties that get cases on both sides of the target's comparisons
    swept: list[str]  # the properties that get sweeps over ranges of lengths
    simplest: Simplest
    caveats: list[str]
    declared: Declared
    stand_ins: list[str]
    left_out: list[str]  # the layers of a model that the target does not declare


class Surveyed(_Message):
    declares: dict[str, str]
    reasons: list[str]  # why the target does not take the request's case
    probes: dict[str, tuple[BaseCase, bool]]  # each case, and whether `unsupported` refuses it


class Drawn(_Message):
    cases: list[BaseCase]
    refusals: dict[str, int] = {}  # how many cases the target refused, by its reason
    required: list[BaseCase] = []  # the cases that a pass depends on
    edges: int = 0  # how many of the cases are named edge cases
    requirements: list[tuple[Requirement, str]] = []  # with the reason, if the target refuses one


class Judged(_WithLoadedFiles):
    verdict: Verdict
    broken: bool = False  # The server has died or lost its GPU context, and must be replaced.
    compiling: float = 0.0  # seconds spent in Triton's compiler


class Explained(_Message):
    diagnosis: Diagnosis


class Illustrated(_Message):
    script: str | None
    picture: Picture | None


class Binary(msgspec.Struct):
    kernel: str
    shared_memory: int = 0
    spills: int = 0  # bytes of a thread's stack on NVIDIA, and spilled registers on AMD
    failure: Failure | None = None
    registers: int = 0  # of a thread, on NVIDIA


class Compiled(_WithLoadedFiles):
    binaries: list[Binary]  # only the kernels that this worker had not compiled before
    stopped: str | None  # the exception that ended the target's Python code, if any


class ModelRan(_WithLoadedFiles):
    result: InferenceResult


class Ready(_Message):
    pid: int
    template: int = 0  # the process that it was forked from, if that has a target loaded


class Clock(_Message):
    """Gives the target's code `seconds` to return. With None, other code is running."""

    seconds: float | None
    in_target: bool = True
    may_be_slow: bool = False  # Running out of time is then inconclusive, and not a hang.


class Died(_Message):
    status: int  # the exit code, or minus the signal


class Unable(_Message):
    reason: str


_Aiming = DrawLarge | DrawSteered | DrawStarts | DrawForPaths | Accept
DrawRequest = Draw | _Aiming | DrawLayers | DrawSteps | DrawForCompiling
Request = Describe | Survey | DrawRequest | RunCase | Explain | Illustrate | Compile | RunModel
Reply = Description | Surveyed | Drawn | Judged | Explained | Illustrated | Compiled | ModelRan
Event = Reply | Ready | Clock | Died | Unable
