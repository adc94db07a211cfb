"""The indexer's logits over a paged cache, and its choice of the best keys.

docs/limits.md derives the limit of a logit.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.precision import Precision
from kvgate.core.rng import Stream
from kvgate.core.sizes import allows
from kvgate.core.verdict import Failure
from kvgate.properties.checks.call import ResultForm
from kvgate.properties.formats.codec import power_of_two
from kvgate.properties.judge.compare import FP32
from kvgate.properties.judge.expected import Expected
from kvgate.properties.judge.judgement import Judgement, evidence
from kvgate.properties.operation import Mistake
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.inputs.given import cache_in, slots_of_each_sequence
from kvgate.properties.ops.attention.judge.bounds import Roundoff
from kvgate.properties.ops.attention.paged import CacheOperation
from kvgate.properties.ops.attention.strategies.templates import template
from kvgate.properties.property import Property
from kvgate.properties.search.drawing import Template
from kvgate.properties.spec.capabilities import listed
from kvgate.reference import fp8
from kvgate.reference.selection import indexer_logits

from .case import CLOSENESS, IndexerCase, can_index

_BLOCK = 16  # The oracle scores this many queries at a time, to save memory.

Formula = Callable[[Tensor, Tensor, Tensor], Tensor]  # It takes queries, their weights, and keys.


@dataclass(kw_only=True, eq=False)
class IndexerBatch(Batch):
    index_query: Tensor  # [tokens, heads, size]: e4m3fn like the cache's codes, or else the dtype
    index_weights: Tensor  # fp32 [tokens, heads]
    index_topk: int = 16


class _Indexer(CacheOperation[IndexerCase, IndexerBatch]):
    batch_type = IndexerBatch
    axes = {"index_query": ("tokens", "heads", "size"), "index_weights": ("tokens", "heads")}
    needed = (*axes, "key_cache", "block_table", "query_start_loc", "seq_lens")

    def own_fields(self, step: Step, case: IndexerCase) -> dict[str, Any]:
        query = step.placed.tensors["query"].clone()
        query[..., case.head_size // 2 :] *= 2.0**-case.closeness
        has_e4m3_rows = case.row_format is not None and case.row_format.codes == "e4m3"
        if case.kv_dtype == "float8_e4m3fn" or has_e4m3_rows:
            scale = power_of_two(float(query[: case.tokens].abs().max()) or 1.0) / 128
            query = fp8.quantize(query, torch.float8_e4m3fn, scale)
        mixed = torch.from_numpy(Stream(case.seed, "weights").normal(*query.shape[:2]))
        weights = {"mixed": mixed, "positive": mixed.abs(), "negative": -mixed.abs()}
        return {
            "index_query": query,
            "index_weights": weights[case.weight_signs],
            "index_topk": case.index_topk,
        }


class IndexerLogits(_Indexer):
    name = "indexer_logits"
    properties = (Property(name, 60, ("randn", "mean_v", "needles"), "nan", suits=can_index),)

    def results(self, batch: IndexerBatch, capabilities: Any) -> dict[str, ResultForm]:
        shape = len(batch.index_query), batch.max_seq_len
        return {
            "result": ResultForm(shape, (torch.float32,), batch.num_actual_tokens, or_larger=True)
        }

    def expected(self, batch: IndexerBatch, precision: Precision) -> Iterator[Expected]:
        return _logits(batch, precision, indexer_logits)

    def mistakes(self, batch: IndexerBatch, precision: Precision) -> Iterator[Mistake]:
        def linear(query: Tensor, weights: Tensor, key: Tensor) -> Tensor:
            return (query * weights[..., None]).sum(1) @ key.T

        formulas: dict[str, Formula] = {
            "is left out": linear,
            "is taken after the sum over heads": lambda *given: linear(*given).clamp(min=0),
            "is taken after the weights": lambda q, w, k: indexer_logits(q * w[..., None], w**0, k),
        }
        for how, formula in formulas.items():
            yield Mistake("relu-misplaced", f"max(0, x) {how}", _logits(batch, precision, formula))

    def edges(self, capabilities: Any) -> Iterator[Template]:
        formats = ({"row_formats": [each]} for each in capabilities.row_formats)
        layers: list[Template] = [{}, *({"feature": "packed_rows", "only": x} for x in formats)]
        batches = [(1, 700), (1, 9), (1, 0)], [(2, 129), (2, 64)], [(20, 70), (1, 1)]
        for layer, seqs in itertools.product(layers, batches):
            yield template(self.name, "randn", seqs, "nan_tail", gqa_ratio=64, **layer)
        yield template(self.name, "randn", [(1, 2**16 + 70)])
        for hazard in ("huge_pool", "far_strides"):
            yield template(self.name, "randn", [(1, 70)], hazard)


def _with_topk(choices: Choices, case: IndexerCase, c: Any) -> IndexerCase:
    """Draw k. It is mostly below the number of keys, and now and then next to that number."""
    near = (min(max(1, case.max_seq_len + x), 2**14) for x in (-1, 0, 1))
    topk = choices.pick((16, 1, 5, 64, 16, 2048, 128, choices.pick(near)))
    if not allows(c.topk_sizes, topk):
        topk = choices.pick(c.usual_topk_sizes())
    return case.but(index_topk=topk)


def _with_keys_to_choose_from(choices: Choices, case: IndexerCase, c: Any) -> IndexerCase:
    """Add a longer sequence, unless one has clearly more than k keys.

    Among k keys or fewer there is no choice to make, so any top-k would pass.
    """
    if not allows(c.topk_sizes, case.index_topk):
        case = case.but(index_topk=c.usual_topk_sizes()[0])
    keys = case.index_topk + case.index_topk // 4 + 24
    if any(queries and n >= keys for queries, n in case.seqs):
        return case
    return case.but(seqs=[*case.seqs, (1, keys)])


class IndexerTopk(_Indexer):
    name, needed = "indexer_topk", (*_Indexer.needed, "index_topk")
    properties = (
        Property(
            name,
            60,
            # Needles and a census have many equal logits.
            ("randn", "mean_v", "needles", "census", "close_scores"),
            suits=can_index,
            vary=_with_topk,
            fit=_with_keys_to_choose_from,
            each_value=lambda c: {f"topk {k}": {"topk_sizes": [k]} for k in listed(c.topk_sizes)},
        ),
    )

    def results(self, batch: IndexerBatch, capabilities: Any) -> dict[str, ResultForm]:
        shape = len(batch.index_query), batch.index_topk
        return {"result": ResultForm(shape, (torch.int32, torch.int64), batch.num_actual_tokens)}

    def expected(self, batch: IndexerBatch, precision: Precision) -> Iterator[Expected]:
        (logits,) = _logits(batch, precision, indexer_logits)
        first_k = torch.arange(batch.index_topk).expand(batch.num_actual_tokens, -1)
        yield _Selection("result", first_k, seqs=logits.seqs, logits=logits, batch=batch)

    def edges(self, capabilities: Any) -> Iterator[Template]:
        sizes = capabilities.usual_topk_sizes()
        for k, inputs in itertools.product(sizes[:3], ("randn", "needles", "census")):
            seqs = [(3, max(3, k + 1)), (1, 2 * k + 500), (1, 1)]
            yield template(self.name, inputs, seqs, index_topk=k, gqa_ratio=16)
        yield template(self.name, "randn", [(1, 2**16 + 70)], index_topk=sizes[-1])
        # A selection by bins, or by the leading bits, then has most of its keys in a few bins.
        for closeness, keys in itertools.product(CLOSENESS, (2 * sizes[-1], 2**15)):
            close: Template = {"index_topk": sizes[-1], "closeness": closeness}
            yield template(self.name, "close_scores", [(1, keys + 70)], **close)


def _logits(b: IndexerBatch, precision: Precision, formula: Formula) -> Iterator[Expected]:
    """Yield every query's logits. The logit of a key that it does not see may be anything."""
    _, heads, size = b.index_query.shape
    dtype = b.index_query.dtype if b.query is None else b.query.dtype
    r = Roundoff.in_dtype(dtype, precision, b.key_cache.dtype, b.row_format)
    # A whole key's scale is applied after the sum, but a group's scale is rounded into the key.
    has_groups = b.row_format is not None and b.row_format.group < size
    operands = 2 * r.cache if has_groups or precision.operands else 0.0
    relative = ((size + heads) / 32 + 8) * FP32 + 2 * r.scores + operands
    logits = torch.zeros(b.num_actual_tokens, b.max_seq_len, dtype=torch.float64)
    limit, cache = torch.full_like(logits, torch.inf), cache_in(b, "key", size)
    for rows, slots in slots_of_each_sequence(b):
        query, weights = b.index_query[rows].double(), b.index_weights[rows].double()
        if len(query) and len(slots):
            key = cache.read(slots)[:, 0]
            blocks = zip(query.split(_BLOCK), weights.split(_BLOCK), strict=True)
            logits[rows, : len(key)] = torch.cat([formula(*block, key) for block in blocks])
            terms = torch.einsum("qh,qhd->qd", weights.abs(), query.abs()) @ key.abs().T
            seen = torch.ones_like(terms, dtype=torch.bool).tril(len(key) - len(query))
            limit[rows, : len(key)] = (relative * terms).where(seen, torch.inf)

    def place(at: tuple[int, ...]) -> str:
        seq, query = expected.sequence_of(at[0])
        return f"in sequence {seq}, query {query}, the logit of {_key_words(b, seq, at[1])}"

    seqs = b.query_start_loc.diff().tolist()
    expected = Expected("result", logits, limit, seqs=seqs, code="wrong-logits", place=place)
    yield expected


