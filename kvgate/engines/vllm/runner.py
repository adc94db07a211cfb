"""What vLLM's model runner does for one layer: keep its cache, and describe each step."""

import dataclasses
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kvgate.engines.vllm import cache, layers
from kvgate.engines.vllm.layers import Capacity, Selection, Weights
from kvgate.engines.vllm.startup import Vllm
from kvgate.properties.inputs.generated import power_of_two
from kvgate.properties.inputs.given import caches_of
from kvgate.properties.spec.batch import Batch
from kvgate.properties.spec.unchecked import UncheckedCase
from kvgate.reference.cache import bits

_TABLE_ALIGNMENT = 128  # tokens, to a multiple of which vLLM pads each row of its block table
_HUGE = 2**27  # elements; of a larger cache, only the pages that a step names are copied


def table_columns(b: Batch) -> int:
    step = _TABLE_ALIGNMENT // math.gcd(_TABLE_ALIGNMENT, b.page_size)
    return math.ceil(b.block_table.shape[1] / step) * step


class Runner:
    """The gate's pages are copied into vLLM's own cache before each call, and back after it."""

    def __init__(
        self,
        vllm: Vllm,
        selection: Selection,
        layer: UncheckedCase,
        weights: Weights,
        capacity: Capacity,
        forced: bool,
    ) -> None:
        self._vllm, self._layer = vllm, layer
        made = layers.make(vllm, selection, layer, weights, capacity, forced)
        self._config, self._attention = made.config, made.attention
        self._name, self._parts = made.attention.layer_name, dict[str, Tensor]()
        with layers.configured(vllm, made.config):
            _finish_loading(made.attention, getattr(torch, layer.dtype))
            spec, impl = cache.spec_of(vllm, made, layer), made.attention.impl
            if layer.paged:
                tensor, self._parts = cache.allocate(vllm, made, layer, spec, capacity.pages)
                _bind(made.attention, tensor)
                # In some releases a server's warm-up sets every token's scale to one.
                if layer.scaling == "token_head" and hasattr(impl, "_ensure_scale_caches"):
                    impl._ensure_scale_caches(tensor)
            builder = made.attention.attn_backend.get_builder_cls()
            self._builder = builder(spec, [self._name], made.config, vllm.device)
        backend = made.attention.attn_backend
        self._writes_apart = not layer.latent and not getattr(
            backend, "forward_includes_kv_cache_update", True
        )

    def update_cache(self, b: Batch) -> None:
        """With no metadata a layer only writes, unless its backend writes while it attends."""
        with self._pages_of(b, copy_back=True):
            self._call(
                b, b.key, b.value, None if self._writes_apart else self._metadata(b), writes=True
            )

    def forward(self, b: Batch) -> Tensor:
        with self._pages_of(b, copy_back=self._writes_apart):
            output = self._call(b, *_as_cached(b), self._metadata(b), writes=not self._writes_apart)
        return output.view(len(output), self._layer.heads, -1)

    @contextmanager
    def _pages_of(self, b: Batch, copy_back: bool) -> Iterator[None]:
        pages: Any = slice(None)
        if b.key_cache.numel() > _HUGE:
            pages = torch.cat([b.block_table.flatten(), b.block_table.new_zeros(1)]).unique().long()
        pairs = [(bits(own), bits(getattr(b, name))) for name, own in self._parts.items()]
        for own, theirs in pairs:
            own[pages] = theirs[pages]
        with layers.configured(self._vllm, self._config):
            yield
        for own, theirs in pairs if copy_back else ():
            theirs[pages] = own[pages]

    def _call(
        self, b: Batch, key: Tensor | None, value: Tensor | None, metadata: Any, writes: bool
    ) -> Tensor:
        self._load_scales(b)
        if b.shares_cache and not (self._layer.latent or self._vllm.shared_layers_have_kv):
            key = value = None
        context = self._vllm.module("forward_context")
        mapping = b.slot_mapping
        if self._writes_apart and key is not None:  # such a write gets a slot for each padding row
            mapping = torch.nn.functional.pad(mapping, (0, len(key) - len(mapping)), value=-1)
        slots = {"slot_mapping": {self._name: mapping} if writes else {}}
        if "slot_mapping" not in context.ForwardContext.__dataclass_fields__:
            slots = {}
        with context.set_forward_context({self._name: metadata}, self._config, **slots):
            if self._layer.latent:
                assert key is not None
                rank, shape = self._layer.value_channels, (len(key), b.output[0].numel())
                return self._attention(
                    b.query.clone(), key[:, 0, :rank], key[..., rank:], output_shape=shape
                )
            if key is None or value is None or b.attn_type == "encoder_decoder":
                return self._attention(
                    *(x if x is None else x.flatten(1).clone() for x in (b.query, key, value))
                )
            # As in most models, the three are slices of one projection.
            rows = [x.flatten(1) for x in (b.query, key, value)]
            return self._attention(*torch.cat(rows, 1).split([x.shape[1] for x in rows], 1))

    def _load_scales(self, b: Batch) -> None:
        """As a checkpoint gives them. vLLM loads none for any other kind of cache."""
        if not self._layer.fp8 or self._layer.scaling == "token_head":
            return
        peak = float(b.query[: b.num_actual_tokens].abs().max())
        uncalibrated = bool((b.k_scale == 1).all()) and 1 <= peak <= 64
        q_scale = b.k_scale.new_tensor(1.0 if uncalibrated else power_of_two(peak or 1.0) / 64)
        for name, scale in (("q", q_scale), ("k", b.k_scale), ("v", b.v_scale)):
            setattr(self._attention, f"_{name}_scale", scale.clone())
            setattr(self._attention, f"_{name}_scale_float", float(scale.max()))
            setattr(self._attention, f"_{name}_scale_cpu", scale.cpu().clone())

    def _metadata(self, b: Batch) -> Any:
        """vLLM schedules no request that has no query, so those are left out."""
        queries = b.query_start_loc.diff()
        live = queries > 0
        starts = torch.cat([b.query_start_loc[:1], b.query_start_loc[1:][live]])
        queries, keys = queries[live], b.seq_lens[live]
        table = b.block_table.new_zeros(len(keys), table_columns(b))
        table[:, : b.block_table.shape[1]] = b.block_table[live]
        fields: dict[str, Any] = {"causal": b.causal}
        if b.attn_type == "encoder_decoder":  # a request's own tokens are not the keys
            fields |= {"encoder_seq_lens": keys, "encoder_seq_lens_cpu": keys.cpu().numpy()}
            keys = queries + (1 if b.key is None else 0)
        if b.prefix_ranges is not None:
            ranges = enumerate(b.prefix_ranges[live].tolist())
            fields["mm_req_doc_ranges"] = {
                seq: [(start, end - 1) for start, end in own if end > start] for seq, own in ranges
            }
        computed = (keys - queries).cpu()
        fields |= dict.fromkeys(
            ("seq_lens_cpu", "_seq_lens_cpu", "seq_lens_cpu_upper_bound"), keys.cpu()
        )
        fields |= dict.fromkeys(("num_computed_tokens_cpu", "_num_computed_tokens_cpu"), computed)
        fields |= {
            "query_start_loc": starts,
            "query_start_loc_cpu": starts.cpu(),
            "seq_lens": keys,
            "num_reqs": len(keys),
            "num_actual_tokens": b.num_actual_tokens,
            "max_query_len": b.max_query_len,
            "max_seq_len": int(keys.max()),
            "block_table_tensor": table,
            "slot_mapping": b.slot_mapping[: b.num_actual_tokens],
            "is_prefilling": queries.cpu() > 1,
        }
        common = self._vllm.find("CommonAttentionMetadata")
        known = {field.name for field in dataclasses.fields(common)}
        metadata = self._builder.build(0, common(**{n: x for n, x in fields.items() if n in known}))
        if b.prefix_ranges is not None and "mm_req_doc_ranges" not in known:
            _set_ranges(metadata, fields["mm_req_doc_ranges"], b.prefix_ranges[live])
        return metadata


