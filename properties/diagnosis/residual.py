"""Name the key from one wrong row alone, for a kernel that cannot be run again.

Each guess is a change to the keys that the row reads. It is named only if it gives the row.
"""

import torch
from torch import Tensor

from kvgate.core.verdict import Diagnosis, Row
from kvgate.properties.checks.step import Step
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judge import hard_limit, name_row
from kvgate.properties.spec.case import Case
from kvgate.reference.attention import Options, attend


def name_token(tested: BackendUnderTest, case: Case, row: Row) -> Diagnosis:
    return from_step(Step(tested, case).run(), row)


def from_step(step: Step, row: Row) -> Diagnosis:
    case, sequence = step.case, step.stored[row.seq]
    query, key, value = sequence.query[row.query : row.query + 1], sequence.key, sequence.value
    at = sum(queries for queries, _ in case.seqs[: row.seq]) + row.query, row.head
    pos, o = torch.tensor([len(key) - len(sequence.query) + row.query]), step.inputs.options
    truth = attend(query, key, value, pos, sequence.under(o))
    unmasked = Options(o.scale, False, None, o.softcap, o.alibi_slopes)
    p = (attend(query, key, value, pos, unmasked).logits - truth.lse[..., None])[0, row.head].exp()
    seen, output = truth.logits[0, row.head].isfinite(), truth.output[0, row.head]
    v = value[:, row.head // case.gqa_ratio]
    # Each key's part of the output, and in the last column its weight.
    parts = torch.cat([p[:, None] * v, p[:, None]], 1)
    own = parts * seen[:, None]
    guesses = [
        ("dropped-key", "never read key {}", -parts, seen),
        ("doubled-key", "twice read key {}", parts, seen),
        ("masked-key", "read key {}, which it must not see", parts, ~seen),
        ("dropped-key", "never read key {} or any after it", -own.flip(0).cumsum(0).flip(0), seen),
        ("dropped-key", "never read key {} or any before it", -own.cumsum(0), seen),
    ]
    got, limit = step.output[at], 2 * hard_limit(case, step.expected)[at]
    for cause, words, change, possible in guesses:
        rows = (output + change[:, :-1]) / (1 + change[:, -1:])
        keys = (possible & _gives(rows, got, output, limit)).nonzero()[:, 0].tolist()
        if len(keys) == 1:
            slot = int(step.placed.placement.slots[row.seq][keys[0]]) if case.paged else -1
            page, offset = divmod(slot, case.page_size)
            place = f": page {page:,}, offset {offset}" * (slot >= 0)
            return Diagnosis(
                cause, (f"{name_row(case, row)} {words.format(f'{keys[0]:,}')}{place}",)
            )
    return Diagnosis()


def _gives(rows: Tensor, got: Tensor, truth: Tensor, limit: Tensor) -> Tensor:
    left = (rows - got).abs()
    within = (left <= limit + 0.01 * rows.abs()).all(-1)
    return within & (left.norm(dim=-1) < 0.25 * (got - truth).norm())
