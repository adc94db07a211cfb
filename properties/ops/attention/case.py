"""A case: the plain values from which one step's tensors are rebuilt."""

import builtins
import dataclasses
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

from kvgate.core import vocabulary
from kvgate.properties.spec import fields

from . import rules, script
from .features import FEATURES
from .features.packed_rows import as_plain
from .unchecked import UncheckedCase


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _Fields(UncheckedCase):
    # For a fault that depends on earlier calls: the cases to run first, in a new process.
    history: tuple["Case", ...] = ()


DEFAULTS = {field.name: field.default for field in dataclasses.fields(_Fields)}


class Case(_Fields):
    """One step of one attention layer. `Backend.unsupported` receives these.

    A field out of its range, or a combination that means nothing, raises a ValueError.
    """

    __signature__ = inspect.signature(_Fields)

    def __init__(self, **given: Any) -> None:
        dtype = vocabulary.spelled(given.get("dtype", "float16"))
        if vocabulary.spelled(given.get("kv_dtype")) == dtype:
            given["kv_dtype"] = "auto"
        given = fields.checked(Case, given)
        given.setdefault("causal", given.get("attn_type", "decoder") == "decoder")
        super().__init__(**given)
        if problem := next(self._meaningless(), None):
            raise ValueError(problem)

    def __repr__(self) -> str:
        """Source for an equal case, without the fields that have their defaults."""
        given = {name: getattr(self, name) for name in DEFAULTS}
        given["row_format"] = self.row_format and as_plain(self.row_format)
        return f"Case({', '.join(f'{n}={x!r}' for n, x in given.items() if x != DEFAULTS[n])})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """How Hypothesis prints a failing example."""
        printer.text(repr(self))

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed.

        Each is checked now. Their combination is checked when the case is used, so that changes
        can be made one at a time.
        """
        return super().but(**fields.checked(Case, changes))

    def without(self, features: Iterable[str]) -> Self:
        """A copy with these features off, and any that need them."""
        case = self
        for name in features:
            if FEATURES[name] in case.used_features:
                case = case.but(**FEATURES[name].off)
        return case.without_orphans()

    def without_orphans(self) -> Self:
        """A copy without the features that need one that is off."""
        used = {feature.name for feature in self.used_features}
        orphans = [name for name in used if not used.issuperset(FEATURES[name].needs)]
        return self.without(orphans) if orphans else self

    @builtins.property
    def effort(self) -> int:
        """About how many loop iterations an interpreted kernel takes."""
        return sum(step.step_effort() for step in self.steps() or [self])

    def steps(self) -> list[Self]:
        """Each step of the script, as a case of its own."""
        return [self.step(attend) for attend in script.steps(self)]

    def step(self, attend: script.Attend) -> Self:
        property = "accuracy" if self.inputs in vocabulary.DENSE_INPUTS else "visibility"
        return self.but(
            property=property, script=(), seqs=attend.seqs, cached=attend.cached, history=()
        )

    def contradiction(self) -> str | None:
        """Why this case cannot be built for any backend, or None if it can."""
        return next(itertools.chain(self._meaningless(), rules.too_large(self)), None)

    def _meaningless(self) -> Iterator[str]:
        if len(self.history) > rules.MAX_HISTORY or any(each.history for each in self.history):
            yield f"history holds at most {rules.MAX_HISTORY:,} cases, with no history of their own"
        yield from rules.meaningless(self)