def _set_ranges(
    metadata: Any, by_request: dict[int, list[tuple[int, int]]], ranges: Tensor
) -> None:
    """In older releases the model runner adds these to the metadata, once it is built."""
    metadata.mm_prefix_range = by_request
    if "mm_prefix_range_tensor" in vars(metadata):
        metadata.mm_prefix_range_tensor = (ranges - ranges.new_tensor([0, 1])).clamp(min=0)


def _finish_loading(attention: Any, dtype: torch.dtype) -> None:
    finish = attention.process_weights_after_loading
    if inspect.signature(finish).parameters:
        finish(dtype)
    else:
        finish()


def _bind(attention: Any, tensor: Tensor) -> None:
    if hasattr(attention, "bind_kv_cache"):
        attention.bind_kv_cache(tensor)
    else:  # older releases hold a list, with one cache for each stage of a pipeline
        attention.kv_cache = [tensor] if isinstance(attention.kv_cache, list) else tensor


def _as_cached(b: Batch) -> tuple[Tensor | None, Tensor | None]:
    """This step's keys and values as a quantised cache now holds them.

    A backend may read them from either place, and so both must give the oracle's answer.
    """
    if b.key is None or b.value is None or b.key_cache.element_size() > 1 or b.shares_cache:
        return b.key, b.value
    rows = (b.slot_mapping >= 0).nonzero()[:, 0]
    key, value = b.key.clone(), b.value.clone()
    for new, held in zip((key, value), caches_of(b), strict=True):
        new[rows] = held.read(b.slot_mapping[rows]).to(new.dtype)
    return key, value
