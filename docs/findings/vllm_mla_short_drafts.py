"""TRITON_MLA gives too long a context to a request that verifies fewer drafts than the others.

Its decode kernel needs the same number of queries in every request, so the builder makes a prefill
of the shorter request. It takes a prefill's context from `seq_lens_cpu_upper_bound`, which also
counts the drafts that the last step rejected. The lengths here are from a step of vLLM's own
scheduler and model runner, with three drafts and --max-num-batched-tokens 10.

Run it where vLLM 0.35.0 is installed. It exits 1 while the bug is there.
"""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import DeviceConfig, VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.triton_mla import TritonMLAMetadataBuilder
from vllm.v1.kv_cache_interface import MLAAttentionSpec

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STARTS, LENGTHS, UPPER_BOUNDS = [0, 4, 8, 10], [11, 11, 7], [14, 14, 8]

config = VllmConfig(device_config=DeviceConfig(DEVICE.type))
config.model_config = SimpleNamespace(
    dtype=torch.bfloat16,
    max_model_len=128,
    get_num_attention_heads=lambda parallel_config: 16,
    get_head_size=lambda: 576,
)
config.compilation_config.static_forward_context["layer"] = SimpleNamespace(
    q_lora_rank=None,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    prefill_backend=mock.Mock(),
)
spec = MLAAttentionSpec(block_size=16, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
builder = TritonMLAMetadataBuilder(spec, ["layer"], config, DEVICE)
builder.reorder_batch_threshold = 4  # as with three speculative tokens

starts = torch.tensor(STARTS, dtype=torch.int32)
step = CommonAttentionMetadata(
    query_start_loc=starts.to(DEVICE),
    query_start_loc_cpu=starts,
    seq_lens=torch.tensor(LENGTHS, dtype=torch.int32, device=DEVICE),
    seq_lens_cpu_upper_bound=torch.tensor(UPPER_BOUNDS, dtype=torch.int32),
    num_reqs=3,
    num_actual_tokens=10,
    max_query_len=4,
    max_seq_len=14,
    block_table_tensor=torch.tensor([[1], [2], [3]], dtype=torch.int32, device=DEVICE),
    slot_mapping=torch.zeros(10, dtype=torch.int64, device=DEVICE),
    is_prefilling=torch.zeros(3, dtype=torch.bool),
)
prefill = builder.build(0, step).prefill
context = 5 if prefill is None else int(prefill.chunked_context.context_lens[-1])
print(f"a request with a context of 5 keys is given one of {context}")
sys.exit(0 if context == 5 else 1)
