"""Stand in for SGLang's model runner, for a model that has one attention layer."""

from types import SimpleNamespace

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.kv_cache_dtype import TORCH_DTYPE_TO_KV_CACHE_STR
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from transformers import PretrainedConfig

from kvgate.engines.sglang import flags
from kvgate.engines.sglang.layer import make_layer, sliding_window_size
from kvgate.engines.sglang.pools import PoolSizes, has_window_pool, make_pool_and_allocator
from kvgate.engines.sglang.startup import SGLANG
from kvgate.properties.ops.attention.case import Case


class Runner:
    """A runner for one GPU without speculative decoding. Making it also publishes its flags."""

    gpu_id = 0
    is_draft_worker = False
    hisparse_coordinator = lora_manager = None
    ngram_embedding_manager = SimpleNamespace(enabled=False)
    init_new_workspace = False
    spec_algorithm = SpeculativeAlgorithm.NONE

    def __init__(self, backend_name: str | None, config: Case, sizes: PoolSizes) -> None:
        self.config, self.sizes = config, sizes
        self.server_args = flags.server_args(backend_name, config.variant, config.page_size)
        self.publish_flags()
        self.prefill_attention_backend_str = self.decode_attention_backend_str = backend_name
        self.device, self.page_size = SGLANG.device.type, config.page_size
        self.dtype = getattr(torch, config.dtype)
        self.kv_cache_dtype, self.kv_cache_dtype_str = getattr(torch, config.cache_dtype), "auto"
        if config.quantized:
            self.kv_cache_dtype_str = TORCH_DTYPE_TO_KV_CACHE_STR[self.kv_cache_dtype]

        self.model, self.use_mla_backend = make_layer(config), config.latent
        self.model_config = _model_config(config, sizes.columns * config.page_size)
        self.is_hybrid_swa = has_window_pool(config)
        self.attention_chunk_size = config.chunk
        # SGLang keeps a chunk's size in this attribute if the model has no window.
        self.sliding_window_size = config.chunk or sliding_window_size(config)

        self.max_running_requests = sizes.requests
        self.req_to_token_pool = ReqToTokenPool(
            size=sizes.requests,
            row_width=sizes.columns * config.page_size,
            device=self.device,
            enable_memory_saver=False,
        )
        pool, allocator = make_pool_and_allocator(config, sizes)
        self.token_to_kv_pool, self.token_to_kv_pool_allocator = pool, allocator
        self.runner_ids = RunnerIds(
            req_to_token=self.req_to_token_pool.req_to_token,
            token_to_kv_pool_allocator=allocator,
            token_to_kv_pool=pool,
            page_size=config.page_size,
            device=self.device,
            is_draft_worker=False,
        )

    def publish_flags(self) -> None:
        """Put this runner's flags in SGLang's global, which another runner may have set."""
        get_context().set_server_args(self.server_args)
        get_parallel().override_permanently(attn_dcp_rank=0)

    def depends_on_model(self, part: object) -> bool:
        """Return whether `part` is an object that other kinds of model build differently."""
        parts = self, self.model_config, self.model_config.hf_config, self.token_to_kv_pool
        return any(part is each for each in parts)

    def decode_num_tokens_per_req(self) -> int:
        return 1

    def tensor(self, values: object, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


def _model_config(config: Case, context_len: int) -> SimpleNamespace:
    hf_config = PretrainedConfig(
        architectures=["KvgateModel"],
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_size,
        indexer_compress_ratio=1,  # as in QSA's pool
    )
    latent = {}
    if config.latent:
        rank, rotary = config.value_channels, config.head_size - config.value_channels
        latent = {"kv_lora_rank": rank, "qk_nope_head_dim": rank, "qk_rope_head_dim": rotary}
    if config.latent and config.topk:  # SGLang knows a sparse model by its architecture.
        hf_config.update({"architectures": ["DeepseekV32ForCausalLM"], "index_topk": config.topk})
    return SimpleNamespace(
        **latent,
        scaling=config.softmax_scale,
        hf_config=hf_config,
        hf_text_config=hf_config,
        attention_arch=AttentionArch.MLA if config.latent else AttentionArch.MHA,
        dtype=getattr(torch, config.dtype),
        context_len=context_len,
        num_attention_heads=config.heads,
        head_dim=config.head_size,
        v_head_dim=config.value_channels,
        swa_v_head_dim=config.value_channels,
        is_encoder_decoder=config.attn_type == "encoder_decoder",
        is_multimodal=False,
        model_is_mrope=False,
        requires_mm_token_modalities=False,
        is_hybrid_swa=has_window_pool(config),
        is_local_attention_model=config.chunk is not None,
        attention_chunk_size=config.chunk,
        sliding_window_size=config.window,
        linear_attn_registry_result=None,
        get_max_num_attention_heads=lambda: config.heads,
        get_num_attention_heads=lambda tp_size: config.heads,
        get_num_kv_heads=lambda tp_size, dcp_size=1: config.kv_heads,
    )
