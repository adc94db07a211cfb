"""What a backend reads from SGLang's model runner, for a model of one attention layer."""

from types import SimpleNamespace

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.kv_cache_dtype import TORCH_DTYPE_TO_KV_CACHE_STR
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from transformers import PretrainedConfig

from kvgate.engines.sglang import flags
from kvgate.engines.sglang.layer import LayerConfig, make_layer
from kvgate.engines.sglang.pools import Room, has_window_pool, make_pool_and_allocator


class Runner:
    """One process, one GPU, and no speculative decoding. Making one puts its flags in force."""

    gpu_id = 0
    is_draft_worker = False
    use_mla_backend = False
    init_new_workspace = False
    spec_algorithm = SpeculativeAlgorithm.NONE

    def __init__(self, backend_name: str | None, config: LayerConfig, room: Room) -> None:
        self.config, self.room = config, room
        self.server_args = flags.server_args(backend_name, config.variant, config.page_size)
        self.publish_flags()
        self.prefill_attention_backend_str = self.decode_attention_backend_str = backend_name
        self.device, self.dtype, self.page_size = config.device, config.dtype, config.page_size
        self.kv_cache_dtype, self.kv_cache_dtype_str = config.cache_dtype, "auto"
        if config.cache_dtype != config.dtype:
            self.kv_cache_dtype_str = TORCH_DTYPE_TO_KV_CACHE_STR[config.cache_dtype]

        self.model = make_layer(config)
        self.model_config = _model_config(config, room.columns * config.page_size)
        self.is_hybrid_swa = has_window_pool(config)
        self.attention_chunk_size = config.chunk
        # A model without a window has its chunk here.
        self.sliding_window_size = config.chunk or config.sliding_window_size

        self.max_running_requests = room.requests
        self.req_to_token_pool = ReqToTokenPool(
            size=room.requests,
            row_width=room.columns * config.page_size,
            device=config.device,
            enable_memory_saver=False,
        )
        pool, allocator = make_pool_and_allocator(config, room)
        self.token_to_kv_pool, self.token_to_kv_pool_allocator = pool, allocator
        self.runner_ids = RunnerIds(
            req_to_token=self.req_to_token_pool.req_to_token,
            token_to_kv_pool_allocator=allocator,
            token_to_kv_pool=pool,
            page_size=config.page_size,
            device=config.device,
            is_draft_worker=False,
        )

    def publish_flags(self) -> None:
        """SGLang keeps them in a global, which another runner may have set since."""
        get_context().set_server_args(self.server_args)

    def chose(self, part: object) -> bool:
        """Whether this is a part that would be different for another kind of model."""
        parts = self, self.model_config, self.model_config.hf_config, self.token_to_kv_pool
        return any(part is each for each in parts)

    def decode_num_tokens_per_req(self) -> int:
        return 1

    def tensor(self, values: object, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


def _model_config(config: LayerConfig, context_len: int) -> SimpleNamespace:
    hf_config = PretrainedConfig(
        architectures=["KvgateModel"],
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_size,
    )
    return SimpleNamespace(
        hf_config=hf_config,
        hf_text_config=hf_config,
        attention_arch=AttentionArch.MHA,
        dtype=config.dtype,
        context_len=context_len,
        num_attention_heads=config.heads,
        head_dim=config.head_size,
        v_head_dim=config.value_size,
        swa_v_head_dim=config.value_size,
        is_encoder_decoder=config.cross_attention,
        is_multimodal=False,
        is_hybrid_swa=has_window_pool(config),
        is_local_attention_model=config.chunk is not None,
        attention_chunk_size=config.chunk,
        sliding_window_size=config.window,
        linear_attn_registry_result=None,
        get_max_num_attention_heads=lambda: config.heads,
        get_num_attention_heads=lambda tp_size: config.heads,
        get_num_kv_heads=lambda tp_size, dcp_size=1: config.kv_heads,
    )
