"""Sparse attention: each query reads only a list of keys, or of blocks of keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.choices import Choices
from kvgate.core.ladder import smaller_values
from kvgate.core.rng import Stream
from kvgate.core.sizes import allows, within

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case


_OTHER_MASKS = ("window", "alibi", "chunked_local", "tree_mask", "prefix_ranges", "causal_flags")
_KEYS, _BLOCKS = (64, 16, 7, 48, 1, 128, 200, 2048), (2, 4, 1, 3, 16)  # lengths of lists
_BLOCK_SIZES = (16, 128, 4, 64, 24)


def lists(case: Case, seq: int) -> np.ndarray:
    """Draw each query's lists of keys, as [queries, lists, k].

    Unless a hazard says otherwise, each list ascends and is as full as it can be.
    """
    assert case.topk is not None
    (queries, keys), k = case.seqs[seq], case.topk
    shape = queries, case.kv_heads if case.topk_block > 1 else 1, k
    seen = np.arange(keys - queries, keys) + 1 if case.causal else np.full(queries, keys)
    count = -(-seen.clip(min=0) // case.topk_block)[:, None, None]

    def draw(name: str, below: int, *shape: int) -> np.ndarray:
        return Stream(case.seed, name, seq).integers(below, *shape)

    def each_list(name: str, below: int) -> np.ndarray:
        return draw(name, below, *shape[:2], 1)

    # Take one entry from each of k equal stretches, and often the very first and last keys.
    entry, used = np.arange(k), np.minimum(count, k).clip(min=1)
    low, high = entry * count // used, (entry + 1) * count // used
    chosen = low + draw("listed", 2**30, *shape) % (high - low).clip(min=1)
    chosen = np.where((entry == 0) & (each_list("first", 2) == 0), 0, chosen)
    chosen = np.where((entry == used - 1) & (each_list("last", 2) == 0), count - 1, chosen)
    chosen = np.where(entry < count, chosen, -1)

    if "repeated_indices" in case.hazards:
        repeats = (draw("repeats", 3, *shape) == 0) & (entry > 0) & (chosen >= 0)
        chosen = np.where(repeats, np.roll(chosen, 1, -1), chosen)
    if "unsorted_indices" in case.hazards:
        order = np.where(chosen < 0, 2**30, draw("order", 2**30, *shape)).argsort(-1, kind="stable")
        chosen = np.take_along_axis(chosen, order, -1)
    if "short_lists" in case.hazards:
        chosen = np.where(entry <= each_list("length", 2**30) % used, chosen, -1)
    if "index_gaps" in case.hazards:
        chosen = _with_gaps(chosen, draw("gaps", 4, *shape) == 0, each_list("shift", 2 * k))
    if "empty_lists" in case.hazards:
        chosen = np.where((each_list("empty", 3) == 0) & (case.tokens > 1), -1, chosen)
    return chosen.astype(np.int32)


def _with_gaps(chosen: np.ndarray, dropped: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Drop single entries, and shift half the lists right so that whole tiles hold only -1."""
    source = np.arange(chosen.shape[-1]) - np.maximum(shift - chosen.shape[-1], 0)
    dropped[..., 0] = False
    kept = np.take_along_axis(np.where(dropped, -1, chosen), source.clip(min=0), -1)
    return np.where(source < 0, -1, kept)


def _misread(cause: str, says: str, wrong: Any) -> Mistake:
    return Mistake.of_tensor(cause, says, "topk_indices", lambda _, x: wrong(x))


def _whole_tiles(tile: int) -> Mistake:
    says = f"a list is read only in whole tiles of {tile}"
    return _misread("list-cut-short", says, lambda x: x[..., : x.shape[-1] // tile * tile])


class _Sparse(Feature):
    fields = ("topk", "topk_block")
    options = {"topk_indices": "topk_indices", "topk_block": "topk_block"}
    axes = {"topk_indices": ("tokens", None, None), "topk_slots": ("tokens", None, None)}
    attn_types, without = ("decoder",), "with dense attention"
    irregular, counts_exactly, architectural = True, False, True
    mistakes = (
        Mistake.of_options("lists-ignored", "every key is read", topk_indices=None),
        _misread("minus-one-read", "an entry of -1 is read as 0", lambda x: x.clamp(min=0)),
        _misread(
            "wrong-list", "every query takes the first one's list", lambda x: x[:1].expand_as(x)
        ),
        _misread("wrong-head", "every KV head takes the first one's list", lambda x: x[:, :1]),
        _misread("list-cut-short", "a list's last entry is not read", lambda x: x[..., :-1]),
        *map(_whole_tiles, (16, 32, 64)),
    )

    def undeclared(self, case: Case, declared: Capabilities) -> Iterator[str]:
        if case.topk and not allows(declared.topk_sizes, case.topk):
            yield f"topk {case.topk}"
        if case.topk_block > 1 and not allows(declared.topk_blocks, case.topk_block):
            yield f"topk_block {case.topk_block}"

    def smaller(self, case: Case) -> Iterator[Case]:
        yield from (case.but(topk=k) for k in smaller_values(case.topk or 0))
        yield from (case.but(topk_block=size) for size in smaller_values(case.topk_block, 2))

    def words(self, case: Case) -> str:
        blocks = f" blocks of {case.topk_block}" if case.topk_block > 1 else ""
        return f"top {case.topk}{blocks}"

    def option_values(self, case: Case, seq: int) -> dict[str, Any]:
        return {"topk_indices": lists(case, seq), "topk_block": case.topk_block}

    def batch_fields(self, case: Case, options: list[Options]) -> dict[str, Any]:
        indices = _with_padding_rows(case, [np.asarray(each.topk_indices) for each in options])
        return {"topk_indices": indices, "topk_block": case.topk_block}

    def case_fields(self, batch: Batch) -> dict[str, Any]:
        if batch.topk_indices is None:
            return {}
        return {"topk": batch.topk_indices.shape[-1], "topk_block": batch.topk_block}


def _with_padding_rows(case: Case, rows: list[np.ndarray]) -> np.ndarray:
    padding = np.full((case.padding, *rows[0].shape[1:]), -1)
    return np.concatenate([*rows, padding]).astype(np.int32)


class TokenSparse(_Sparse):
    name, excludes = "token_sparse", (*_OTHER_MASKS, "block_sparse")

    def used(self, case: Case) -> bool:
        return case.topk is not None and case.topk_block == 1

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        return {"topk": choices.pick(within(declared.topk_sizes, _KEYS, range(1, 2**14)))}

    def slot_fields(
        self, case: Case, options: list[Options], slots: list[np.ndarray]
    ) -> dict[str, np.ndarray]:
        pairs = zip(options, slots, strict=True)
        rows = [np.append(own, -1)[np.asarray(each.topk_indices)] for each, own in pairs]
        return {"topk_slots": _with_padding_rows(case, rows)}


class BlockSparse(_Sparse):
    name, excludes = "block_sparse", (*_OTHER_MASKS, "context_parallel")

    def used(self, case: Case) -> bool:
        return case.topk is not None and case.topk_block > 1

    def problems(self, case: Case) -> Iterator[str]:
        if case.topk is None and case.topk_block > 1:
            yield "topk_block needs topk"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        return {
            "topk": choices.pick(within(declared.topk_sizes, _BLOCKS, range(1, 2**14))),
            "topk_block": choices.pick(within(declared.topk_blocks, _BLOCK_SIZES, range(2, 2**12))),
        }
