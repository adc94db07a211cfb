"""Run a batch of many copies of a step's sequences, which is a cheap way to have very many rows.

The copies read the same pages. They write nothing, because their tokens are in the cache already.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from kvgate.properties.judge.compare import excess
from kvgate.properties.judge.judgement import Judgement
from kvgate.reference.cache import bits

from ..batch import Batch
from ..features import AXES
from ..judge.judge import OUTPUT_POISON
from .step import Step


def judge_copies(step: Step) -> Judgement:
    """Run the copies of a step that has passed, and judge the copy with the largest error."""
    copies, expected = step.case.copies, step.observed.expected
    batch = _copied(step.placed.batch, copies)

    def attend() -> object:
        step.tested.backend.update_cache(batch)
        return step.tested.backend.forward(batch)

    step.watch("forward", attend, lambda returned: step.keep_results(returned, batch))
    lse, output = step.lse, step.output.unflatten(0, (copies, -1))
    errors = excess(output.double(), expected.output, expected.limit).flatten(1).amax(1)
    if lse is not None:
        lse = lse.unflatten(0, (copies, -1))
        lse_errors = excess(lse[..., None], expected.lse, expected.lse_limit)
        errors = torch.maximum(errors, lse_errors.flatten(1).amax(1))
    worst = int(errors.argmax())
    step.output, step.lse = output[worst], None if lse is None else lse[worst]
    step.tested.after_call(step)
    return step.judge().saying(f"in copy {worst:,} of {copies:,}")


def _copied(b: Batch, copies: int) -> Batch:
    tokens = b.num_actual_tokens

    def rows(x: Tensor) -> Tensor:
        return bits(x).repeat(copies, *[1] * (x.ndim - 1)).view(x.dtype)

    def starts(x: Tensor) -> Tensor:
        offsets = x[-1] * torch.arange(copies, dtype=x.dtype, device=x.device)
        return torch.cat([x[:1], (x[1:] + offsets[:, None]).flatten()])

    assert b.key is not None and b.value is not None
    key = rows(b.key[:tokens])
    counts = {"tokens": tokens, "seqs": len(b.seq_lens)}
    feature_fields: dict[str, Any] = {
        name: rows(x[: counts[str(axes[0])]])
        for name, axes in AXES.items()
        if axes[0] in counts and (x := getattr(b, name)) is not None
    }
    return dataclasses.replace(
        b,
        **feature_fields,
        query=rows(b.query[:tokens]),
        output=rows(torch.full_like(b.output[:tokens], OUTPUT_POISON)),
        key=key,
        value=key[..., : b.value.shape[2]] if b.latent else rows(b.value[:tokens]),
        slot_mapping=b.slot_mapping.new_full((copies * tokens,), -1),
        block_table=b.block_table if b.block_table is None else rows(b.block_table),
        kv_indptr=starts(b.kv_indptr),
        kv_indices=rows(b.kv_indices),
        kv_last_page_lens=rows(b.kv_last_page_lens),
        query_start_loc=starts(b.query_start_loc),
        seq_lens=rows(b.seq_lens),
        num_actual_tokens=copies * tokens,
    )
