"""Say whose key a wrong row read in place of its own, or else what its kernel did wrong."""

from typing import NamedTuple

import torch

from kvgate.core.verdict import Diagnosis, Failure

from ..attention.case import Case
from ..attention.diagnosis.output import diagnose
from ..attention.judge.judge import Observed
from .events import Write


class WrongRow(NamedTuple):
    """One layer's wrong output for one request, with the addresses that the engine gave it."""

    observed: Observed
    layer: Case
    failure: Failure
    histories: list[int]  # of the request's keys
    table: list[int]
    writes: dict[int, Write]  # what the layer last wrote to each slot
    free_pages: list[int]

    def diagnosis(self) -> Diagnosis:
        assert self.failure.row is not None
        sequence = self.observed.problem.sequences[0]
        token = sequence.first_query + self.failure.row.query
        visible = sequence.options.visible(torch.tensor([token]), sequence.key_pos)[0]
        misplaced = [key for key in sequence.key_pos[visible].tolist() if not self._holds(key)]
        if not misplaced:
            case = self.layer.but(seqs=[(len(sequence.query), len(sequence.key))])
            found = diagnose(self.observed, case, self.failure, lambda _, key: self._slot(key))
            line = "the block table and the slots are right for every key that the token sees"
            return Diagnosis(found.cause, (line, *found.lines))
        first, *others = misplaced
        cause, holder = self._holder(self._slot(first))
        page, offset = divmod(self._slot(first), self.layer.page_size)
        lines = [
            f"token {token:,} read its key {first:,} from page {page}, offset {offset}, {holder}"
        ]
        if others:
            lines.append(
                f"{len(others):,} more of its keys are misplaced, up to key {others[-1]:,}"
            )
        return Diagnosis(cause, tuple(lines))

    def relative_error(self) -> float:
        """Return the largest distance of a row from the truth, over the length of the truth."""
        truth = self.observed.expected.output
        errors = (self.observed.values() - truth).norm(dim=-1) / truth.norm(dim=-1)
        return float(errors.nan_to_num(torch.inf).max())

    def _slot(self, key: int) -> int:
        column, offset = divmod(key, self.layer.page_size)
        return self.table[column] * self.layer.page_size + offset

    def _holds(self, key: int) -> bool:
        write = self.writes.get(slot := self._slot(key))
        return (
            write is not None and write.history == self.histories[key] and not self._is_free(slot)
        )

    def _is_free(self, slot: int) -> bool:
        return slot // self.layer.page_size in self.free_pages

    def _holder(self, slot: int) -> tuple[str, str]:
        """Return a cause, and the words for what a slot holds in place of the right key."""
        if self._is_free(slot):
            return "freed-page", "in a page that the engine has freed"
        if (write := self.writes.get(slot)) is None:
            return "unwritten-key", "which this layer has never written"
        whose = f"{write.position:,} of request {write.request}, written in step {write.step}"
        if write.is_rejected_draft:
            return "rejected-draft", f"which holds the rejected draft for key {whose}"
        return "foreign-key", f"which holds key {whose}"
