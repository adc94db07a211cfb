"""Make a backend's metadata builder and call it, with the model runner's own code if that can be.

Both classes here take a step as the fields of `CommonAttentionMetadata`, with a table of pages.
"""

import dataclasses
import inspect
from types import SimpleNamespace
from typing import Any

import torch

from kvgate.engines.vllm.layers import Layer
from kvgate.engines.vllm.startup import VLLM

# `build_attn_metadata` has other names for these fields.
_RENAMED = {"query_start_loc": "query_start_loc_gpu", "num_actual_tokens": "num_tokens"}


def known_fields() -> set[str]:
    return {x.name for x in dataclasses.fields(VLLM.lookup("CommonAttentionMetadata"))}


class RunnersOwn:
    """vLLM's `AttentionGroup` and `build_attn_metadata`, which also split pages into blocks."""

    def __init__(self, built: Layer, spec: Any, block_size: int, columns: int) -> None:
        self._name = built.attention.layer_name
        self._group = VLLM.module("v1.worker.utils").AttentionGroup(
            built.attention.attn_backend, [self._name], spec, 0
        )
        cache_group = SimpleNamespace(max_num_blocks_per_req=lambda config: columns)
        self._cache_config = SimpleNamespace(kv_cache_groups=[cache_group])
        self._group.create_metadata_builders(
            built.config, VLLM.device, block_size, kv_cache_group=cache_group
        )
        self.builder = self._group.get_metadata_builder()

    def build(self, fields: dict[str, Any], for_capture: bool = False) -> Any:
        encoder = {name: x for name, x in fields.items() if name.startswith("encoder_")}
        build = VLLM.module("v1.worker.gpu.attn_utils").build_attn_metadata
        renamed = {_RENAMED.get(name, name): x for name, x in fields.items()}
        by_layer = build(
            attn_groups=[[self._group]],
            block_tables=[fields["block_table_tensor"]],
            slot_mappings=fields["slot_mapping"][None],
            kv_cache_config=self._cache_config,
            for_cudagraph_capture=for_capture,
            model_specific_attn_metadata=SimpleNamespace(
                get_extra_common_attn_kwargs=lambda group, requests: dict(encoder),
                get_extra_attn_kwargs=lambda builder, requests: {},
            ),
            **{
                name: renamed[name] for name in inspect.signature(build).parameters & renamed.keys()
            },
        )
        return by_layer[self._name]


class ForOlderReleases:
    """Does the same before vLLM 0.35, whose runners keep that code among their own methods."""

    def __init__(self, built: Layer, spec: Any, block_size: int, columns: int) -> None:
        self._within_a_page = torch.arange(spec.block_size // block_size, device=VLLM.device)
        shape = built.config.scheduler_config.max_num_seqs, columns * len(self._within_a_page)
        self._blocks = torch.zeros(shape, dtype=torch.int32, device=VLLM.device)
        builder_class, options = built.attention.attn_backend.get_builder_cls(), {}
        if getattr(builder_class, "requires_block_table_width", False):
            options["block_table_width"] = shape[1]
        spec, names = spec.copy_with_new_block_size(block_size), [built.attention.layer_name]
        self.builder = builder_class(spec, names, built.config, VLLM.device, **options)

    def build(self, fields: dict[str, Any], for_capture: bool = False) -> Any:
        pages = fields["block_table_tensor"]
        blocks = self._blocks[: len(pages)]  # A graph reads each step's table at one address.
        blocks.copy_((pages[..., None] * len(self._within_a_page) + self._within_a_page).flatten(1))
        known = {name: fields[name] for name in known_fields() & fields.keys()}
        common = VLLM.lookup("CommonAttentionMetadata")(**known | {"block_table_tensor": blocks})
        if for_capture:
            return self.builder.build_for_cudagraph_capture(common)
        return self.builder.build(0, common)
