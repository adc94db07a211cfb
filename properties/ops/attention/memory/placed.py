"""Build a case into a batch, with poison wherever a kernel must not read."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgate.core.rng import Stream
from kvgate.core.verdict import Failure
from kvgate.properties.formats.codec import Codec
from kvgate.properties.formats.lookup import codec_for
from kvgate.properties.memory.buffers import Change, LastingBuffers, View, laid_out
from kvgate.properties.memory.watched import Memory, layout_under
from kvgate.reference import fp8
from kvgate.reference.attention import Options
from kvgate.reference.cache import Cache
from kvgate.reference.layouts import AXES, PARTS, Part
from kvgate.reference.packed_cache import cache_of

from ..batch import Batch
from ..case import Case
from ..inputs.generated import largest_stored, storable
from ..judge.judge import OUTPUT_POISON
from ..problem import Problem
from . import strides
from .placement import Placement, metadata, place

SCALES: dict[Part, str] = {"key": "k_scale", "value": "v_scale"}
_VALUE_POISON = 1024.0
_FP8 = torch.float8_e4m3fn  # the format of fp8 queries and outputs


class LastingCache(NamedTuple):
    """A cache that outlives a step. The step fills only the slots in `placement.unowned`."""

    buffers: LastingBuffers
    placement: Placement


def poison(case: Case, region: str, part: Part) -> float:
    """Return what unowned memory holds. A key of 0 gets a fair weight, so its large value shows."""
    if f"nan_{region}" in case.hazards:
        return torch.nan
    scale = float(np.float32(case.k_scale if part == "key" else case.value_scale))
    largest = largest_stored(case, scale)
    if part == "value":
        # Padding differs from the cache's poison, so that writing it there shows.
        sign = -1 if region == "padding" else 1
        return sign * min(storable(_VALUE_POISON, scale), largest)
    return largest if "loud_keys" in case.hazards else 0.0


def skipped_rows(case: Case, rows: int) -> np.ndarray:
    """Return which rows of key and value get slot -1, though their token is live."""
    if "skipped_slots" not in case.hazards:
        return np.zeros(rows, bool)
    return np.asarray(Stream(case.seed, "skipped").integers(3, rows) == 0)


def fields_of_features(
    case: Case, options: list[Options], slots: list[np.ndarray]
) -> dict[str, Any]:
    """Return the batch fields of the case's features, given each sequence's options and slots."""
    fields: dict[str, Any] = {}
    for feature in case.used_features:
        fields |= feature.batch_fields(case, options)
        fields |= feature.slot_fields(case, options, slots)
    return {n: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for n, x in fields.items()}


class PlacedBatch(Memory):
    first_rows: list[int]  # the row of key and value at which each sequence starts
    new: dict[Part, Tensor]  # the keys and values of this step's tokens, with their padding rows

    def __init__(
        self,
        case: Case,
        problem: Problem,
        layout: str,
        device: str,
        lasting: LastingCache | None = None,
        guard_pages: bool = False,
    ) -> None:
        super().__init__(case, device, guard_pages, lasting.buffers if lasting else None)
        self.case, self.problem, self.layout = case, problem, layout
        self.placement = lasting.placement if lasting else place(case)
        self.caches: dict[Part, Cache] = {}  # A latent cache has no entry for its values.
        self.channels = strides.channels_of(case)
        self._add_activations()
        self._add_scales()
        self.codecs: dict[Part, Codec] = {}
        dtype = getattr(torch, case.cache_dtype)
        for part, size in self.channels.items():
            self.codecs[part] = codec_for(dtype, case.row_format, self.tensors[SCALES[part]], size)
        if case.paged:
            self._add_caches()
        else:
            for part in PARTS:
                self.add(f"{part}_cache", torch.empty(0, dtype=getattr(torch, case.dtype)), 0)
        self._add_metadata()
        plain_fields = self._add_features()
        self.host = batch_of(case, layout, self.tensors | plain_fields)
        self.batch = self.on_device(self.host)  # The backend gets this, and the checks read `host`.

    def blame(self, method: str, change: Change) -> Failure:
        (name, index, offset), case = change, self.case
        is_cache = "cache" in name or (name in SCALES.values() and case.scaling == "token_head")
        is_stray = is_cache and method != "forward"
        if index is None or "cache" not in name:
            failure = super().blame(method, change)
            return Failure("stray-write", failure.message) if is_stray else failure
        part: Part = "key" if name == "key_cache" else "value"
        at = dict(zip(AXES[self.layout][part], index, strict=True))
        slot = at.get("S", 0) * self.caches[part].cells.shape[2] + at["s"]
        where = f"page {at['p']:,}, offset {slot}, head {at['h']} of {name}"
        if case.row_format and case.row_format.scales_apart:
            byte = offset - at["p"] * self.tensors[name].stride(0)
            where = f"page {at['p']:,}, byte {byte:,} of {name}"
        if not is_stray:
            message = f"forward changed {where} without forward_writes_cache"
            return Failure("modified-input", message)
        why = f"{'pairs' if method == 'copy_pages' else 'slot_mapping'} does not name"
        why = "another layer owns" if case.shares_cache else why
        return Failure("stray-write", f"{method} changed {where}, which {why}")

    def _poisoned_row(self, region: str, part: Part) -> Tensor:
        row = torch.full((self.case.kv_heads, self.channels[part]), poison(self.case, region, part))
        if self.case.latent:
            row[:, : self.case.value_channels] = poison(self.case, region, "value")
        return row

    def _add_activations(self) -> None:
        case, dtype = self.case, getattr(torch, self.case.dtype)
        # In cross-attention, key and value have a row for each key, and otherwise for each query.
        counts = [n if case.attn_type == "encoder_decoder" else q for q, n in case.seqs]
        self.first_rows = [0, *accumulate(0 if case.cached else count for count in counts)]
        rows = 0 if case.cached else self.first_rows[-1] + case.padding
        for views, spans in strides.activations(case, rows):
            if "output" in views:
                nan = "nan_output" in case.hazards or case.fp8_output
                fill, narrow = torch.nan if nan else OUTPUT_POISON, case.fp8_output
            else:
                fill = poison(case, "padding", "key" if [*views] == ["key"] else "value")
                narrow = case.fp8_query and "query" in views
            code = fp8.quantize(torch.tensor(fill), _FP8 if narrow else dtype, 1.0)
            self.allocate(views, code, spans)
        query, target = torch.cat([s.query for s in self.problem.sequences]), self.tensors["query"]
        target[: case.tokens] = fp8.quantize(query, target.dtype, self.problem.q_scale or 1.0)
        self._add_new_tokens(rows)

    def _add_new_tokens(self, rows: int) -> None:
        case, dtype = self.case, getattr(torch, self.case.dtype)
        self.slot_mapping = torch.full((rows,), -1)
        self.new = {
            part: self._poisoned_row("padding", part).to(dtype).repeat(rows, 1, 1)
            for part in self.channels
        }
        for seq, sequence in enumerate(self.problem.sequences):
            context, first = case.context(seq), self.first_rows[seq]
            at = slice(first, first + len(sequence.key) - context)
            for part, new in self.new.items():
                own = getattr(sequence, part)[context:]
                # A layer that shares a cache gets decoy keys and values, which it must not use.
                new[at] = 2 - own if case.shares_cache else own
            # Encoder layers get slots too, as in an engine: a write must know to leave them alone.
            slots = self.placement.slots[seq][context:] if case.paged else np.arange(first, at.stop)
            self.slot_mapping[at] = torch.from_numpy(slots)
        self.slot_mapping[skipped_rows(case, rows)] = -1
        if "short_slot_mapping" in case.hazards:
            self.slot_mapping = self.slot_mapping[: self.first_rows[-1]]
        if not case.cached:
            for part, new in self.new.items():
                self.tensors[part].copy_(new)

    def _add_scales(self) -> None:
        case, idle = self.case, {"key": 0.37, "value": 2.9}
        for part in PARTS:
            if case.scaling == "token_head":
                shape = self.placement.pool, case.page_size, case.kv_heads
                spaced = "padded_cache" in case.hazards and len(self.placement.present) == shape[0]
                views = {SCALES[part]: laid_out(shape, gap=3 if spaced else 0)}
                self.allocate(views, torch.tensor(7.0), self._spans(views), keep=True)
            elif "idle_scales" in case.hazards and not case.quantized:
                scale = idle["key" if case.latent else part]  # A latent cache has one scale.
                self.add(SCALES[part], torch.tensor(scale), 7.0)
            else:
                by_head = self.problem.cache_scales.get(part, torch.ones(1, 1))[:, 0]
                self.add(SCALES[part], by_head if case.scaling == "head" else by_head[0], 7.0)
        if case.fp8_query:
            self.add("q_scale", torch.tensor(self.problem.q_scale), 7.0)
        if case.fp8_output:
            self.add("output_scale", torch.tensor(self.problem.output_scale), 7.0)

    def _add_caches(self) -> None:
        case, placement = self.case, self.placement
        for views, spans in strides.caches(case, placement, self.layout):
            # If K and V share a buffer, its gaps get the smaller poison, which both can hold.
            parts = [part for part in PARTS if f"{part}_cache" in views]
            codes = [self.codecs[part].filler(poison(case, "padding", part)) for part in parts]
            fill = min(codes, key=lambda code: abs(float(code.float())))
            self.allocate(views, fill, spans or self._spans(views), keep=True)
        for part, channels in self.channels.items():
            tensors = self.tensors[f"{part}_cache"], self.tensors[SCALES[part]]
            self.caches[part] = cache_of(*tensors, part, self.layout, case.row_format, channels)
            for region, slots in placement.unowned.items():
                self._poison_slots(part, region, slots)
            if not self.lasting:
                self.store_context(part)

    def _poison_slots(self, part: Part, region: str, slots: np.ndarray) -> None:
        if not len(slots := slots[slots >= 0]):
            return
        codes = self.codecs[part].poisoned(self._poisoned_row(region, part))
        scale = torch.nan if f"nan_{region}" in self.case.hazards else 1.0
        where = torch.from_numpy(slots)
        self.caches[part].store(where, codes.expand(len(slots), *codes.shape), scale)

    def store_context(self, part: Part) -> None:
        """Store the tokens of earlier steps, and poison the slots that this step will write."""
        context_slots, new_slots, rows = [], [], []
        for seq, sequence in enumerate(self.problem.sequences):
            count = len(sequence.key) if self.case.shares_cache else self.case.context(seq)
            context_slots.append(self.placement.slots[seq][:count])
            new_slots.append(self.placement.slots[seq][count:])
            rows.append(getattr(sequence, part)[:count])
        self._poison_slots(part, "tail", np.concatenate(new_slots))
        self.store(part, np.concatenate(context_slots), torch.cat(rows))

    def store(self, part: Part, slots: np.ndarray, rows: Tensor) -> None:
        """Write rows to the cache as the oracle does, and skip each row whose slot is -1."""
        where = torch.from_numpy(slots)
        coded = self.codecs[part].encode(rows[where >= 0])
        self.caches[part].store(where[where >= 0], *coded)

    def _spans(self, views: dict[str, View]) -> list[tuple[int, int]] | None:
        """Return the ranges of a huge pool that hold present pages, or None for a small pool."""
        present, stride = self.placement.present, next(iter(views.values())).strides[0]
        if len(present) == self.placement.pool:
            return None
        extent = max(view._replace(shape=(1, *view.shape[1:])).end for view in views.values())
        if stride > 2 * extent:
            return [(page * stride, page * stride + extent) for page in present.tolist()]
        return [(0, extent), (int(present[1]) * stride, int(present[-1]) * stride + extent)]

    def _add_metadata(self) -> None:
        case, spare = self.case, self.placement.spare_page
        # A read past a table finds the id of a poisoned page. A read past anything else finds 0.
        for name, content in metadata(case, self.placement.table).items():
            if name == "block_table" and "far_table" in case.hazards:
                self.add(name, content, spare, *layout_under(["far_rows"], content, is_pool=True))
            elif name == "kv_indices" and self.lasting:  # A graph needs it at one address.
                self.add(name, content.new_full((self.placement.table.size,), spare), spare)
                self.tensors[name] = self.tensors[name][: len(content)].copy_(content)
            else:
                gap = 3 if name == "block_table" and "strided_table" in case.hazards else 0
                fill = spare if name in ("block_table", "kv_indices") else 0
                self.add(name, content, fill, laid_out(tuple(content.shape), gap=gap))
        self.add("slot_mapping", self.slot_mapping, spare * case.page_size)

    def _add_features(self) -> dict[str, Any]:
        """Add the features' tensors, with harmless values around each. Return the other fields."""
        plain, options = {}, [sequence.options for sequence in self.problem.sequences]
        for name, x in fields_of_features(self.case, options, self.placement.slots).items():
            if isinstance(x, Tensor):
                self.add(name, x, 7.0 if x.is_floating_point() else x.dtype == torch.bool)
            else:
                plain[name] = x
        return plain


def batch_of(case: Case, layout: str, fields: dict[str, Any]) -> Batch:
    """Return a batch with these fields, and with the remaining settings taken from the case."""
    optional = ("key", "value", "window", "softcap", "alibi_slopes", "sinks")
    given: dict[str, Any] = dict.fromkeys(optional) | fields
    if case.latent:
        given["value"] = given["key"][..., : case.value_channels]
        packed = case.row_format is not None  # Packed values have no bytes of their own.
        given["value_cache"] = given["key_cache"][..., : None if packed else case.value_channels]
    return Batch(
        **given,
        num_actual_tokens=case.tokens,
        max_query_len=case.max_query_len,
        max_seq_len=case.max_seq_len,
        page_size=case.page_size,
        attn_type=case.attn_type,
        causal=case.causal,
        scale=case.softmax_scale,
        layout=layout,
    )
