"""A case built into a batch, with poison wherever a kernel has no business reading."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgate.core.batch import Batch
from kvgate.core.case import Case
from kvgate.properties import strides
from kvgate.properties.buffers import Buffer, View, laid_out
from kvgate.properties.inputs import Inputs, largest_stored, storable
from kvgate.properties.placement import place
from kvgate.properties.rng import Stream
from kvgate.reference import fp8
from kvgate.reference.cache import Cache
from kvgate.reference.layouts import Part

PARTS: tuple[Part, Part] = ("key", "value")
OUTPUT_POISON = -29952.0  # exact in every dtype, and larger than any right answer
_VALUE_POISON = 1024.0


class Fixture:
    def __init__(self, case: Case, inputs: Inputs, layout: str, device: str) -> None:
        self.case, self.inputs, self.device = case, inputs, device
        self.placement = place(case)
        self.buffers: list[Buffer] = []
        self.tensors: dict[str, Tensor] = {}
        self.caches: dict[Part, Cache] = {}
        # The scales as the backend gets them, rounded to fp32.
        self.scales = {
            part: torch.tensor(scale).item()
            for part, scale in zip(PARTS, (case.k_scale, case.v_scale), strict=True)
        }
        self._add_activations()
        if case.paged:
            self._add_caches(layout)
        else:
            for part in PARTS:
                self._add(f"{part}_cache", torch.empty(0, dtype=getattr(torch, case.dtype)), 0)
        self._add_metadata()
        self.batch = self._batch()

    def _allocate(
        self, views: dict[str, View], fill: Tensor, spans: list[tuple[int, int]] | None = None
    ) -> None:
        self.buffers.append(Buffer(views, fill, self.device, spans))
        self.tensors |= self.buffers[-1].tensors

    def _spaced(
        self, allocations: list[strides.Allocation], axes: dict[str, int]
    ) -> list[tuple[strides.Allocation, list[tuple[int, int]] | None]]:
        for hazard in axes.keys() & self.case.hazards:
            return [strides.flung(allocations, axes[hazard])]
        return [(views, None) for views in allocations]

    def _add(self, name: str, content: Tensor, fill: float, gap: int = 0) -> None:
        view = laid_out(tuple(content.shape), gap=gap)
        self._allocate({name: view}, torch.tensor(fill, dtype=content.dtype))
        self.tensors[name].copy_(content)

    def _poison(self, region: str, part: Part) -> float:
        """A key of 0 gets a fair weight if it is read, and then its large value shows."""
        if f"nan_{region}" in self.case.hazards:
            return torch.nan
        largest = largest_stored(self.case, self.scales[part])
        if part == "value":
            # Padding differs from the cache's poison, so that writing it there shows.
            sign = -1 if region == "padding" else 1
            return sign * min(storable(_VALUE_POISON, self.scales[part]), largest)
        return largest if "loud_keys" in self.case.hazards else 0.0

    def _add_activations(self) -> None:
        case, dtype = self.case, getattr(torch, self.case.dtype)
        # Where each sequence starts in key and value. A decoder's rows match its queries.
        counts = [n if case.attn_type == "encoder_decoder" else q for q, n in case.seqs]
        self.first_rows = [0, *accumulate(0 if case.cached else count for count in counts)]
        rows = 0 if case.cached else self.first_rows[-1] + case.padding
        *sources, output = strides.activations(case, rows)
        axes = {"far_tokens": 0, "far_heads": 1}
        for views, spans in [*self._spaced(sources, axes), *self._spaced([output], axes)]:
            if "output" in views:
                fill = torch.nan if "nan_output" in case.hazards else OUTPUT_POISON
            else:
                fill = self._poison("padding", "key" if [*views] == ["key"] else "value")
            self._allocate(views, torch.tensor(fill, dtype=dtype), spans)
        self.tensors["query"][: case.tokens] = torch.cat([s.query for s in self.inputs.sequences])

        self.slot_mapping = torch.full((rows,), -1)
        self.new = {
            part: torch.full(
                (rows, case.kv_heads, case.head_size), self._poison("padding", part), dtype=dtype
            )
            for part in PARTS
        }
        for seq, sequence in enumerate(self.inputs.sequences):
            context, first = case.context(seq), self.first_rows[seq]
            at = slice(first, first + len(sequence.key) - context)
            self.new["key"][at], self.new["value"][at] = (
                sequence.key[context:],
                sequence.value[context:],
            )
            # Encoder layers get slots too, as in an engine: a write must know to leave them alone.
            slots = self.placement.slots[seq][context:] if case.paged else np.arange(first, at.stop)
            self.slot_mapping[at] = torch.from_numpy(slots)
        if "skipped_slots" in case.hazards:
            self.slot_mapping[Stream(case.seed, "skipped").integers(3, rows) == 0] = -1
        if "short_slot_mapping" in case.hazards:
            self.slot_mapping = self.slot_mapping[: self.first_rows[-1]]
        if not case.cached:
            for part in PARTS:
                self.tensors[part].copy_(self.new[part])

    def _add_caches(self, layout: str) -> None:
        case, placement, dtype = self.case, self.placement, getattr(torch, self.case.cache_dtype)

        def code(region: str, part: Part) -> Tensor:
            return fp8.quantize(torch.tensor(self._poison(region, part)), dtype, self.scales[part])

        axes = {"far_slots": 1, "far_heads": 2} if layout == "nhd" else {}
        for views, spans in self._spaced(strides.caches(case, placement, layout), axes):
            # Between K and V the gaps take the smaller poison, which is in range for both.
            parts = [part for part in PARTS if f"{part}_cache" in views]
            fill = min(
                (code("padding", part) for part in parts), key=lambda x: abs(float(x.float()))
            )
            self._allocate(views, fill, spans or self._spans(views))
        row = case.kv_heads, case.head_size
        for part in PARTS:
            cache = Cache.of(self.tensors[f"{part}_cache"], part, self.scales[part], layout)
            self.caches[part] = cache
            # Until they are written, this step's slots are part of the tail.
            fresh = [slots[case.context(seq) :] for seq, slots in enumerate(placement.slots)]
            for region, slots in [*placement.unowned.items(), ("tail", np.concatenate(fresh))]:
                codes = code(region, part).to(self.device).expand(len(slots), *row)
                cache.store(torch.from_numpy(slots).to(self.device), codes)
            old = [
                (slots[: case.context(seq)], getattr(sequence, part)[: case.context(seq)])
                for seq, (slots, sequence) in enumerate(
                    zip(placement.slots, self.inputs.sequences, strict=True)
                )
            ]
            where = torch.from_numpy(np.concatenate([slots for slots, _ in old]))
            codes = fp8.quantize(
                torch.cat([rows for _, rows in old])[where >= 0], dtype, cache.scale
            )
            cache.store(where[where >= 0].to(self.device), codes.to(self.device))

    def _spans(self, views: dict[str, View]) -> list[tuple[int, int]] | None:
        """The parts of a huge pool that hold its present pages."""
        present, stride = self.placement.present, next(iter(views.values())).strides[0]
        if len(present) == self.placement.pool:
            return None
        extent = max(view._replace(shape=(1, *view.shape[1:])).end for view in views.values())
        if stride > 2 * extent:
            return [(page * stride, page * stride + extent) for page in present.tolist()]
        return [(0, extent), (int(present[1]) * stride, int(present[-1]) * stride + extent)]

    def _add_metadata(self) -> None:
        case, options, spare = self.case, self.inputs.options, self.placement.spare_page
        # Reading past a table finds a valid page of poison; past anything else, a harmless value.
        for name, content in metadata(case, self.placement.table).items():
            gap = 3 * (name == "block_table" and "strided_table" in case.hazards)
            self._add(name, content, spare if name in ("block_table", "kv_indices") else 0, gap)
        self._add("slot_mapping", self.slot_mapping, spare * case.page_size)
        idle = "idle_scales" in case.hazards and not case.fp8
        self._add("k_scale", torch.tensor(0.37 if idle else case.k_scale), 7.0)
        self._add("v_scale", torch.tensor(2.9 if idle else case.v_scale), 7.0)
        for name in ("alibi_slopes", "sinks"):
            if getattr(options, name) is not None:
                self._add(name, getattr(options, name), 7.0)

    def _batch(self) -> Batch:
        case = self.case
        # The backend gets views of its own, so that reshaping one in place cannot fool the checks.
        tensors: dict[str, Any] = dict.fromkeys(("key", "value", "alibi_slopes", "sinks"))
        tensors |= {name: tensor.detach() for name, tensor in self.tensors.items()}
        return Batch(
            **tensors,
            num_actual_tokens=case.tokens,
            max_query_len=case.max_query_len,
            max_seq_len=case.max_seq_len,
            page_size=case.page_size,
            attn_type=case.attn_type,
            causal=case.causal,
            scale=case.softmax_scale,
            window=case.window,
            softcap=case.softcap,
        )


def metadata(case: Case, table: np.ndarray) -> dict[str, Tensor]:
    """The lengths and both forms of the table."""
    pages = [case.pages(seq) for seq in range(len(case.seqs))]
    lists = {
        "block_table": table,
        "query_start_loc": [0, *accumulate(queries for queries, _ in case.seqs)],
        "seq_lens": [keys for _, keys in case.seqs],
        "kv_indptr": [0, *accumulate(pages)],
        "kv_indices": np.concatenate(
            [row[:count] for row, count in zip(table, pages, strict=True)]
        ),
        "kv_last_page_lens": [
            keys - (count - 1) * case.page_size if count else 0
            for (_, keys), count in zip(case.seqs, pages, strict=True)
        ],
    }
    return {name: torch.from_numpy(np.array(x, dtype=np.int32)) for name, x in lists.items()}
