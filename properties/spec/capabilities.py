"""What a backend of any operation says that it supports. Only what is declared is tested."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any, ClassVar, Self

from kvgate.core import vocabulary
from kvgate.core.errors import unknown
from kvgate.core.precision import Precision
from kvgate.core.sizes import Sizes, allows, within
from kvgate.properties.spec.case import BaseCase, CapturedCall
from kvgate.properties.spec.shrinking import Simplest

OTHER_OPERATION = "the target declares another operation"
MOST_LISTED = 128  # Each listed size is required of a run, unless the list is longer than this.
_ARRAYS = ("torch", "numpy", "jax")

# The values of each setting, as texts. None means any value, and "..." ends a sample.
Declared = dict[str, list[str] | None]


@dataclass(frozen=True, kw_only=True)
class BaseCapabilities:
    """An operation extends this class. Its field `widths` then narrows its cases' field `width`."""

    CASE: ClassVar[type[BaseCase]]
    ASSUMPTIONS: ClassVar[Collection[str]] = (
        *("finite_unused_slots", "no_empty_rows", "dense_strides", "dense_rows", "small_pool"),
    )
    ROUNDINGS: ClassVar[Collection[str]] = ()  # the fields of `Precision` that the limits follow
    # The sizes that only some features read, with those features.
    SIZES_OF_FEATURES: ClassVar[Mapping[str, Collection[str]]] = {}

    dtypes: Collection[str] = ("float16", "bfloat16")
    features: Collection[str] = ()
    requires: Collection[str] = ()  # features that every case has, for a kernel of only that kind
    assumes: Collection[str] = ()  # Each assumption waives some hazards.
    max_query_len: int | None = None  # With 1, every sequence has exactly one query.
    precision: Precision = Precision()
    arrays: str | Callable[[Any], Any] = "torch"  # or numpy, jax, or a library's from_dlpack

    def __new__(cls, **given: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given:
            if name not in known:
                raise TypeError(unknown("capability", name, known))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field, known in self._known_names().items():
            self._set(field, _names(field, getattr(self, field), known))
        self._set("features", frozenset({*self.features, *self.requires}))
        for field in self.sized_fields():
            self._set(field, _sizes(field, getattr(self, field)))
            if field[:-1] not in self.CASE.VALUES and self.CASE.undeclared is BaseCase.undeclared:
                raise TypeError(f"{field} narrows nothing: the case has no VALUES for {field[:-1]}")
        for field in self.CASE.VALUES:
            if getattr(self, f"{field}s", None) == frozenset():
                raise ValueError(f"{field}s is empty, which leaves nothing to check")
        if not callable(self.arrays) and self.arrays not in _ARRAYS:
            message = unknown("kind of arrays", self.arrays, _ARRAYS)
            raise ValueError(f"{message}. Any other library's from_dlpack will do too")
        if self.max_query_len is not None and not is_positive(self.max_query_len):
            raise ValueError(f"max_query_len must be a positive int, not {self.max_query_len!r}")
        if not isinstance(self.precision, Precision):
            raise ValueError(f"precision must be a kvgate.Precision, not {self.precision!r}")
        for name, value in vars(self.precision).items():
            if value and name not in self.ROUNDINGS:
                raise ValueError(f"precision.{name} does not apply to this operation")

    def _set(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)

    def _known_names(self) -> dict[str, Sequence[str]]:
        """Return each field that lists names, with the names that it may list."""
        texts = {f"{name}s": x for name, x in self.CASE.VALUES.items() if isinstance(x[0], str)}
        known = {name: values for name, values in texts.items() if hasattr(self, name)}
        known |= {"features": self.declarable_features(), "requires": self.CASE.feature_names()}
        return known | {"assumes": list(self.ASSUMPTIONS)}

    def declarable_features(self) -> Sequence[str]:
        return self.CASE.feature_names()

    @classmethod
    def sized_fields(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.type == Sizes]

    def values(self, field: str) -> tuple[Any, ...]:
        """Return the declared values of a field that are worth trying, the simplest first."""
        return _values(self, field)

    def every_size(self, field: str) -> range:
        """Return the sizes to look through, if a predicate takes too few of the usual ones."""
        return range(1, 8193)

    def simplest(self) -> Simplest:
        return Simplest(tuple((field, self.values(field)) for field in self.CASE.VALUES))

    def reasons_against(self, case: Any) -> list[str]:
        """Return the reasons why this backend must not be given `case`. There may be none."""
        if isinstance(case, CapturedCall):
            return []
        if not isinstance(case, self.CASE):
            return [OTHER_OPERATION]
        if steps := case.steps():
            return [*dict.fromkeys(each for step in steps for each in self.reasons_against(step))]
        undeclared = list(case.undeclared(self))
        if self.max_query_len and case.max_query_len > self.max_query_len:
            undeclared.append(f"a query length of {case.max_query_len}")
        features = case.features
        undeclared += [f"the feature {name}" for name in sorted(features - {*self.features})]
        reasons = [f"{what} is not declared" for what in undeclared]
        reasons += [f"the feature {x} is required" for x in sorted({*self.requires} - features)]
        reasons += self._further_reasons(case)
        if self.max_query_len == 1 and not all(queries for queries, _ in case.seqs):
            reasons.append("a decode-only backend gets exactly one query for each sequence")
        if case.has_empty_rows and "no_empty_rows" in self.assumes:
            reasons.append("empty rows are assumed away by no_empty_rows")
        waived = filter(self.waives, case.hazards)
        return reasons + [f"the hazard {name} is assumed away or not declared" for name in waived]

    def _further_reasons(self, case: Any) -> Iterable[str]:
        return ()

    @property
    def compiles_each_shape(self) -> bool:
        """Whether each new shape of a batch costs a compilation, so that few can be afforded."""
        return self.arrays == "jax"

    def rules_out(self, hazard: str) -> bool:
        """Return whether the backend's arrays cannot have this hazard. JAX's have no strides."""
        return self.arrays == "jax" and "dense_strides" in self.CASE.HAZARDS[hazard].waived_by

    def waives(self, hazard: str) -> bool:
        """Return whether the backend is never given this hazard."""
        waived_by, feature = self.CASE.HAZARDS[hazard].waived_by, self.CASE.HAZARDS[hazard].feature
        if feature and feature not in self.features:
            return True
        return self.rules_out(hazard) or any(name in self.assumes for name in waived_by)

    def usable_hazards(self, case: BaseCase) -> list[str]:
        return [n for n, each in case.HAZARDS.items() if each.applies(case) and not self.waives(n)]

    def each_value(self) -> dict[str, dict[str, Any]]:
        """Return each value that is declared by name, as "dtype float16", which a run must judge.

        Each comes with the changes to these capabilities after which every case has that value.
        """
        changes: dict[str, dict[str, Any]] = {}
        for field in self.CASE.VALUES:
            declared = getattr(self, f"{field}s", None)
            if isinstance(declared, frozenset | tuple):
                values = listed(declared) or self.values(field)
                changes |= {f"{field} {value}": {f"{field}s": [value]} for value in values}
        for name in self.CASE.feature_names():
            if name in self.features:
                changes[f"features {name}"] = {"requires": {*self.requires, name}}
        return changes

    def widened(self) -> Self:
        """Return capabilities that also take every feature, to see how the backend refuses them."""
        return dataclasses.replace(self, features={*self.features, *self.CASE.feature_names()})

    def in_words(self) -> Declared:
        declared: Declared = {}
        for field, usual in self.CASE.VALUES.items():
            given = getattr(self, f"{field}s", None)
            if callable(given):
                declared[field] = [*(str(x) for x in sorted(usual) if given(x)), "..."]
            elif isinstance(given, frozenset):
                declared[field] = list(self.values(field))
            else:
                declared[field] = given and [str(size) for size in given]
        declared["max_query_len"] = [str(self.max_query_len)] if self.max_query_len else None
        features = vocabulary.in_order(self.declarable_features(), self.features)
        return declared | {"features": features}


def listed(declared: object) -> tuple[int, ...]:
    """Return the sizes that are declared one by one, unless there are too many to require."""
    return declared if isinstance(declared, tuple) and len(declared) <= MOST_LISTED else ()


def is_positive(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


@cache
def _values(capabilities: BaseCapabilities, field: str) -> tuple[Any, ...]:
    usual, declared = capabilities.CASE.VALUES[field], getattr(capabilities, f"{field}s", None)
    if isinstance(usual[0], str):
        return tuple(name for name in usual if allows(declared, name))
    return within(declared, tuple(usual), capabilities.every_size(field))


def _names(field: str, given: Any, known: Collection[str]) -> frozenset[str]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        given = [given]
    names = frozenset(map(vocabulary.spelled, given))
    if unknown_names := sorted(names - set(known)):
        raise ValueError(f"{field}: {unknown('name', unknown_names[0], known)}")
    return names


def _sizes(field: str, given: Any) -> Sizes:
    if given is None or callable(given):
        return given
    sizes = list(given) if isinstance(given, Iterable) else [given]
    if not sizes or not all(map(is_positive, sizes)):
        raise ValueError(f"{field} must be positive ints or a predicate, not {given!r}")
    return tuple(sorted(set(map(int, sizes))))