def _key_words(b: IndexerBatch, seq: int, key: int) -> str:
    page, offset = divmod(int(slots_of_each_sequence(b)[seq][1][key]), b.page_size)
    return f"key {key:,} (page {page:,}, offset {offset})"


@dataclass(frozen=True, eq=False, kw_only=True)
class _Selection(Expected):
    """A choice is right if some logits within their limits have those keys as their largest.

    `value` holds the laziest wrong answer, which is the first k keys.
    """

    logits: Expected
    batch: IndexerBatch

    def judge(self, got: Tensor, before: Tensor | None = None) -> Judgement:
        lazy_fails = torch.zeros(len(got), dtype=torch.bool)
        lazy_is_right = torch.ones_like(lazy_fails)
        for token, limit in enumerate(torch.as_tensor(self.logits.limit)):
            seq, query = self.sequence_of(token)
            limit = limit[limit.isfinite()]
            logits = self.logits.value[token, : len(limit)]
            words = partial(_key_words, self.batch, seq)
            if fault := selection_fault(got[token].long(), logits, limit, words):
                message = f"sequence {seq}, query {query} {fault}"
                return Judgement([Failure("wrong-selection", message)])
            if len(logits) > got.shape[1]:
                lazy_fails[token] = bool(selection_fault(self.value[token], logits, limit))
                lazy_is_right[token] = not selection_fault(self.value[token], logits, 0 * limit)
        seqs = list(self.seqs or ())
        return evidence("choosing the first k keys", lazy_fails, lazy_is_right, seqs)


def selection_fault(
    chosen: Tensor, logits: Tensor, limit: Tensor, words: Callable[[int], str] = str
) -> str | None:
    """Return what is wrong with one query's choice. `words` names a key."""

    def named(key: Tensor) -> str:
        return f"{words(int(key))}, whose logit is {float(logits[key]):.7g}"

    seen, keys = len(logits), chosen[chosen != -1]
    if len(unseen := keys[(keys < 0) | (keys >= seen)]):
        return f"chose key {int(unseen[0]):,}, and sees {seen:,}"
    times = torch.bincount(keys, minlength=seen)
    if (times > 1).any():
        return f"chose {named(times.argmax())}, twice"
    if len(keys) != min(seen, len(chosen)):
        return f"chose {len(keys):,} keys, not {min(seen, len(chosen)):,}"
    if len(keys) == seen:
        return None
    at_most, worst = (logits + limit).where(times == 1, torch.inf).min(0)
    at_least, best = (logits - limit).where(times == 0, -torch.inf).max(0)
    return None if at_most >= at_least else f"chose {named(worst)}, and left out {named(best)}"
