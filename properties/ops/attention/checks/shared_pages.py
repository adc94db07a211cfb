"""Run very many sequences cheaply, by cutting them all from the sequences of one small step.

The cut sequences read the step's pages, and write nothing, since their tokens are in the cache
already. Each of their rows is a row of the step, so the oracle computes each answer only once.
"""

import dataclasses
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
from .step import Step

_ELEMENTS_AT_ONCE = 2**22  # Comparing this much output at a time bounds the memory.


class _Cuts(NamedTuple):
    """Each field has one entry for each new sequence."""

    source: Tensor  # the step's sequence that it is cut from
    queries: Tensor
    dropped: Tensor  # how many of the source's last tokens it lacks


def judge_copies(step: Step) -> Judgement:
    """Run the copies of a step that has passed, and judge the copy that looks worst."""
    case, expected = step.case, step.observed.expected
    source = torch.arange(len(case.seqs)).repeat(case.copies)
    queries = torch.tensor([queries for queries, _ in case.seqs])[source]
    row, _ = _run(step, _Cuts(source, queries, torch.zeros_like(source)), expected)
    copy = row // case.tokens
    _keep_rows(step, copy * case.tokens, case.tokens)
    return step.judge().saying(f"in copy {copy:,} of {case.copies:,}")


def judge_sweep(tested: BackendUnderTest, case: Case) -> Judgement:
    """Run the calls of a sweep until one is wrong, and judge the sequence that looks worst.

    Under a causal mask, a row's answer depends on its position, and not on where its sequence
    begins or ends. So one prefill holds the answers of all the sweep's sequences.
    """
    assert case.sweep is not None
    (longest,) = case.seqs
    step = Step(tested, case.but(sweep=None, seqs=[case.sweep.covering(longest)]))
    step.write_as_the_oracle()
    whole = step.stored_problem
    expected = expect(whole.to(tested.device), tested.capabilities.precision)
    for seqs in case.sweep.calls(longest):
        queries, keys = torch.tensor(seqs).T
        cuts = _Cuts(torch.zeros_like(keys), queries, longest[1] - keys)
        row, is_wrong = _run(step, cuts, expected)
        if is_wrong or step.failures:
            break

    seq = int(torch.searchsorted(queries.cumsum(0), row, right=True))
    step.case = step.case.but(seqs=[seqs[seq]])
    step.stored_problem = whole.map(lambda sequence: sequence.cut_to(*seqs[seq]))
    _keep_rows(step, int(queries[:seq].sum()), seqs[seq][0])
    result = step.judge()
    if is_wrong and not result.failures:  # The later calls have not run, so this is no pass.
        raise Inconclusive("a sweep stopped at a row that was within its limit when judged alone")
    return result.saying(f"in {case.sequence_text(*seqs[seq])}, in a batch of {len(seqs):,}")


def _run(step: Step, cuts: _Cuts, expected: RightAnswer) -> tuple[int, bool]:
    """Call the backend. Return its first wrong row or else its worst, and whether that is wrong."""
    backend, device = step.tested.backend, step.tested.device
    batch, sources = _cut_batch(step, _Cuts(*(x.to(device) for x in cuts)))

    def attend() -> object:
        backend.update_cache(batch)
        return backend.forward(batch)

    step.watch("forward", attend, lambda returned: step.keep_results(returned, batch, device))
    expected = RightAnswer(*(x.to(device) for x in expected))
    errors = torch.empty(len(sources), dtype=torch.float64, device=device)
    at_once = max(1, _ELEMENTS_AT_ONCE // step.output[0].numel())
    for rows in (slice(at, at + at_once) for at in range(0, len(sources), at_once)):
        source = sources[rows]
        error = excess(step.output[rows].double(), expected.output[source], expected.limit[source])
        if step.lse is not None:
            lse = excess(step.lse[rows, :, None], expected.lse[source], expected.lse_limit[source])
            error = torch.maximum(error, lse)
        errors[rows] = error.flatten(1).amax(1)
    wrong = (errors > 1).nonzero()
    return (int(wrong[0]), True) if len(wrong) else (int(errors.argmax()), False)


def _keep_rows(step: Step, first: int, count: int) -> None:
    """Make these rows of the last call the step's whole result, so that they can be judged."""
    step.output = step.output[first : first + count].cpu()
    step.lse = None if step.lse is None else step.lse[first : first + count].cpu()
    step.tested.after_call(step)


def _cut_batch(step: Step, cuts: _Cuts) -> tuple[Batch, Tensor]:
    """Return the batch of the cut sequences, and the step's row for each of its rows."""
    b, (source, queries, dropped) = step.placed.batch, cuts
    host, device = step.placed.host, source.device  # The device's copy is filled only by a call.
    starts = _starts(queries)
    first_rows = host.query_start_loc.to(device)[source + 1] - dropped - queries
    rows = torch.arange(int(starts[-1]), device=device)
    rows += (first_rows - starts[:-1]).repeat_interleave(queries)

    def taken(name: str, index: Tensor) -> Tensor:
        x = getattr(host, name).to(device)
        return bits(x)[index].view(x.dtype)

    indices: dict[object, Tensor] = {"tokens": rows, "seqs": source}
    feature_fields: dict[str, Any] = {
        name: taken(name, indices[axes[0]])
        for name, axes in AXES.items()
        if axes[0] in indices and getattr(host, name) is not None
    }
    assert b.value is not None
    key, seq_lens = taken("key", rows), (taken("seq_lens", source) - dropped).int()
    batch = dataclasses.replace(
        b,
        **feature_fields,
        **_tables(step, source, seq_lens),
        query=taken("query", rows),
        output=b.output.new_full((len(rows), *b.output.shape[1:]), OUTPUT_POISON),
        key=key,
        value=key[..., : b.value.shape[2]] if b.latent else taken("value", rows),
        slot_mapping=b.slot_mapping.new_full((len(rows),), -1),
        query_start_loc=starts,
        seq_lens=seq_lens,
        num_actual_tokens=len(rows),
        max_query_len=int(queries.max()),
        max_seq_len=b.max_seq_len - int(dropped.min()),
    )
    return batch, rows


def _tables(step: Step, source: Tensor, seq_lens: Tensor) -> dict[str, Any]:
    """Return the block table of the cut sequences, in both dense and CSR form."""
    placement, page_size = step.placed.placement, step.case.page_size
    table = torch.tensor(placement.table, dtype=torch.int32, device=source.device)[source]
    pages = -(-seq_lens // page_size)
    is_used = torch.arange(table.shape[1], device=source.device) < pages[:, None]
    return {
        "block_table": None if step.case.csr else table.where(is_used, placement.spare_page),
        "kv_indptr": _starts(pages),
        "kv_indices": table[is_used],
        "kv_last_page_lens": seq_lens - (pages - 1).clamp(min=0) * page_size,
    }


def _starts(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
