"""A feature is a mask, a score term or a kind of cache, which a case has or lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.properties.spec.shrinking import Simplest

from ..mistake import Mistake

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case


class Change(NamedTuple):
    """One way to make a case simpler."""

    name: str  # of what is taken away
    words: str  # completes "it passes ..."
    fields: Mapping[str, Any]


class Feature:
    """A mask, a score term or a cache format. docs/adding-a-feature.md walks through one."""

    name: str
    off: Mapping[str, Any]  # its fields of a case, with the values that they have without it
    without: str  # completes "it passes ..."
    options: Mapping[str, str] = {}  # each option of the oracle that it sets, and its batch field
    # Its tensors in a batch. Each axis counts "tokens", "seqs" or "heads", or has a size, or any.
    axes: Mapping[str, tuple[str | int | None, ...]] = {}
    attn_types: Collection[str] = vocabulary.ATTN_TYPES
    needs: Collection[str] = ()  # other features
    excludes: Collection[str] = ()
    mistakes: Collection[Mistake] = ()
    rare = True  # drawn in few cases, and given edge cases of its own
    declarable = True  # a backend lists it in `features`
    architectural = False  # a model has it or lacks it, however it is served
    irregular = False  # the keys that a query sees are not those of a causal mask or a window
    counts_exactly = True  # a census still sums to at most one key, and each key weighs the same

    def used(self, case: Case) -> bool:
        return any(getattr(case, field) != value for field, value in self.off.items())

    def problems(self, case: Case) -> Iterator[str]:
        """Why its fields mean nothing in this case, whether or not it is used."""
        return iter(())

    def undeclared(self, case: Case, declared: Capabilities) -> Iterator[str]:
        """Its values in this case that a backend does not declare."""
        return iter(())

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        """The fields that switch it on. By default they are flags."""
        return dict.fromkeys(self.off, True)

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Change]:
        yield Change(self.name, self.without, self.off)

    def smaller(self, case: Case) -> Iterator[Case]:
        """Cases that keep the feature, with smaller values."""
        return iter(())

    def words(self, case: Case) -> str:
        """How a report describes it."""
        return self.name

    def first_visible(self, case: Case, position: int) -> int | None:
        """The first key that a query at or after this position may read, if it decides that."""
        return None

    def option_values(self, case: Case, seq: int) -> Mapping[str, Any]:
        """The oracle's options for one sequence. NumPy arrays become tensors."""
        return {name: getattr(case, name) for name in self.options}

    def batch_fields(self, case: Case, options: list[Options]) -> Mapping[str, Any]:
        """Its fields of a batch, from each sequence's options. NumPy arrays become tensors."""
        return {field: getattr(options[0], name) for name, field in self.options.items()}

    def slot_fields(
        self, case: Case, options: list[Options], slots: list[np.ndarray]
    ) -> Mapping[str, np.ndarray]:
        """Those that also depend on the slots of each sequence's keys."""
        return {}

    def case_fields(self, batch: Batch) -> Mapping[str, Any]:
        """Its fields of a case, read from a batch's shapes and plain values."""
        return {field: getattr(batch, field) for field in self.off}
