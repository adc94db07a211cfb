"""The target `flex`: torch's FlexAttention over the whole pool, with paging done by its mask.

On a GPU it is compiled. On a CPU it runs eagerly, which checks torch's definition of it and this
adapter, and no generated kernel.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from kvgate import Backend, Batch, Capabilities, Case

_LARGE_POOLS = {"high_pages", "huge_pool", "far_strides"}


class Flex(Backend):
    # Masked keys share a block with live ones, and their values are multiplied by zero.
    capabilities = Capabilities(
        attn_types={"decoder", "encoder_decoder"},
        dtypes={"float16", "bfloat16", "float32"},
        head_sizes=lambda size: size >= 16,
        features={"window", "softcap", "alibi", "non_causal", "lse"},
        assumes={"finite_unused_slots"},
    )

    def __init__(self) -> None:
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        self.compiled: Any = torch.compile(flex.flex_attention, dynamic=True)

    def unsupported(self, case: Case) -> str | None:
        if _LARGE_POOLS & set(case.hazards):
            return "the mask has an entry for each query and each slot of the pool"
        return None

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.capabilities.refuse_undeclared(batch)
        b, query = batch, batch.query[: batch.num_actual_tokens]
        distance, visible = _distance_and_visibility(b)

        def score_mod(score: Tensor, _: Tensor, head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
            if b.softcap is not None:
                score = b.softcap * torch.tanh(score / b.softcap)
            if b.alibi_slopes is not None:
                score = score - b.alibi_slopes[head] * distance[row, slot]
            return score

        rows, slots = visible.shape
        mask = flex.create_block_mask(
            lambda _, head, row, slot: visible[row, slot], None, None, rows, slots, query.device
        )
        tensors = query, b.key_cache.flatten(0, 1), b.value_cache.flatten(0, 1)
        # Even uncompiled, the public function would trace the mods again for each case.
        with torch.compiler.set_stance("default" if query.is_cuda else "force_eager"):
            output, aux = self.compiled(
                *(x.transpose(0, 1)[None] for x in tensors),
                score_mod=score_mod,
                block_mask=mask,
                scale=b.scale,
                enable_gqa=True,
                return_aux=flex.AuxRequest(lse=True),
            )
        return output[0].transpose(0, 1), aux.lse[0].T


def _distance_and_visibility(b: Batch) -> tuple[Tensor, Tensor]:
    """Return each slot's distance from each query, and whether it is read, as [tokens, slots]."""
    device, size = b.query.device, b.page_size
    shape = b.num_actual_tokens, len(b.key_cache) * size
    distance = torch.zeros(shape, dtype=torch.int32, device=device)
    visible = torch.zeros(shape, dtype=torch.bool, device=device)
    starts = b.query_start_loc.tolist()
    for seq, keys in enumerate(b.seq_lens.tolist()):
        first = keys - (starts[seq + 1] - starts[seq])
        key = torch.arange(keys, device=device)
        behind = torch.arange(first, keys, device=device)[:, None] - key
        seen = (behind.abs() < (b.window or 2**31)) & ((behind >= 0) | (not b.causal))
        row, key = seen.nonzero(as_tuple=True)
        at = starts[seq] + row, b.block_table[seq, key // size] * size + key % size
        distance[at], visible[at] = behind[seen].abs().int(), True
    return distance, visible
