"""What an operation must say about itself, and all that shared code does with that.

An operation builds a batch of tensors from a case, and says what a call on that batch must give.
`check`, `fuzz`, `@given`, `assert_close`, captures, packs and the C interface follow from those.
"""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from kvgate.core.errors import unknown
from kvgate.core.precision import Precision
from kvgate.core.verdict import Diagnosis, Failure, Picture, Verdict
from kvgate.core.vocabulary import DTYPES, spelled
from kvgate.properties import captures, tensor_files
from kvgate.properties.checks import explain
from kvgate.properties.checks.call import Caller, ResultForm
from kvgate.properties.checks.evaluate import evaluate, plain_evidence, with_evidence
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive
from kvgate.properties.judge.effects import Effects
from kvgate.properties.judge.expected import Expected
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.judge.suspects import Suspect
from kvgate.properties.memory.watched import Memory, layout_under
from kvgate.properties.property import Property
from kvgate.properties.search.drawing import Drawing
from kvgate.properties.search.required import first_case
from kvgate.properties.spec.backend import defines
from kvgate.properties.spec.case import BaseCase, CapturedCall
from kvgate.reference.cache import bits

C = TypeVar("C", bound=BaseCase)
B = TypeVar("B")


class Call(NamedTuple):
    """One call of an operation, ready to be made."""

    caller: Caller
    batch: Any  # Its tensors lie in the caller's memory, on the host.


class Mistake(NamedTuple):
    """A way in which kernels get the operation wrong."""

    cause: str  # a short name that stays the same from one release to the next
    says: str  # This completes the sentence "It is reproduced by this mistake: ...".
    expected: Iterable[Expected]  # what a kernel that makes the mistake gives


class Region(Protocol):
    """A part of memory that a call may change, and that `Expected` cannot describe."""

    def lift(self) -> None:
        """Take what the call left there, and put back what was there before."""

    def judge(self) -> Judgement: ...


