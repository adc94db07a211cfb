"""Is the output that was timed right?"""

import torch

from kvgate.adapters.oracle import attend
from kvgate.properties.judge import bounds
from kvgate.properties.judge.judge import judge_output
from kvgate.properties.memory.codec import exact_codes
from kvgate.properties.spec.batch import Batch
from kvgate.properties.spec.capabilities import Precision
from kvgate.properties.spec.case import Case
from kvgate.reference import rope
from kvgate.reference.attention import Options
from kvgate.reference.cache import Cache, slots_of

_SAMPLED_QUERIES = 64  # of each sequence, evenly spread, for the gate's own judges


class AttentionCheck:
    """Every element must be finite and near the oracle's; a sample gets the gate's full limits."""

    def __init__(self, case: Case, batch: Batch) -> None:
        self.case, self.batch = case, batch
        self.options = Options(batch.scale, batch.causal, batch.window)
        self._expected: dict[Precision, tuple[bounds.Expected, bounds.Roundoff]] = {}
        starts = batch.query_start_loc.tolist()
        self.rows = [
            torch.linspace(0, q - 1, min(q, _SAMPLED_QUERIES), device=batch.query.device)
            .round()
            .long()
            for q, _ in case.seqs
        ]
        self.tokens = torch.cat(
            [start + rows for start, rows in zip(starts, self.rows, strict=False)]
        )
        self.truth = attend(batch)[0]

    def problem(self, precision: Precision) -> str | None:
        output = self.batch.output.double()
        expected, roundoff = self._expect(precision)
        error = (output - self.truth).norm(dim=-1) / self.truth.norm(dim=-1)
        if not (error <= 8 * max(roundoff.weights, roundoff.query)).all():
            return f"a row is off by {float(error.nan_to_num(torch.inf).max()):.1%} of its norm"
        sample = self.case.but(
            seqs=tuple((len(r), n) for r, (_, n) in zip(self.rows, self.case.seqs, strict=True))
        )
        failures = judge_output(sample, output[self.tokens].cpu(), expected, roundoff).failures
        return failures[0].message if failures else None

    def error(self) -> float:
        return float((self.batch.output.double() - self.truth).norm() / self.truth.norm())

    def _expect(self, precision: Precision) -> tuple[bounds.Expected, bounds.Roundoff]:
        if precision not in self._expected:
            case, b, parts = self.case, self.batch, []
            roundoff = bounds.Roundoff.of(case, precision)
            starts = b.query_start_loc.tolist()
            for seq, ((queries, keys), rows) in enumerate(zip(case.seqs, self.rows, strict=True)):
                if case.paged:
                    slots = slots_of(b.block_table[seq], keys, b.page_size)
                    key = Cache.of(b.key_cache, "key", b.k_scale).read(slots)
                    value = Cache.of(b.value_cache, "value", b.v_scale).read(slots)
                else:
                    assert b.key is not None and b.value is not None
                    key, value = (
                        x[starts[seq] : starts[seq + 1]].double() for x in (b.key, b.value)
                    )
                query, pos = b.query.double()[starts[seq] + rows], keys - queries + rows
                parts.append(bounds.expect_at(query, key, value, pos, self.options, roundoff))
            on_host = bounds.Expected(*(x.cpu() for x in bounds.concatenate(parts)))
            self._expected[precision] = on_host, roundoff
        return self._expected[precision]


def write_problem(batch: Batch) -> str | None:
    """For caches that were all zeros before the write."""
    assert batch.key is not None and batch.value is not None
    for name, cache, rows, scale in (
        ("key", batch.key_cache, batch.key, batch.k_scale),
        ("value", batch.value_cache, batch.value, batch.v_scale),
    ):
        stored = Cache.of(cache, "key").stored(batch.slot_mapping)
        if not exact_codes(stored, rows, float(scale)).all():
            return f"the {name} cache does not hold the rows"
        if cache.view(torch.uint8).count_nonzero() != stored.view(torch.uint8).count_nonzero():
            return f"the {name} cache was written outside the slots"
    return None


def rope_problem(b: Batch, before: tuple[torch.Tensor, torch.Tensor]) -> str | None:
    """After one rotation of the query and the key that were `before`."""
    assert b.key is not None and b.positions is not None and b.cos_sin is not None
    for name, got, x in zip(("query", "key"), (b.query, b.key), before, strict=True):
        error = got - rope.rotate(x, b.positions, b.cos_sin, "neox")
        if not (error.norm(dim=-1) <= torch.finfo(x.dtype).eps * x.double().norm(dim=-1)).all():
            return f"the {name} is not rotated rightly"
    return write_problem(b)
