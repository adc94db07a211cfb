"""The set-up that the SGLang scripts share: a server with one attention layer and one request."""

from types import SimpleNamespace

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig, PhaseConfig
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from transformers import PretrainedConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE = 64  # the channels of the layer's one head
SLOTS = 1024  # the most tokens that a request may have


class Server:
    """An attention backend, and as much of a model runner as the backend reads.

    With `window_pool`, the layer is stored in a sliding-window pool beside the full pool. Each of
    the two then has only 16 slots, so that the slots are soon used again.
    """

    def __init__(self, name, window=None, chunk=None, dtype=torch.bfloat16, window_pool=False):
        eager = PhaseConfig(backend=Backend.DISABLED)
        graphs = CudaGraphConfig(decode=eager, prefill=eager)
        arguments = {"chunked_prefill_size": -1, "cuda_graph_config": graphs}
        get_context().override_server_args(**arguments).install()
        self.requests = ReqToTokenPool(1, SLOTS, DEVICE, False)
        if window_pool:
            self.pool = SWAKVPool(16, 16, 1, dtype, 1, SIZE, [0], [1], DEVICE)
            self.allocator = SWATokenToKVPoolAllocator(16, 16, 1, dtype, DEVICE, self.pool, False)
        else:
            self.pool = MHATokenToKVPool(SLOTS, 1, dtype, 1, SIZE, 1, DEVICE, False)
            self.allocator = TokenToKVPoolAllocator(SLOTS, dtype, DEVICE, self.pool, False)
        model_config = SimpleNamespace(
            hf_config=PretrainedConfig(architectures=["OneLayer"]),
            attention_arch=AttentionArch.MHA,
            head_dim=SIZE,
            v_head_dim=SIZE,
            swa_v_head_dim=SIZE,
            is_encoder_decoder=False,
            linear_attn_registry_result=None,
            get_max_num_attention_heads=lambda: 1,
            get_num_kv_heads=lambda *_: 1,
        )
        self.runner_ids = RunnerIds(
            req_to_token=self.requests.req_to_token,
            token_to_kv_pool_allocator=self.allocator,
            token_to_kv_pool=self.pool,
            page_size=1,
            device=DEVICE,
        )
        runner = SimpleNamespace(
            device=DEVICE,
            gpu_id=0,
            page_size=1,
            model_config=model_config,
            kv_cache_dtype=dtype,
            sliding_window_size=window or chunk,
            attention_chunk_size=chunk,
            req_to_token_pool=self.requests,
            token_to_kv_pool=self.pool,
            token_to_kv_pool_allocator=self.allocator,
            runner_ids=self.runner_ids,
            is_draft_worker=False,
            spec_algorithm=SpeculativeAlgorithm.NONE,
            decode_num_tokens_per_req=lambda: 1,
        )
        self.backend = ATTENTION_BACKENDS[name](runner)

    def schedule(self, prefix, count):
        """Make a batch of the `count` tokens that follow the request's first `prefix` tokens.

        A batch of one token is a decode, and a longer one is a prefill.
        """
        slots = self.allocator.alloc(count)
        self.requests.req_to_token[1, prefix : prefix + count] = slots
        batch = ForwardBatch(
            forward_mode=ForwardMode.DECODE if count == 1 else ForwardMode.EXTEND,
            batch_size=1,
            input_ids=torch.zeros_like(slots),
            req_pool_indices=torch.tensor([1], device=DEVICE),
            seq_lens=torch.tensor([prefix + count], device=DEVICE),
            seq_lens_sum=prefix + count,
            out_cache_loc=slots,
            extend_prefix_lens=torch.tensor([prefix], dtype=torch.int32, device=DEVICE),
            extend_seq_lens=torch.tensor([count], dtype=torch.int32, device=DEVICE),
        )
        self.runner_ids.bind_own_plan(batch)
        self.backend.init_forward_metadata(batch)
        return batch

    def attend(self, layer, batch, q, k, v):
        """Run the layer, and return the first channel of each token's output."""
        with forward_context(ForwardContext(attn_backend=self.backend)):
            return layer(q, k, v, batch, save_kv_cache=k is not None)[:, 0].tolist()

    def average(self, layer, values, prefix=0):
        """Attend with equal scores, so that each token gets the mean of the values that it sees."""
        batch, zeros = self.schedule(prefix, len(values)), rows([0] * len(values))
        return self.attend(layer, batch, zeros, zeros, rows(values))

    def slots(self, count):
        """Return the full pool's slots of the request's first `count` tokens."""
        return self.requests.req_to_token[1, :count].to(torch.long, copy=True)

    def serve_two_requests(self, layer):
        """Use both pools as a running server does, so that their free slots no longer agree.

        Two requests, with values of 7 and of 5, fill the pools. The second request's slots in the
        window pool are evicted, and then the first request ends.
        """
        self.average(layer, [7] * 8)
        first = self.slots(8)
        self.average(layer, [5] * 8)
        self.allocator.free_swa(self.slots(8))
        self.allocator.free(first)


def rows(values):
    """Make a token for each value, with that value in every channel."""
    return torch.tensor(values, dtype=torch.bfloat16, device=DEVICE)[:, None].repeat(1, SIZE)


def load_scales(layer, k_scale, v_scale):
    """Give the layer KV scales, as SGLang does for a checkpoint that has them."""
    method = BaseKVCacheMethod(None)
    method.create_weights(layer)
    layer.k_scale.fill_(k_scale)
    layer.v_scale.fill_(v_scale)
    method.process_weights_after_loading(layer)
    layer.to(DEVICE)
