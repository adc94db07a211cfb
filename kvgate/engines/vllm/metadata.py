"""Call the backend's own metadata builder with the values that a server would give it."""

import math
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgate.engines.vllm import builders, scheduler
from kvgate.engines.vllm.layers import Layer
from kvgate.engines.vllm.scheduler import Request
from kvgate.engines.vllm.startup import VLLM
from kvgate.engines.vllm.variants import draft_tokens
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case

_TABLE_ALIGNMENT = 128  # vLLM pads a row of its block table to a multiple of this many tokens.
# A server keeps these on the device and refills them, so a CUDA graph reads their new contents.
_REFILLED = ("query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping", "positions")


def max_model_len(batch: Batch) -> int:
    """Return the least limit on a request's length under which a server could run this step."""
    longest = max(batch.max_seq_len, batch.max_query_len) + draft_tokens(batch.variant)
    tokens = max(batch.block_table.shape[1] * batch.page_size, longest)
    step = math.lcm(_TABLE_ALIGNMENT, batch.page_size)
    return math.ceil(tokens / step) * step


class MetadataBuilder:
    def __init__(self, built: Layer, layer: Case, spec: Any, block_size: int, graphs: bool) -> None:
        """The kernels see blocks of `block_size` tokens. `graphs` turns CUDA graphs on."""
        self._drafts = draft_tokens(layer.variant)
        # Older releases have a model runner that sorts and pads a step in another way.
        self._has_older_runner = VLLM.has_module("v1.worker.gpu_model_runner")
        self._max_model_len = built.config.model_config.max_model_len
        self._columns = self._max_model_len // layer.page_size
        builder_class = built.attention.attn_backend.get_builder_cls()
        self._captures_decodes = graphs and self._can_capture(builder_class, built.config, spec)
        if graphs:
            self._turn_graphs_on(built.config)
        kind = builders.ForOlderReleases if VLLM.is_before(0, 35) else builders.RunnersOwn
        self._maker = kind(built, spec, block_size, self._columns)

    def _can_capture(self, builder_class: Any, config: Any, spec: Any) -> bool:
        """Return whether a server would put this backend inside the graphs of its decodes."""
        support = builder_class.get_cudagraph_support(config, spec)
        needed = "UNIFORM_BATCH" if self._drafts else "UNIFORM_SINGLE_TOKEN_DECODE"
        return bool(support.value >= type(support)[needed].value)

    def _turn_graphs_on(self, config: Any) -> None:
        modes, compilation = VLLM.module("config").CUDAGraphMode, config.compilation_config
        compilation.cudagraph_mode = modes.PIECEWISE
        if self._captures_decodes:
            compilation.cudagraph_mode = modes.FULL_AND_PIECEWISE
        largest = config.scheduler_config.max_num_seqs * (1 + self._drafts)
        compilation.cudagraph_capture_sizes = list(range(1, largest + 1))
        compilation.max_cudagraph_capture_size = largest

    def in_order(self, requests: list[Request]) -> list[Request]:
        if self._has_older_runner:
            return scheduler.decodes_first(requests, self._maker.builder.reorder_batch_threshold)
        return scheduler.shortest_first(requests, self._drafts)

    def build(self, batch: Batch, requests: list[Request], slots: Tensor) -> Any:
        """Return the metadata that the layer is called with. `slots` includes the padding."""
        decode_length, padding = 1 + self._drafts, len(batch.query) - batch.num_actual_tokens
        only_decodes = all(x.queries == decode_length and not x.is_prefilling for x in requests)
        fits_a_graph = only_decodes and batch.attn_type == "decoder" and not padding % decode_length
        if self._captures_decodes and fits_a_graph:
            return self._replayed(batch, requests + [Request()] * (padding // decode_length), slots)
        if self._has_older_runner:
            slots = slots[: batch.num_actual_tokens]
        fields = self._fields(batch, requests, slots)
        metadata = self._maker.build(fields)
        if batch.prefix_ranges is not None and "mm_req_doc_ranges" not in builders.known_fields():
            ranges = batch.prefix_ranges[[request.seq for request in requests]]
            _set_ranges(metadata, fields["mm_req_doc_ranges"], ranges)
        return metadata

    def _replayed(self, batch: Batch, requests: list[Request], slots: Tensor) -> Any:
        """Return the metadata of a CUDA graph's capture, after this step has refilled it.

        A graph keeps the numbers and the addresses that it was captured with. The builder still
        runs for each step, but only what it writes to those addresses reaches the kernels.
        """
        dummies = [Request(queries=1 + self._drafts)] * len(requests)
        at_capture = self._fields(batch, dummies, torch.full_like(slots, -1))
        at_capture["block_table_tensor"].zero_()
        at_capture["max_seq_len"] = self._max_model_len
        captured = self._maker.build(at_capture, for_capture=True)

        fields = self._fields(batch, requests, slots)
        fields["num_actual_tokens"] = len(batch.query)  # in a graph, vLLM counts the padding too
        for name in _REFILLED:
            fields[name] = at_capture[name].copy_(fields[name])
        self._maker.build(fields)
        return captured

    def _fields(self, batch: Batch, requests: list[Request], slots: Tensor) -> dict[str, Any]:
        """Return the fields that `CommonAttentionMetadata` has in any known release."""

        def on_host(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32)

        def on_device(values: list[int]) -> Tensor:
            return on_host(values).to(VLLM.device)

        starts = [0, *accumulate(request.queries for request in requests)]
        lengths = [request.length for request in requests]
        computed = [request.computed for request in requests]
        bounds = [self._upper_bound(request) for request in requests]
        positions = [at for request in requests for at in range(request.computed, request.length)]
        positions += [0] * (len(batch.query) - len(positions))
        fields: dict[str, Any] = {
            "causal": batch.causal,
            "num_reqs": len(requests),
            "num_actual_tokens": starts[-1],
            "max_query_len": max(request.queries for request in requests),
            "max_seq_len": max(bounds),
            "query_start_loc": on_device(starts),
            "query_start_loc_cpu": on_host(starts),
            "seq_lens": on_device(lengths),
            "seq_lens_cpu": on_host(lengths),
            "_seq_lens_cpu": on_host(lengths),
            "seq_lens_cpu_upper_bound": on_host(bounds),
            "num_computed_tokens_cpu": on_host(computed),
            "_num_computed_tokens_cpu": on_host(computed),
            "is_prefilling": torch.tensor([request.is_prefilling for request in requests]),
            "req_idx": np.array([x.seq for x in requests if x.queries], dtype=np.intp),
            "positions": on_device(positions).long(),
            "block_table_tensor": self._block_table(batch, requests),
            "slot_mapping": slots,
        }
        if batch.attn_type == "encoder_decoder":
            encoder_lengths = [request.encoder_tokens for request in requests]
            fields["encoder_seq_lens"] = on_device(encoder_lengths)
            fields["encoder_seq_lens_cpu"] = np.array(encoder_lengths, dtype=np.int32)
        if batch.prefix_ranges is not None:
            fields["mm_req_doc_ranges"] = {
                index: list(request.prefix_ranges) for index, request in enumerate(requests)
            }
        return fields

    def _upper_bound(self, request: Request) -> int:
        """Return the length that the host believes a request has.

        The host does not wait to learn how many of the last step's drafts were rejected. It counts
        them all, and here none was accepted.
        """
        is_decode = request.computed > 0 and not request.is_prefilling
        return request.length + self._drafts if is_decode else request.length

    def _block_table(self, batch: Batch, requests: list[Request]) -> Tensor:
        """Return the table of pages. A request that only pads has page 0 throughout."""
        seqs = [request.seq for request in requests if request.queries]
        pages = batch.block_table.new_zeros(len(requests), self._columns)
        pages[: len(seqs), : batch.block_table.shape[1]] = batch.block_table[seqs]
        return pages


def _set_ranges(
    metadata: Any, by_request: dict[int, list[tuple[int, int]]], ranges: Tensor
) -> None:
    """Add the prefix ranges to the built metadata, as the model runner of older releases does."""
    metadata.mm_prefix_range = by_request
    if "mm_prefix_range_tensor" in vars(metadata):
        metadata.mm_prefix_range_tensor = (ranges - ranges.new_tensor([0, 1])).clamp(min=0)
