"""Do for one layer what vLLM's model runner does: keep its cache, and call it once a step."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kvgate.core.errors import is_users
from kvgate.engines.steps import one_projection
from kvgate.engines.vllm import cache, layers, mla, scheduler
from kvgate.engines.vllm.layers import Capacity, Selection, Weights
from kvgate.engines.vllm.metadata import MetadataBuilder
from kvgate.engines.vllm.startup import VLLM
from kvgate.properties.formats.codec import power_of_two
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case


class Runner:
    def __init__(
        self,
        selection: Selection,
        layer: Case,
        weights: Weights,
        capacity: Capacity,
        forced: bool,
    ) -> None:
        self._layer = layer
        built = layers.make(selection, layer, weights, capacity, forced)
        self._config, self._attention = built.config, built.attention
        self._lists = built.lists
        self.cache: cache.EngineCache | None = None
        with layers.as_a_worker(self._config):
            _finish_loading(built.attention, getattr(torch, layer.dtype))
            spec, impl = cache.spec_of(built, layer), built.attention.impl
            if layer.paged:
                self.cache = cache.EngineCache(built, layer, spec, capacity.pages)
                _bind(built.attention, self.cache.tensor)
                # In some releases a server's warm-up sets every token's scale to one.
                if layer.scaling == "token_head" and hasattr(impl, "_ensure_scale_caches"):
                    impl._ensure_scale_caches(self.cache.tensor)
            block_size = self.cache.block_size if self.cache else layer.page_size
            self._builder = MetadataBuilder(built, layer, spec, block_size, capacity.graphs)

    def step(self, batch: Batch, page_layout: str | None) -> Tensor:
        """Call the layer, which writes and attends. Returns its output in the gate's order."""
        requests, device = self._builder.in_order(scheduler.requests_of(batch)), VLLM.device
        padding = range(batch.num_actual_tokens, len(batch.query))
        rows = scheduler.row_indices([*(each.query_rows for each in requests), padding], device)
        slots = batch.slot_mapping.new_full((len(rows),), -1)
        if batch.attn_type == "encoder_decoder":
            # An encoder's output is not padded, and vLLM's builder finds the slots for it.
            key_rows = scheduler.row_indices((each.key_rows for each in requests), device)
        else:
            key_rows, tokens = rows, batch.num_actual_tokens
            slots[:tokens] = batch.slot_mapping[rows[:tokens]]
        key, value = (None if x is None else x[key_rows] for x in (batch.key, batch.value))

        if self._lists is not None and batch.topk_indices is not None:
            self._lists[: len(rows)] = batch.topk_indices[rows]
        self._load_scales(batch)
        layers.set_value_size(self._attention.attn_backend, self._layer)
        pages = self.cache.holding_pages(batch, page_layout) if self.cache else nullcontext()
        with pages, layers.as_a_worker(self._config), tensors_on_the_posed_gpu():
            metadata = self._builder.build(batch, requests, slots)
            with self._forward_context(metadata, slots):
                output = self._call(batch.query[rows], key, value)
        return output.view(len(rows), self._layer.heads, -1)[rows.argsort()]

    def _forward_context(self, metadata: Any, slots: Tensor) -> Any:
        context, name = VLLM.module("forward_context"), self._attention.layer_name
        options = {}
        if "slot_mapping" in context.ForwardContext.__dataclass_fields__:
            options["slot_mapping"] = {name: slots}
        return context.set_forward_context({name: metadata}, self._config, **options)

    def _call(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> Tensor:
        layer = self._layer
        if layer.latent:
            assert key is not None
            return mla.call(self._attention, layer, query, key)
        if layer.shares_cache and not VLLM.is_before(0, 30):  # older models pass an unused K and V
            key = value = None
        if key is None or value is None or layer.attn_type == "encoder_decoder":
            return self._attention(*(x if x is None else x.flatten(1) for x in (query, key, value)))
        return self._attention(*one_projection(query, key, value))

    def _load_scales(self, b: Batch) -> None:
        """Set the layer's fp8 scales as a checkpoint would. vLLM loads none for other caches."""
        if not self._layer.fp8 or self._layer.scaling == "token_head":
            return
        peak = float(b.query[: b.num_actual_tokens].abs().max())
        uncalibrated = bool((b.k_scale == 1).all()) and 1 <= peak <= 64
        q_scale = b.k_scale.new_tensor(1.0 if uncalibrated else power_of_two(peak or 1.0) / 64)
        for name, scale in (("q", q_scale), ("k", b.k_scale), ("v", b.v_scale)):
            setattr(self._attention, f"_{name}_scale", scale.clone())
            setattr(self._attention, f"_{name}_scale_float", float(scale.max()))
            setattr(self._attention, f"_{name}_scale_cpu", scale.cpu().clone())


def tensors_on_the_posed_gpu() -> AbstractContextManager[object]:
    """On a posed GPU, make `Tensor.is_cuda` true for vLLM's and a plugin's code.

    A backend may leave its own kernel for a fallback when a tensor is not on a GPU, and that
    kernel would then pass without having run. torch, Triton and kvgate still learn the truth.
    `is_cpu` is false only for vLLM's launchers, since its other code also has tensors on the host.
    """
    if not VLLM.posed:
        return nullcontext()
    return mock.patch.multiple(
        torch.Tensor,
        is_cuda=property(lambda tensor: is_users(sys._getframe(1))),
        is_cpu=property(lambda tensor: not _is_a_launcher(sys._getframe(1))),
    )


def _is_a_launcher(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("vllm.v1.attention.ops.")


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
