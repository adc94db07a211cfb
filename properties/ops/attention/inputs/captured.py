"""Load a capture as a case to replay, and cut out the part of it that a shrunk case names."""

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
    """Save a batch that kvgate made, after its cache write. Pass None if no kernel has run."""
    shown = torch.zeros_like(batch.output) if output is None else output
    capture_file.save(path, Call(batch_from(shown, vars(batch))), recorded=output is not None)


class Capture(NamedTuple):
    case: Case  # Its excerpt is the whole file.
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
    hazards = ["shuffled_pages"] if case.paged else []
    if case.paged and _has_nan_tail(batch, case):
        hazards.append("nan_tail")
    case = case.but(inputs="captured", excerpt=excerpt, hazards=hazards, variant=None, layout=None)
    case = case.but(cached=case.attn_type == "encoder_decoder")
    return Capture(case, given.problem_of(batch, case, every_key=True), batch.output[: case.tokens])


def _has_nan_tail(batch: Batch, case: Case) -> bool:
    caches = given.caches_of(batch)
    for pages, (queries, keys) in zip(given.pages_of(batch, case), case.seqs, strict=True):
        tail = slots_of(pages, len(pages) * case.page_size, case.page_size)[keys:]
        if queries and not all(cache.read(tail).isfinite().all() for cache in caches):
            return True
    return False


def excerpt_of(case: Case) -> Problem:
    """Return the captured tokens and heads that a case names, in the case's dtype."""
    assert case.excerpt is not None
    excerpt, (whole, problem, _) = case.excerpt, load(Path(case.excerpt.file))
    heads = [kv * whole.gqa_ratio + head for kv in excerpt.kv_heads for head in excerpt.group]
    sequences = []
    try:
        for tokens in excerpt.sequences:
            own = problem.sequences[tokens.seq].with_heads(heads, list(excerpt.kv_heads))
            sequences.append(_cut_to(own, tokens, getattr(torch, case.dtype)))
        scales = {part: x[list(excerpt.kv_heads)] for part, x in problem.cache_scales.items()}
    except IndexError:
        raise CannotRun(f"{excerpt.file} does not hold the tokens that the case names") from None
    if excerpt.head_sizes != (whole.head_size, whole.value_channels):
        raise CannotRun(f"{excerpt.file} does not have the head sizes that the case names")
    return dataclasses.replace(problem, sequences=sequences, cache_scales=scales)


def _cut_to(sequence: Sequence, tokens: Tokens, dtype: torch.dtype) -> Sequence:
    queries, keys = list(indices(tokens.queries)), list(indices(tokens.keys))
    if queries:
        cut = sequence.with_queries(queries).with_keys(keys)
    else:  # The keys of a sequence without queries were never read from the capture.
        key, value = (x.new_zeros(len(keys), *x.shape[1:]) for x in (sequence.key, sequence.value))
        cut = Sequence.whole(sequence.query[:0], key, value, sequence.options)
    # NaN can lie before a window, and shrinking may take that window away.
    numbers = {n: getattr(cut, n).nan_to_num(0, 0, 0).to(dtype) for n in ("query", "key", "value")}
    return dataclasses.replace(cut, **numbers).renumbered()
