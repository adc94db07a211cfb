"""What a step left in the slots that it was told to write, and whether that is right."""

import torch

from kvgate.core.verdict import Failure
from kvgate.properties.formats.scaled import Coded
from kvgate.properties.judge.judgement import Judgement, evidence
from kvgate.reference.cache import bits
from kvgate.reference.layouts import Part

from ..memory.placed import PlacedBatch
from .stored_rows import StoredRows, read_slots

UNTOUCHED = "leaving the cache untouched"


class Writes:
    def __init__(self, placed: PlacedBatch) -> None:
        self.placed, mapping = placed, placed.slot_mapping
        self.rows = ((mapping >= 0) & (not placed.case.shares_cache)).nonzero()[:, 0]
        self.slots = mapping[self.rows]
        self.slack = 0.0  # a relative error that the rows may have before they are quantised
        self.previous: dict[Part, Coded] = {}  # what the slots held before the write
        self.written: dict[Part, Coded] = {}
        self.held: dict[Part, Coded] = {}  # what was written, with anything wrong put right

    def before(self) -> None:
        self.previous = self._read()

    def lift(self) -> None:
        """Take the written rows out, so that any change that is left is a stray one."""
        self.written = self._read()
        self._put(self.previous)

    def judge(self) -> list[Failure]:
        """Return what was written wrongly, and put the rows back as they should be."""
        placed, failures = self.placed, []
        for part, stored in self.written.items():
            where = placed.case.page_size, self.rows, self.slots
            rows = placed.new[part][self.rows]
            write = StoredRows(part, placed.codecs[part], *where, rows, stored, self.slack)
            failure, self.held[part] = write.judge()
            if failure:
                failures.append(failure)
        self._put(self.held)
        return failures

    def evidence(self) -> Judgement:
        """Return whether the plainly wrong write was ruled out, once the write has been judged."""
        if self.placed.case.shares_cache:  # any change at all is then a stray write
            one = torch.ones(1, dtype=torch.bool)
            return evidence("writing to another layer's cache", one, ~one, [1])
        changed = torch.zeros(len(self.rows), dtype=torch.bool)
        for part, held in self.held.items():
            changed |= (bits(held.codes) != bits(self.previous[part].codes)).flatten(1).any(1)
        return evidence(UNTOUCHED, changed, ~changed, [len(changed)])

    def _read(self) -> dict[Part, Coded]:
        caches, codecs = self.placed.caches, self.placed.codecs
        return {part: read_slots(caches[part], codecs[part], self.slots) for part in caches}

    def _put(self, rows: dict[Part, Coded]) -> None:
        for part, coded in rows.items():
            self.placed.caches[part].store(self.slots, *coded)
