"""A feature is a mask, a score term or a kind of cache, which a case has or lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.properties.spec.shrinking import Simplest, Trait

from ..mistake import Mistake

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case


class Feature:
    """A mask, a score term or a cache format. docs/adding-a-feature.md walks through one."""

    name: str
    fields: tuple[str, ...]  # its fields of a case; the first says whether the feature is on
    without: str  # This completes the sentence "The case passes ...".
    label = ""  # how a report names it, as in "window {case.window}"; by default, by `name`
    values: Sequence[float] = ()  # what to draw for its first field, unless that is a flag

    # How it reaches the oracle and the batch.
    options: Mapping[str, str] = {}  # each option of the oracle that it sets, and its batch field
    passed_on: Collection[str] = ()  # other fields, which a batch takes from the case unchanged
    shown_by: str | None = None  # a tensor that a batch has only if this flag is on
    # Its tensors in a batch. An axis is "tokens", "seqs", "heads", a size, or None for any size.
    axes: Mapping[str, tuple[str | int | None, ...]] = {}

    attn_types: Collection[str] = vocabulary.ATTN_TYPES
    needs: Collection[str] = ()  # the other features that a case must have along with it
    excludes: Collection[str] = ()
    mistakes: Collection[Mistake] = ()
    rare = True  # Few drawn cases have it, so it gets edge cases of its own.
    declarable = True  # A backend lists it in `features`.
    architectural = False  # The model decides whether a layer has it, and the server does not.
    irregular = False  # The keys that a query sees are not those of a causal mask or a window.
    counts_exactly = True  # A census still weighs all keys alike, and sums to at most one key.

    def used(self, case: Case) -> bool:
        return getattr(case, self.fields[0]) != case.DEFAULTS[self.fields[0]]

    def problems(self, case: Case) -> Iterator[str]:
        """Yield each contradiction in its fields. This is called even if the feature is off."""
        return iter(())

    def undeclared(self, case: Case, declared: Capabilities) -> Iterator[str]:
        """Yield each of its values in this case that a backend does not declare."""
        return iter(())

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        """Return the fields of a case that switch the feature on."""
        field = self.fields[0]
        return {field: choices.pick(self.values) if self.values else not case.DEFAULTS[field]}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Trait]:
        """Yield the ways to take the feature, or a part of it, away from a case."""
        yield Trait(self.name, self.without, case.without([self.name]))

    def smaller(self, case: Case) -> Iterator[Case]:
        """Yield cases that keep the feature, with smaller values."""
        return iter(())

    def words(self, case: Case) -> str:
        return self.label.format(case=case) or self.name

    def first_visible(self, case: Case, position: int) -> int | None:
        """Return the first key that queries from `position` on may read, if it sets a limit."""
        return None

    def option_values(self, case: Case, seq: int) -> dict[str, Any]:
        """Return the oracle's options for one sequence. NumPy arrays become tensors."""
        return {name: getattr(case, name) for name in self.options}

    def batch_fields(self, case: Case, options: list[Options]) -> dict[str, Any]:
        """Return its fields of a batch, given each sequence's options. Arrays become tensors."""
        fields = {field: getattr(options[0], name) for name, field in self.options.items()}
        return fields | {field: getattr(case, field) for field in self.passed_on}

    def slot_fields(
        self, case: Case, options: list[Options], slots: list[np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Return its fields of a batch that depend on the slots of each sequence's keys."""
        return {}

    def case_fields(self, batch: Batch) -> dict[str, Any]:
        """Return its fields of a case, read from a batch's shapes and plain values."""
        if self.shown_by:
            return {self.fields[0]: getattr(batch, self.shown_by) is not None}
        return {field: getattr(batch, field) for field in self.passed_on or self.fields}
