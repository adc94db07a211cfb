"""With the torch_native backend, sliding-window layers read other requests' keys and values.

It writes at the sliding-window pool's slots, and reads that pool at the full pool's slots from
`req_to_token`. The two agree only at first.

Run it where SGLang 1.0.1 is installed. It exits 1 while the bug is there.
"""

import sys
from types import SimpleNamespace

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig, PhaseConfig
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from transformers import PretrainedConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE, SLOTS = 64, 1024  # of the layer's one head, and of a request's row


def start(name, window, cache_dtype=torch.bfloat16):
    """A backend, and as much of a model runner as it reads, for a model of one layer."""
    eager = PhaseConfig(backend=Backend.DISABLED)
    graphs = CudaGraphConfig(decode=eager, prefill=eager)
    get_context().override_server_args(chunked_prefill_size=-1, cuda_graph_config=graphs).install()
    requests = ReqToTokenPool(1, SLOTS, DEVICE, False)
    # Layer 0 is local. Both pools have 16 slots, so that they are soon used again.
    pool = SWAKVPool(16, 16, 1, cache_dtype, 1, SIZE, [0], [1], DEVICE)
    allocator = SWATokenToKVPoolAllocator(16, 16, 1, cache_dtype, DEVICE, pool, False)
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
    runner_ids = RunnerIds(
        req_to_token=requests.req_to_token,
        token_to_kv_pool_allocator=allocator,
        token_to_kv_pool=pool,
        page_size=1,
        device=DEVICE,
    )
    runner = SimpleNamespace(
        device=DEVICE,
        gpu_id=0,
        page_size=1,
        model_config=model_config,
        kv_cache_dtype=cache_dtype,
        sliding_window_size=window,
        req_to_token_pool=requests,
        token_to_kv_pool=pool,
        token_to_kv_pool_allocator=allocator,
        runner_ids=runner_ids,
        is_draft_worker=False,
        spec_algorithm=SpeculativeAlgorithm.NONE,
        decode_num_tokens_per_req=lambda: 1,
    )
    return ATTENTION_BACKENDS[name](runner), runner


def schedule(server, prefix, count):
    """A batch of one request's next `count` tokens: a decode if it is one, and else a prefill."""
    backend, runner = server
    slots = runner.token_to_kv_pool_allocator.alloc(count)
    runner.req_to_token_pool.req_to_token[1, prefix : prefix + count] = slots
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
    runner.runner_ids.bind_own_plan(batch)
    backend.init_forward_metadata(batch)
    return batch


def attend(server, layer, batch, q, k, v):
    """The first channel of each token's output."""
    with forward_context(ForwardContext(attn_backend=server[0])):
        return layer(q, k, v, batch)[:, 0].tolist()


def rows(values):
    """A token for each value, with that value in every channel."""
    return torch.tensor(values, dtype=torch.bfloat16, device=DEVICE)[:, None].repeat(1, SIZE)


layer = RadixAttention(1, SIZE, 1.0, 1, 0, sliding_window_size=3)
server = start("torch_native", window=3)


def step(prefix, values):
    batch, zeros = schedule(server, prefix, len(values)), rows([0] * len(values))
    return batch.out_cache_loc, attend(server, layer, batch, zeros, zeros, rows(values))


# Two requests fill the pools. The second's local slots are evicted, and then the first ends.
allocator = server[1].token_to_kv_pool_allocator
first, _ = step(0, [7] * 8)
second, _ = step(0, [5] * 8)
allocator.free_swa(second)
allocator.free(first)
# A third request, whose values are all 1, is prefilled and then decoded.
slots, _ = step(0, [1] * 2)
_, (got,) = step(2, [1])

local = allocator.full_to_swa_index_mapping[slots]
print(f"its prompt has full slots {slots.tolist()} and local slots {local.tolist()}")
print(f"a request whose values are all 1 gets {got}; 1.0 is right")
sys.exit(0 if abs(got - 1) < 0.01 else 1)
