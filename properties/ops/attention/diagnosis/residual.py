"""Name a misread key from one wrong row alone, for a kernel that cannot be run again.

Each guess changes which keys the row reads. A guess is reported only if it reproduces the row.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kvgate.core.verdict import Diagnosis, Row

from ..checks.step import Step
from ..judge.judge import Observed

SlotOf = Callable[[int, int], int]  # This maps a sequence and a position to their slot, or to -1.


def from_step(step: Step, row: Row) -> Diagnosis:
    slots = step.placed.placement.slots

    def slot_of(seq: int, position: int) -> int:
        return int(slots[seq][position]) if step.case.paged else -1

    return from_output(step.observed, row, slot_of, step.case.page_size)


def from_output(observed: Observed, row: Row, slot_of: SlotOf, page_size: int) -> Diagnosis:
    problem = observed.problem
    own = problem.sequences[row.seq].with_one_row(row.query, row.head)
    truth = own.attend()
    masks = dict.fromkeys(("window", "chunk", "tree", "ranges", "custom_mask", "topk_indices"))
    unmasked = own.with_options(causal=False, cp_ranks=1, **masks)
    p = (unmasked.attend().logits - truth.lse[..., None])[0, 0].exp()
    seen, output = truth.logits[0, 0].isfinite(), truth.output[0, 0]
    # Each row holds a key's contribution to the output, and in its last column the key's weight.
    parts = torch.cat([p[:, None] * own.value[:, 0], p[:, None]], 1)
    read = parts.where(seen[:, None], 0)
    guesses = [
        ("dropped-key", "never read key {}", -parts, seen),
        ("doubled-key", "twice read key {}", parts, seen),
        ("masked-key", "read key {}, which it must not see", parts, ~seen),
        ("dropped-key", "never read key {} or any after it", -read.flip(0).cumsum(0).flip(0), seen),
        ("dropped-key", "never read key {} or any before it", -read.cumsum(0), seen),
    ]
    one = observed.with_tokens(torch.tensor([problem.token(row)]))
    got, limit = one.values()[0, row.head], 2 * one.expected.limit[0, row.head]
    if not got.any():  # A row that was never stored looks like a row that read no key.
        return Diagnosis()
    for cause, words, change, possible in guesses:
        rows = (output + change[:, :-1]) / (1 + change[:, -1:])
        keys = own.key_pos[possible & _reproduces(rows, got, output, limit)].tolist()
        if len(keys) == 1:
            line = f"{problem.name(row)} {words.format(f'{keys[0]:,}')}"
            if (slot := slot_of(row.seq, keys[0])) >= 0:
                line += f": page {slot // page_size:,}, offset {slot % page_size}"
            return Diagnosis(cause, (line,))
    return Diagnosis()


def _reproduces(rows: Tensor, got: Tensor, truth: Tensor, limit: Tensor) -> Tensor:
    left = (rows - got).abs()
    within = (left <= limit + 0.01 * rows.abs()).all(-1)
    return within & (left.norm(dim=-1) < 0.25 * (got - truth).norm())
