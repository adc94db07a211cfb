"""What the cases of every operation have in common."""

import builtins
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import msgspec
from msgspec import Meta

from kvgate.core import vocabulary
from kvgate.core.plural import count
from kvgate.core.sizes import allows
from kvgate.properties import registry
from kvgate.properties.spec import shrinking
from kvgate.properties.spec.hazards import COMMON_HAZARDS, Hazard
from kvgate.properties.spec.record import Record, one_of
from kvgate.properties.spec.shrinking import Move, Simplest, Trait

MAX_SEQS = 4096
MAX_HISTORY = 2000
MAX_ELEMENTS = 2**27  # of one tensor

Length = Annotated[int, Meta(ge=0, le=2**20)]
Seqs = tuple[tuple[int, int], ...]


class BaseCase(Record):
    """The plain values from which the tensors of one call are rebuilt.

    An operation extends this class with fields of its own. A bool field is a feature, which a
    backend gets only if it declares it. The values of any other field are listed in `VALUES`.
    """

    PROPERTIES: ClassVar[Mapping[str, str]] = {}  # what each of the operation's properties claims
    # The values worth trying of each field, the simplest first. A text can have no other value.
    VALUES: ClassVar[Mapping[str, Sequence[Any]]] = {"dtype": vocabulary.DTYPES}
    OTHER_SIZES: ClassVar[Sequence[str]] = ()  # more fields that a kernel may have thresholds for
    INPUTS: ClassVar[Sequence[str]] = ("randn",)  # the kinds of numbers, the plainest first
    EXTREME_INPUTS: ClassVar[Mapping[str, str]] = {}  # those that models rarely have, in words
    HAZARDS: ClassVar[Mapping[str, Hazard]] = COMMON_HAZARDS

    # These four tell triage how the operation's traits and causes relate to each other.
    LENGTH_TRAITS: ClassVar[Sequence[str]] = ("sequences", "queries", "context", "decode")
    ROW_COUNTS: ClassVar[Sequence[str]] = ()  # fields that only repeat the same work on more rows
    VAGUE_CAUSES: ClassVar[Sequence[str]] = ()  # causes that many different mistakes share
    ECHOED_CAUSES: ClassVar[Mapping[str, str]] = {}  # a cause that is another one's side effect
    SHRINK_SECONDS: ClassVar[float] = 30.0  # the time in which to shrink one failure

    property: str = ""  # If none is given, it is the first property of the case's operation.
    inputs: str = "randn"
    dtype: str = "float16"
    # Each sequence's queries, which are its new tokens, and its keys, which are all its tokens.
    seqs: tuple[tuple[Length, Length], ...] = ((1, 1),)
    padding: Annotated[int, Meta(ge=0, le=4096)] = 0  # rows past the last sequence
    hazards: tuple[str, ...] = ()
    seed: Annotated[int, Meta(ge=0)] = 0  # It decides the numbers, and no setting.
    autotune: Annotated[int, Meta(ge=0)] = 0  # which configuration an interpreted kernel runs
    guard_at_start: bool = False  # A C library's buffers touch a guard page there, not at the end.
    history: tuple[Any, ...] = ()  # the cases to run first, if a fault depends on earlier calls

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if isinstance(cls.INPUTS, str):
            raise TypeError("INPUTS must be a tuple: add a comma")
        hazards = cls.HAZARDS.values() if isinstance(cls.HAZARDS, Mapping) else [None]
        if not all(isinstance(each, Hazard) for each in hazards):
            raise TypeError("HAZARDS must map each name to a Hazard")

    def __new__(cls, **given: Any) -> Self:
        """Make the case of whichever operation has the given property."""
        case = cls.unvalidated(given)
        for problem in case.problems():
            raise ValueError(problem)
        return case

    def __init__(self, **given: Any) -> None:
        pass

    @classmethod
    def unvalidated(cls, given: Mapping[str, Any]) -> Self:
        """Return a case whose fields have been checked one by one, but not in combination."""
        given = {"property": next(iter(cls.PROPERTIES), registry.default_property()), **given}
        own_type = _type_for(given)
        return own_type.of_checked(own_type.checked(own_type.completed(given)))

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Return the given fields, with any whose default depends on the others."""
        return given

    @classmethod
    def parsers(cls) -> dict[str, Callable[[Any], Any]]:
        def hazards(given: Any) -> tuple[str, ...]:
            return tuple(map(one_of("hazard", cls.HAZARDS), msgspec.convert(given, list[str])))

        texts = {name: x for name, x in cls.VALUES.items() if isinstance(x[0], str)}
        texts |= {"property": list(registry.case_types()), "inputs": cls.INPUTS}
        parsers = {name: one_of(name, known) for name, known in texts.items()}
        return {**parsers, "hazards": hazards, "history": _cases}

    def but(self, **changes: Any) -> Self:
        """Return a copy with these fields changed.

        Each field is checked now. Their combination is checked when the case is used, so that
        changes can be made one at a time.
        """
        own_type, kept = type(self), self._changed
        if "property" in changes:
            own_type = _type_for(kept | changes)
            kept = {name: value for name, value in kept.items() if name in own_type.TYPES}
        return own_type.of_checked(kept | own_type.checked(changes))

    def with_turn(self, turn: int) -> Self:
        """Return a copy in which the settings that a run takes by turns have this turn's values."""
        return self.but(autotune=turn, guard_at_start=turn % 4 == 3)

    def without_step(self) -> Self:
        """Return the layer of this case: the settings that a kernel is compiled for."""
        first = next(name for name, each in registry.case_types().items() if isinstance(self, each))
        step = {name: self.DEFAULTS[name] for name in BaseCase.TYPES if name != "dtype"}
        return self.but(**step | {"property": first})

    def plain_fields(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as values that JSON can hold."""
        fields = self.changed_fields()
        if self.history:
            fields["history"] = [earlier.plain_fields() for earlier in self.history]
        return fields

    def __repr__(self) -> str:
        """Return the source of an equal `kvgate.Case`."""
        fields = self.plain_fields() | ({"history": self.history} if self.history else {})
        if self.property == registry.default_property():
            del fields["property"]
        return f"Case({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis prints a failing example with this method."""
        printer.text(repr(self))

    # Which cases mean something.

    def contradiction(self) -> str | None:
        """Return why no backend can be given this case, or None if one can."""
        return next(self.problems(), None) or next(self.too_large(), None)

    def problems(self) -> Iterator[str]:
        """Yield each way in which the fields contradict each other."""
        if len(self.history) > MAX_HISTORY or any(each.history for each in self.history):
            yield f"history holds at most {MAX_HISTORY:,} cases, with no history of their own"
        if not 1 <= len(self.seqs) <= MAX_SEQS or self.tokens == 0:
            yield f"seqs must list 1 to {MAX_SEQS} sequences, with at least one query among them"
        if self.queries_are_keys and any(0 < keys < queries for queries, keys in self.seqs):
            yield "seqs: a decoder sequence has at least as many keys as queries, or none"

    def too_large(self) -> Iterator[str]:
        if self.elements > MAX_ELEMENTS:
            yield "seqs: a tensor would exceed 2^27 elements"

    def undeclared(self, capabilities: Any) -> Iterator[str]:
        """Yield each value of the case, such as "dtype float32", that a backend leaves out."""
        for field in self.VALUES:
            if not allows(getattr(capabilities, f"{field}s", None), getattr(self, field)):
                yield f"{field} {getattr(self, field)}"

    # What follows from the fields.

    @builtins.property
    def tokens(self) -> int:
        return sum(queries for queries, _ in self.seqs)

    @builtins.property
    def keys(self) -> int:
        return sum(keys for _, keys in self.seqs)

    @builtins.property
    def max_query_len(self) -> int:
        return max(queries for queries, _ in self.seqs)

    @builtins.property
    def max_seq_len(self) -> int:
        return max(keys for _, keys in self.seqs)

    @builtins.property
    def has_empty_rows(self) -> bool:
        return any(keys == 0 for _, keys in self.seqs)

    @builtins.property
    def queries_are_keys(self) -> bool:
        """Whether a sequence's queries are the last of its keys, after any cached context."""
        return True

    def context(self, seq: int) -> int:
        """Return how many of a sequence's tokens came before this step."""
        queries, keys = self.seqs[seq]
        return max(0, keys - queries)

    @builtins.property
    def poison(self) -> float:
        """The number that fills floating-point memory which a kernel must not read."""
        return math.nan if "nan_padding" in self.hazards else 7.0

    @classmethod
    def feature_names(cls) -> list[str]:
        own = (name for name in cls.TYPES if name not in BaseCase.TYPES)
        return [name for name in own if cls.TYPES[name] is bool]

    @builtins.property
    def features(self) -> frozenset[str]:
        """The features that a backend must declare to be given this case."""
        return frozenset(name for name in self.feature_names() if getattr(self, name))

    @builtins.property
    def layer(self) -> tuple[Any, ...]:
        """A key that is equal for cases which can share a compiled kernel."""
        return *(getattr(self, field) for field in self.VALUES), *sorted(self.features)

    @builtins.property
    def page_length(self) -> int:
        """The number of a sequence's tokens that share a page, or 0 if there are no pages."""
        return 0

    def steps(self) -> list[Self]:
        """Return each step as a case of its own, if this case is a script of several."""
        return []

    def batches(self) -> list[Self]:
        """Return each batch as a case of its own, if this case is shorthand for several."""
        return []

    def has_hazard_of_kind(self, kind: str) -> bool:
        return any(self.HAZARDS[name].kind == kind for name in self.hazards)

    @builtins.property
    def has_nan(self) -> bool:
        """Whether a kernel that reads or leaves the wrong memory may give NaN for that reason."""
        return self.has_hazard_of_kind("nan")

    # What the case costs.

    @builtins.property
    def elements(self) -> int:
        """About how many elements the largest tensor has."""
        sizes = (getattr(self, field) for field in self.VALUES)
        return (self.tokens + self.padding) * max(x if type(x) is int else 1 for x in sizes)

    @builtins.property
    def effort(self) -> int:
        """About how many loop iterations an interpreted kernel takes."""
        return len(self.seqs) + self.tokens // 8 + self.elements // 2**13

    @builtins.property
    def at_serving_size(self) -> bool:
        """Whether the case imitates a server's step, so that it may be too slow for a CPU."""
        return False

    @builtins.property
    def sequence_count(self) -> int:
        return len(self.seqs)

    @builtins.property
    def swept_shapes(self) -> int:
        """How many different sequences the case has, if it is a sweep over ranges of lengths."""
        return 0

    @builtins.property
    def place_in_capture(self) -> str | None:
        """Which part of a capture the numbers are, in words, if shrinking can cut them down."""
        return None

    # How the case is counted and described.

    def settings(self) -> dict[str, list[str]]:
        """Return the values that a backend can declare and that this case exercises, by field."""
        values = {field: [str(getattr(self, field))] for field in self.VALUES}
        return values | {"features": sorted(self.features)}

    def sizes(self) -> dict[str, int]:
        """Return the sizes on which kernels dispatch, each under a phrase that names it."""
        return {}

    @builtins.property
    def storage(self) -> str:
        """How the numbers are stored, in words. A result sums up errors under this name."""
        return self.dtype

    def layer_text(self) -> str:
        """Describe the settings that a model fixes, as in "decoder, float16, page 16"."""
        return ", ".join(self.layer_words())

    def step_text(self) -> str:
        """Describe the batch, as in "1 query on 13 keys; needles inputs"."""
        return "; ".join(self.step_words())

    def layer_words(self) -> list[str]:
        sizes = [f"{field} {getattr(self, field)}" for field in self.VALUES if field != "dtype"]
        return [self.dtype, *sizes, *sorted(self.features)]

    def step_words(self) -> list[str]:
        lengths = [self.sequence_text(*seq) for seq in self.seqs[:4]]
        if len(self.seqs) > 4:
            lengths.append(f"... ({count(len(self.seqs), 'sequence')})")
        words = [" + ".join(lengths), f"{self.inputs} inputs"]
        if self.padding:
            words.append(count(self.padding, "padding row"))
        return [*words, *self.hazards]

    def sequence_text(self, new: int, total: int) -> str:
        if not total:
            return count(new, "padding token")
        if new == total:
            return count(new, "first token")
        return f"{count(new, 'token')} after {total - new:,}"

    def size_text(self) -> str:
        return f"{count(len(self.seqs), 'sequence')} / {count(self.tokens, 'token')}"

    # How the case shrinks.

    def traits(self, simplest: Simplest) -> Iterator[Trait]:
        """Yield each way to make the case simpler, in the order in which to try them."""
        yield from shrinking.without_each_hazard(self)
        yield from shrinking.with_defaults(self, self.feature_names())
        yield from shrinking.with_plainer_lengths(self)
        yield from shrinking.with_simplest_values(self, simplest, self.VALUES)
        yield Trait("inputs", "on plainer inputs", self.with_inputs(self.INPUTS[0]))
        yield from shrinking.with_first_turn(self)

    def contrasts(self, simplest: Simplest) -> Iterator[Trait]:
        """Yield the traits that tell failures apart, though no case is simpler without them."""
        return shrinking.contrasts(self, simplest)

    def moves(self) -> Sequence[Move]:
        """Return the functions that propose smaller cases, the boldest first."""
        return shrinking.MOVES

    def with_inputs(self, inputs: str) -> Self:
        return self.but(inputs=inputs)


class CapturedCall(BaseCase):
    """One call of any operation, whose arguments are replayed from a file just as they are."""

    HAZARDS: ClassVar[Mapping[str, Hazard]] = {}
    capture: str = ""  # the file's path

    def settings(self) -> dict[str, list[str]]:
        return {}

    def layer_words(self) -> list[str]:
        return ["a captured call" if self.capture else "given tensors"]

    def step_words(self) -> list[str]:
        return [self.capture or "one call"]


def _type_for(fields: Mapping[str, Any]) -> Any:
    name = BaseCase.checked({"property": fields["property"]})["property"]
    return CapturedCall if "capture" in fields else registry.case_types()[name]


def _cases(given: Any) -> tuple[BaseCase, ...]:
    if not isinstance(given, tuple | list) or not all(isinstance(x, BaseCase) for x in given):
        raise ValueError(f"history cannot be {repr(given)[:60]}: it lists cases")
    return tuple(given)
