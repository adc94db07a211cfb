"""Run very many sequences cheaply, by cutting them all from the sequences of one small step.

The cut sequences read the step's pages, and write nothing, since their tokens are in the cache
already. An encoder has no pages, so its sequences get copies of the step's first tokens. Many rows
have the same answer, and the oracle computes each answer only once.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive
from kvgate.properties.judge.compare import excess
from kvgate.properties.judge.judgement import Judgement
from kvgate.reference.cache import bits

from ..batch import Batch
from ..case import Case
from ..features import AXES
from ..judge.bounds import RightAnswer, expect
from ..judge.judge import OUTPUT_POISON
from ..sweep import Lengths
from .step import Step

_ELEMENTS_AT_ONCE = 2**23  # Comparing this much output at a time bounds the memory.


class _Cuts(NamedTuple):
    """Each field has one entry for each new sequence."""

    source: Tensor  # the step's sequence that it is cut from
    queries: Tensor
    dropped: Tensor  # how many of the source's last tokens it lacks
    answers_end: Tensor  # Its queries' answers are the oracle's rows just before this one.


def judge_copies(step: Step) -> Judgement:
    """Run the copies of a step that has passed, and judge the copy that looks worst."""
    case, expected = step.case, step.observed.expected
    source = torch.arange(len(case.seqs)).repeat(case.copies)
    queries = torch.tensor([queries for queries, _ in case.seqs])[source]
    ends = step.placed.host.query_start_loc[source + 1]
    with _cutting(step, expected) as cutter:
        row, _ = cutter.run(_Cuts(source, queries, torch.zeros_like(source), ends))
    copy = row // case.tokens
    _keep_rows(step, copy * case.tokens, case.tokens)
    return step.judge().saying(f"in copy {copy:,} of {case.copies:,}")


def judge_sweep(tested: BackendUnderTest, case: Case) -> Judgement:
    """Run the calls of a sweep until one is wrong, and judge the sequence that looks worst."""
    assert case.sweep is not None
    (longest,) = case.seqs
    # A call takes as long as the sweep's sequences need, and not as the one prefill would.
    timed = dataclasses.replace(tested, clock=lambda _: tested.clock(case))
    step = Step(timed, case.but(sweep=None, seqs=[case.sweep.covering(longest)]))
    step.write_as_the_oracle()
    whole = step.stored_problem
    expected, answers_end = _answers_of_sweep(step, case.sweep.longest_of_each_length(longest))
    with _cutting(step, expected) as cutter:
        for seqs in case.sweep.calls(longest):
            queries, keys = torch.tensor(seqs).T
            dropped = longest[1] - keys  # `answers_end` has each length in turn, the longest last.
            cuts = _Cuts(torch.zeros_like(keys), queries, dropped, answers_end[-1 - dropped])
            row, is_wrong = cutter.run(cuts)
            if is_wrong:
                break

    seq = int(torch.searchsorted(queries.cumsum(0), row, right=True))
    step.case = step.case.but(seqs=[seqs[seq]])
    step.stored_problem = whole.map(lambda sequence: sequence.cut_to(*seqs[seq]))
    _keep_rows(step, int(queries[:seq].sum()), seqs[seq][0])
    result = step.judge()
    if is_wrong and not result.failures:  # The later calls have not run, so this is no pass.
        raise Inconclusive("a sweep stopped at a row that was within its limit when judged alone")
    return result.saying(f"in {case.sequence_text(*seqs[seq])}, in a batch of {len(seqs):,}")


def _answers_of_sweep(step: Step, seqs: list[Lengths]) -> tuple[RightAnswer, Tensor]:
    """Return the oracle's rows for a sweep, and the row at which each sequence's answers end.

    Under a causal mask, a row's answer depends only on its position, so the step itself holds every
    answer. Under any other mask, it also depends on where the sequence ends.
    """
    whole, precision = step.stored_problem, step.capabilities.precision
    (covering,), (queries, keys) = whole.sequences, torch.tensor(seqs).T
    if step.case.causal:
        return expect(whole.to(step.tested.device), precision), keys - covering.first_query
    each_length = dataclasses.replace(whole, sequences=[covering.cut_to(*seq) for seq in seqs])
    return expect(each_length, precision), queries.cumsum(0)


def _keep_rows(step: Step, first: int, count: int) -> None:
    """Make these rows of the last call the step's whole result, so that they can be judged."""
    step.output = step.output[first : first + count].cpu()
    step.lse = None if step.lse is None else step.lse[first : first + count].cpu()
    step.tested.after_call(step)


@contextmanager
def _cutting(step: Step, expected: RightAnswer) -> Iterator["_Cutter"]:
    """Check the step's memory once for all the calls, since that costs more than most calls do."""
    cutter = _Cutter(step, expected)
    with step.forbidding_changes("forward"), step.memory_on_device():
        yield cutter


