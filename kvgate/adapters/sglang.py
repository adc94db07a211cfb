"""The target `sglang`: SGLang's Triton kernels, decode for one query each and otherwise extend."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Case, Precision
from kvgate.adapters.peer import Peer, StandIns, capability

_SPLITS = 8  # the server's default


def _stand_ins(root: Path) -> StandIns:
    gpu = capability()
    arch = SimpleNamespace(
        is_sm=lambda *sm: gpu[: len(sm)] == sm, is_sm_at_least=lambda *sm: gpu >= sm
    )
    amd = dict.fromkeys(("is_hip", "is_gfx95_supported", "is_gfx1250_supported"), lambda: False)
    return {
        "kernels.ops.attention": {},
        "kernels.arch": {"current_arch": lambda: arch},
        "srt.environ": {"envs": None},
        "srt.utils": amd | {"get_device_core_count": None},
    }


SGLANG = Peer("sglang", "SGLang 1.0", _stand_ins)


class Sglang(Backend):
    # An fp8 cache is left out: the kernels then round Q and the weights to fp8, and `Precision`
    # cannot allow that for those cases alone. The server drops expired keys from extend's list;
    # here they stay, so that the kernel's own window is tested.
    capabilities = Capabilities(
        dtypes={"float16", "bfloat16", "float32"},
        head_sizes=lambda size: size >= 16,
        features={"window", "softcap", "sinks", "non_causal"},
        precision=Precision(operands="tfloat32"),
        assumes={"finite_unused_slots", "no_empty_rows"},
        reads_new_kv=True,
    )

    def __init__(self, source: str | None = None) -> None:
        self.extend, self.decode = (
            SGLANG.find(source, f"kernels.ops.attention.{name}", f"{name}_fwd")
            for name in ("extend_attention", "decode_attention")
        )

    def unsupported(self, case: Case) -> str | None:
        if case.has_empty_rows and any(queries != 1 for queries, _ in case.seqs):
            return "SGLang's extend takes a key from `key` for every query"
        if "uneven_kv" in case.hazards:
            return "SGLang has one list of slots for both caches"
        return None

    def forward(self, batch: Batch) -> Tensor:
        self.capabilities.refuse_undeclared(batch)
        b, queries = batch, batch.query_start_loc.diff()
        query, output = b.query[: b.num_actual_tokens], b.output[: b.num_actual_tokens]
        shared = {"sm_scale": b.scale, "logit_cap": b.softcap or 0.0, "sinks": b.sinks}
        shared |= {"k_scale": 1.0, "v_scale": 1.0}
        if (queries == 1).all():
            first = (b.seq_lens - (b.window or b.max_seq_len)).clamp(min=0)
            scratch = *output.shape[:2], _SPLITS
            SGLANG.call(
                self.decode,
                q=query,
                o=output,
                attn_logits=query.new_empty((*scratch, output.shape[2]), dtype=torch.float32),
                attn_lse=query.new_empty(scratch, dtype=torch.float32),
                num_kv_splits=torch.full_like(b.seq_lens, _SPLITS),
                max_kv_splits=_SPLITS,
                **_slots(b, first, b.seq_lens) | shared,
            )
        else:
            SGLANG.call(
                self.extend,
                q_extend=query,
                k_extend=b.key,
                v_extend=b.value,
                o_extend=output,
                qo_indptr=b.query_start_loc,
                custom_mask=None,
                mask_indptr=None,
                is_causal=b.causal,
                max_len_extend=b.max_query_len,
                sliding_window_size=-1 if b.window is None else b.window - 1,
                **_slots(b, torch.zeros_like(queries), b.seq_lens - queries) | shared,
            )
        return b.output


def _slots(b: Batch, first: Tensor, end: Tensor) -> dict[str, Any]:
    """The caches as [slots, heads, size], and the slots of keys `first` to `end` of each sequence.

    Pages need not be adjacent, so a slot is the largest step that reaches every token.
    """
    pages, size, *row = b.key_cache.shape
    page_stride, token_stride, *row_strides = b.key_cache.stride()
    step = math.gcd(page_stride, token_stride)
    count = ((pages - 1) * page_stride + (size - 1) * token_stride) // step + 1
    key = torch.arange(b.max_seq_len, device=end.device)
    slots = b.block_table[:, key // size].long() * page_stride + key % size * token_stride
    return {
        "k_buffer": b.key_cache.as_strided((count, *row), (step, *row_strides)),
        "v_buffer": b.value_cache.as_strided((count, *row), (step, *row_strides)),
        "kv_indptr": torch.nn.functional.pad((end - first).cumsum(0), (1, 0)).int(),
        "kv_indices": slots[(first[:, None] <= key) & (key < end[:, None])] // step,
    }