class Operation(Generic[C, B]):
    name: ClassVar[str]
    batch_type: ClassVar[Any]  # a dataclass of the call's tensors and settings
    changes: ClassVar[Sequence[str]] = ()  # the tensors that a call may change in place
    pools: ClassVar[Sequence[str]] = ()  # the tensors whose rows may lie 2^31 elements apart
    always_dense: ClassVar[Sequence[str]] = ()  # the tensors, such as weights, that get no gaps
    # A name for each axis of each tensor. In a user's tensors, axes of one name must be one size.
    axes: ClassVar[Mapping[str, Sequence[str]]] = {}
    parameters: ClassVar[Sequence[str]] = ("batch",)  # the method's: the batch, or fields of it
    is_a_feature: ClassVar[bool] = False  # A backend must list its name in `features`.
    drawing: ClassVar[Drawing] = Drawing()

    def __init__(self) -> None:
        """Raise if a list of tensors names one that the batch lacks, as that would test less."""
        fields = [field.name for field in dataclasses.fields(self.batch_type)]
        for attribute in ("changes", "pools", "always_dense", "axes"):
            if isinstance(names := getattr(self, attribute), str):
                raise TypeError(f"`{attribute}` of {self.name} must be a tuple: add a comma")
            if strays := [name for name in names if name not in fields]:
                message = unknown("field of the batch", strays[0], fields)
                raise TypeError(f"`{attribute}` of {self.name} has an {message}")

    # An operation defines these three, and usually `mistakes`.

    def build(self, case: C) -> B:
        """Return the batch of a case, with tensors on the CPU. Their strides are kept."""
        raise NotImplementedError

    def results(self, batch: B, capabilities: Any) -> dict[str, ResultForm]:
        """Return the name and the form of each tensor that the method returns, in order."""
        return {}

    def expected(self, batch: B, precision: Precision) -> Iterable[Expected]:
        """Yield the right values of each result, and of each part of `changes` that may change."""
        return ()

    def mistakes(self, batch: B, precision: Precision) -> Iterable[Mistake]:
        return ()

    def regions(self, batch: B) -> list[Region]:
        return []

    @property
    def method(self) -> str:
        """The name of the backend's method."""
        return self.name

    @property
    def properties(self) -> Sequence[Property]:
        return [Property(self.name)]

    def edges(self, capabilities: Any) -> Iterable[dict[str, Any]]:
        """Yield named edge cases, as fields of a case. They are run beside those of `Drawing`."""
        return ()

    # The path from a case to a judgement.

    def check(self, tested: BackendUnderTest, case: C) -> Judgement:
        if isinstance(case, CapturedCall):
            batch = captures.read(Path(case.capture)).batch
            simplest = first_case(tested.capabilities, case.property)
            try:
                reason = tested.refusal(self.case_like(batch, simplest))
            except ValueError as error:  # A size is past the range of its field.
                reason = str(error)
            if reason:
                raise Inconclusive(f"the target does not take the captured call: {reason}")
            return self.judge(self.placed(tested, case, batch))
        return self.judge(self.call_for(tested, case))

    def call_for(self, tested: BackendUnderTest, case: C) -> Call:
        return self.placed(tested, case, self.build(case))

    def placed(self, tested: BackendUnderTest, case: BaseCase, batch: B) -> Call:
        """Return the call of a batch whose tensors have been copied into watched memory."""
        memory, batch = Memory(case, tested.device, tested.backend.guard_pages), copy.copy(batch)
        memory.writable = self.changes
        for name, x, fill, view, spans in self._layout(case, batch):
            setattr(batch, name, memory.add(name, x, fill, view, spans))
        return Call(Caller(tested, case, memory), batch)

    def _layout(self, case: BaseCase, batch: B) -> Iterator[tuple[Any, ...]]:
        for number, (name, x) in enumerate(vars(batch).items()):
            if isinstance(x, Tensor):
                fill = case.poison if x.is_floating_point() else 0
                hazards = () if name in self.always_dense else case.hazards
                yield name, x, fill, *layout_under(hazards, x, name in self.pools, number)

    def arguments(self, batch: B) -> list[Any]:
        return [batch if name == "batch" else getattr(batch, name) for name in self.parameters]

    def batch_in(self, arguments: Sequence[Any]) -> B:
        """Return the batch, given the arguments with which the backend's method was called."""
        return arguments[0] if self.parameters[0] == "batch" else self.batch_type(*arguments)

    def judge(self, call: Call, kernel: Callable[..., Any] | None = None) -> Judgement:
        """Call the backend's method, or `kernel` in its place, once. Judge all that it did."""
        caller, batch = call
        tested, method = caller.tested, kernel or getattr(caller.tested.backend, self.method)
        wanted, precision = self.results(batch, tested.capabilities), tested.capabilities.precision
        regions = self.regions(batch)
        effects = Effects(batch, self._all_expected(call, wanted, bool(regions)), wanted)

        def collect(returned: list[Any]) -> None:
            results = caller.results(self.method, returned, wanted)
            for region in regions:
                region.lift()
            effects.take(results)

        def reproducing() -> list[Suspect[Any]]:
            mistakes = () if effects.are_explained_by([]) else self.mistakes(batch, precision)
            found = (each for each in mistakes if effects.are_explained_by(each.expected))
            return [Suspect(mistake.cause, mistake.says, bool) for mistake in found]

        arguments = self.arguments(caller.memory.on_device(batch))
        caller.watch(self.method, lambda: caller.at_once(method(*arguments)), collect)
        result = effects.judge()
        result.margins = {self.name: max(result.margins.values())} if result.margins else {}
        may_be_known = result.failures and tested.known_causes
        if may_be_known and any(each.cause in tested.known_causes for each in reproducing()):
            result.failures = [_explained(failure) for failure in result.failures]
        for region in regions:
            result.include(region.judge())
        result.failures, result.reproducing = caller.failures + result.failures, reproducing
        return result

    def _all_expected(
        self, call: Call, results: Collection[str], has_regions: bool
    ) -> list[Expected]:
        """Return what `expected` yields. Raise if a slip there would leave a tensor unjudged."""
        caller, batch = call
        caller.memory.remember()
        given = list(self.expected(batch, caller.tested.capabilities.precision))
        if changes := caller.memory.undo_changes():
            raise TypeError(f"`expected` of {self.name} changed {changes[0].name}: use a copy")
        expected = [each for each in given if each.name != "lse" or "lse" in results]
        names = Counter(each.name for each in expected)
        for name in (*names, *results, *(() if has_regions else self.changed_in(batch))):
            if name not in (*results, *self.changes):
                raise TypeError(f"{self.name} expects {name}, which is no result and no change")
            if names[name] != 1:
                raise TypeError(f"{self.name} must expect {name} once, not {names[name]} times")
        for each in expected:
            if torch.as_tensor(each.limit).isnan().any():
                raise Inconclusive(f"the limit on {each.name} is NaN")
        return expected

    def verdict(self, tested: BackendUnderTest, case: C) -> Verdict:
        """Return the case's verdict, with the evidence that tells each failure from others."""
        return with_evidence(evaluate(tested, case), plain_evidence)

    def effective_hazards(self, case: C, capabilities: Any) -> tuple[str, ...]:
        """Return the case's hazards that change what the backend is given. Only those count."""

        def given(hazards: Iterable[str]) -> list[object]:
            changed = case.but(hazards=list(hazards))
            layout = self._layout(changed, self.build(changed))
            return [(bits(x).numpy().tobytes(), repr(fill), view) for _, x, fill, view, _ in layout]

        whole = given(case.hazards)
        return tuple(name for name in case.hazards if given({*case.hazards} - {name}) != whole)

    # Which backends the operation applies to.

    def why_not(self, backend: Any) -> str | None:
        """Return why this backend is not judged on the operation, or None if it is."""
        return None if defines(backend, self.method) else f"the target has no {self.method}"

    def mismatch(self, backend: Any) -> str | None:
        """Return a message if the backend declares something that the gate would never call."""
        return None

    # What is said of a failure.

    def explain(
        self,
        tested: BackendUnderTest,
        case: C,
        failure: Failure,
        similar: list[C],
        needs: Collection[str],
    ) -> Diagnosis:
        """`similar` are larger cases that fail alike. The failure needs each trait in `needs`."""
        circumstance = self.circumstance(tested, case, failure, needs)
        if circumstance.cause in case.HAZARDS or failure.location or failure.code == "raised":
            return circumstance
        found = explain.mistake_behind(tested, case, similar)
        return Diagnosis(found.cause or circumstance.cause, found.lines + circumstance.lines)

    def circumstance(
        self, tested: BackendUnderTest, case: C, failure: Failure, needs: Collection[str]
    ) -> Diagnosis:
        claims = [*explain.hazard_claims(case, needs), *explain.evident_claims(failure)]
        claim = explain.first_standing(tested, claims, failure)
        return claim.diagnosis() if claim else Diagnosis()

    def picture(self, tested: BackendUnderTest, case: C, failure: Failure) -> Picture | None:
        return None

    def script(
        self, tested: BackendUnderTest, case: C, failure: Failure, target: Any
    ) -> str | None:
        """Return a program that shows the failure without the gate, if there can be one."""
        return None

    def passes_a_wrong_result(self) -> bool:
        """Try the judge on a plainly wrong result, in case a target has tampered with torch."""
        right = Expected("result", torch.ones(2, dtype=torch.float64), 0.01)
        return not all(right.judge(torch.full((2,), x)).failures for x in (1.5, torch.nan))

    # Calls that someone else has made.

    def batch_from(self, fields: Mapping[str, Any]) -> B:
        """Return the batch of a user's tensors, on the CPU. Raise if they do not fit together."""
        return tensor_files.checked_batch(self.batch_type, fields, self.axes)

    def case_like(self, batch: B, simplest: C) -> C:
        """Return a case with the batch's settings, to ask a backend whether it takes the batch.

        `simplest` is a case that the backend declares. By default it is given the dtype of the
        batch's first matrix, and each setting or axis of the batch that has the name of a field.
        """
        found: dict[str, Any] = {}
        for name, x in vars(batch).items():
            if isinstance(x, Tensor):
                found |= zip(self.axes.get(name, ()), x.shape, strict=False)
                if x.ndim > 1 and spelled(x.dtype) in DTYPES:
                    found.setdefault("dtype", spelled(x.dtype))
            elif x or isinstance(x, bool):  # A file holds a setting that is off as 0.
                found[name] = x
        return simplest.but(**{name: x for name, x in found.items() if name in simplest.TYPES})

    def played_back(self, recorded: Callable[[str, ResultForm], Tensor], capabilities: Any) -> Any:
        """Return a method that does what a recorded call did.

        `recorded` is given the name and the form of a result or of a changed argument.
        """

        def method(*arguments: Any) -> list[Tensor]:
            batch = self.batch_in(arguments)
            for name in self.changed_in(batch):
                x = getattr(batch, name)
                bits(x).copy_(bits(recorded(name, ResultForm(tuple(x.shape), (x.dtype,)))))
            return [recorded(*each) for each in self.results(batch, capabilities).items()]

        return method

    def changed_in(self, batch: B) -> list[str]:
        """Return the tensors of `changes` that a call on this batch may change."""
        return [name for name in self.changes if getattr(batch, name) is not None]

    def load_capture(self, path: Path) -> BaseCase:
        captures.read(path)
        return BaseCase(property=self.properties[0].name, capture=str(path.absolute()))

    def recorded_fault(self, path: Path) -> Failure | None:
        """Return what was wrong with the call in a capture, as it was recorded."""
        return next(iter(captures.read(path).judge().failures), None)

    def cannot_show(self, fault: Failure, features: Collection[str], skipped: Any) -> str | None:
        """Return why a replay on this target cannot show a capture's recorded fault, if so."""
        return None

    def save_excerpt(self, case: C, path: Path) -> None:
        """Save a case whose numbers are a part of a capture as a capture of its own."""
        raise NotImplementedError


def _explained(failure: Failure) -> Failure:
    """Return the failure with an error of size 0, since a known mistake accounts for all of it."""
    return replace(failure, evidence=replace(plain_evidence(failure), size=0.0))