class _Cutter:
    """Calls the backend on sequences that are cut from a step's.

    Workers that share a GPU take turns, so every wait for the device is slow. The lengths are
    therefore worked out on the host, and the step's tensors are sent to the device only once.
    """

    def __init__(self, step: Step, expected: RightAnswer) -> None:
        self._step, self._device = step, step.tested.device
        self._expected = RightAnswer(*(x.to(self._device) for x in expected))
        self._table = torch.tensor(step.placed.placement.table, dtype=torch.int32)
        first_axes = {name: axes[0] for name, axes in AXES.items()}
        first_axes |= dict.fromkeys(("query", "key", "value"), "tokens")
        # The tensors that have an entry for each token or for each sequence, with that axis.
        self._tensors = {
            name: (x.to(self._device), axis)
            for name, axis in first_axes.items()
            if axis in ("tokens", "seqs") and (x := getattr(step.placed.host, name)) is not None
        }

    def run(self, cuts: _Cuts) -> tuple[int, bool]:
        """Make one call. Return its first wrong row or else its worst, and whether it is wrong."""
        step, backend = self._step, self._step.tested.backend
        batch = self._batch(cuts)

        def attend() -> object:
            backend.update_cache(batch)
            return backend.forward(batch)

        step.keep_results(step.call_in_place(attend), batch, self._device)
        errors = self._errors(self._rows(cuts.answers_end, cuts.queries)).cpu()
        wrong = (errors > 1).nonzero()
        return (int(wrong[0]), True) if len(wrong) else (int(errors.argmax()), False)

    def _errors(self, oracle_rows: Tensor) -> Tensor:
        """Return each row's largest error over its limit, given the oracle's row for each."""
        step, right = self._step, self._expected
        errors = torch.empty(len(oracle_rows), dtype=torch.float64, device=self._device)
        at_once = max(1, _ELEMENTS_AT_ONCE // step.output[0].numel())
        for rows in (slice(at, at + at_once) for at in range(0, len(oracle_rows), at_once)):
            source = oracle_rows[rows]
            error = excess(step.output[rows], right.output[source], right.limit[source]).amax(2)
            if step.lse is not None:
                lse = excess(step.lse[rows], right.lse[source, :, 0], right.lse_limit[source, :, 0])
                error = torch.maximum(error, lse)
            errors[rows] = error.amax(1)
        return errors

    def _rows(self, ends: Tensor, counts: Tensor) -> Tensor:
        """Return the rows in each of the ranges that have these ends and lengths, on the device."""
        total, shifts = int(counts.sum()), self._sent(ends - counts.cumsum(0))
        rows = torch.arange(total, device=self._device)
        return rows + shifts.repeat_interleave(self._sent(counts), output_size=total)

    def _batch(self, cuts: _Cuts) -> Batch:
        b, host = self._step.placed.batch, self._step.placed.host
        source, queries, dropped, _ = cuts
        starts, seq_lens = _starts(queries), (host.seq_lens[source] - dropped).int()
        rows = self._rows(host.query_start_loc[source + 1] - dropped, queries)
        tokens, indices = len(rows), {"tokens": rows, "seqs": self._sent(source)}
        fields: dict[str, Any] = {
            name: bits(x)[indices[axis]].view(x.dtype) for name, (x, axis) in self._tensors.items()
        }
        if b.latent:
            fields["value"] = fields["key"][..., : fields["value"].shape[2]]
        lengths = {"query_start_loc": starts, "seq_lens": seq_lens} | self._tables(source, seq_lens)
        fields |= {name: self._sent(x) for name, x in lengths.items()}
        return dataclasses.replace(
            b,
            **fields,
            output=b.output.new_full((tokens, *b.output.shape[1:]), OUTPUT_POISON),
            slot_mapping=b.slot_mapping.new_full((tokens,), -1),
            num_actual_tokens=tokens,
            max_query_len=int(queries.max()),
            max_seq_len=b.max_seq_len - int(dropped.min()),
        )

    def _tables(self, source: Tensor, seq_lens: Tensor) -> dict[str, Tensor]:
        """Return the block table of the cut sequences in CSR form, and in dense form if used."""
        case, table = self._step.case, self._table[source]
        stored = seq_lens if case.paged else torch.zeros_like(seq_lens)
        pages = -(-stored // case.page_size)
        is_used = torch.arange(table.shape[1]) < pages[:, None]
        tables = {
            "kv_indptr": _starts(pages),
            "kv_indices": table[is_used],
            "kv_last_page_lens": stored - (pages - 1).clamp(min=0) * case.page_size,
        }
        if not case.csr:
            tables["block_table"] = table.where(is_used, self._step.placed.placement.spare_page)
        return tables

    def _sent(self, x: Tensor) -> Tensor:
        """Start to copy a tensor to the device, without waiting for it."""
        return x if self._device == "cpu" else x.pin_memory().to(self._device, non_blocking=True)


def _starts(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
