"""A capture as a case to replay, and the parts of it that shrinking cuts out."""

import dataclasses
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.core.errors import CannotRun
from kvgate.properties import captures
from kvgate.reference.cache import slots_of

from ..batch import Batch
from ..case import Case
from ..excerpt import Excerpt, Tokens, indices
from ..problem import Problem, Sequence
from . import capture_file, given
from .arguments import Call, batch_from


def save_placed(path: Path, batch: Batch, output: Tensor | None) -> None:
    """Save a batch that kvgate placed, once its step has been written. `output` is a kernel's."""
    shown = torch.zeros_like(batch.output) if output is None else output
    capture_file.save(path, Call(batch_from(shown, vars(batch))), recorded=output is not None)


class Capture(NamedTuple):
    case: Case  # whose excerpt is the whole file
    problem: Problem
    output: Tensor  # as it was recorded


def load(path: Path) -> Capture:
    with captures.opened(path):
        status = path.stat()
        return _load(path.absolute(), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=1)
def _load(path: Path, modified: int, size: int) -> Capture:
    batch = capture_file.read(path)[0].batch
    case = given.case_of(batch)
    if problem := capture_file.why_not_replayable(case):
        raise ValueError(problem)
    whole = tuple(Tokens(seq, ((0, q),), ((0, n),)) for seq, (q, n) in enumerate(case.seqs))
    heads = tuple(range(case.kv_heads)), tuple(range(case.gqa_ratio))
    excerpt = Excerpt(str(path), (case.head_size, case.value_channels), *heads, whole)
    case = case.but(
        inputs="captured",
        excerpt=excerpt,
        variant=None,
        layout=None,
        cached=case.attn_type == "encoder_decoder",
    )
    hazards = (
        ["shuffled_pages", *(["nan_tail"] if _has_nan_tail(batch, case) else [])]
        if case.paged
        else []
    )
    return Capture(
        case.but(hazards=hazards),
        given.problem_of(batch, case, every_key=True),
        batch.output[: case.tokens],
    )


def _has_nan_tail(batch: Batch, case: Case) -> bool:
    for pages, (queries, keys) in zip(given.pages_of(batch, case), case.seqs, strict=True):
        tail = slots_of(pages, len(pages) * case.page_size, case.page_size)[keys:]
        if queries and not all(
            cache.read(tail).isfinite().all() for cache in given.caches_of(batch)
        ):
            return True
    return False


def excerpt_of(case: Case) -> Problem:
    """The captured numbers that a case names, with the options that it still has."""
    assert case.excerpt is not None
    excerpt, (whole, problem, _) = case.excerpt, load(Path(case.excerpt.file))
    heads = [
        kv_head * whole.gqa_ratio + head for kv_head in excerpt.kv_heads for head in excerpt.group
    ]
    dtype, sequences = getattr(torch, case.dtype), []
    try:
        for tokens in excerpt.sequences:
            own = problem.sequences[tokens.seq].with_heads(heads, list(excerpt.kv_heads))
            if not tokens.queries or not indices(
                tokens.queries
            ):  # an idle sequence's keys are not read
                key, value = (
                    x.new_zeros(len(indices(tokens.keys)), *x.shape[1:])
                    for x in (own.key, own.value)
                )
                own = Sequence.whole(own.query[:0], key, value, own.options)
            else:
                own = own.with_queries(list(indices(tokens.queries))).with_keys(
                    list(indices(tokens.keys))
                )
            # NaN can lie only before a window, which shrinking may take away.
            numbers = {
                n: getattr(own, n).nan_to_num(0, 0, 0).to(dtype) for n in ("query", "key", "value")
            }
            sequences.append(dataclasses.replace(own, **numbers).renumbered())
        scales = {part: x[list(excerpt.kv_heads)] for part, x in problem.cache_scales.items()}
    except IndexError:
        raise CannotRun(f"{excerpt.file} does not hold the tokens that the case names") from None
    if excerpt.head_sizes != (whole.head_size, whole.value_channels):
        raise CannotRun(f"{excerpt.file} does not have the head sizes that the case names")
    return dataclasses.replace(problem, sequences=sequences, cache_scales=scales)
