"""A user's program, written from an earlier release's manual. Never edit it to make it pass."""

import dataclasses
import sys

import torch

import kvgate
from kvgate import Backend, Batch, Capabilities, Case, Precision
from kvgate.adapters.loading import load
from kvgate.reference import fp8, layouts, masks, merge, rope
from kvgate.reference.attention import Options, attend, paged_attention, unpaged_attention
from kvgate.reference.cache import Cache, slots_of


def attention(b: Batch):
    keys, values = Cache.of(b.key_cache, "key", b.k_scale), Cache.of(b.value_cache, "value")
    options = Options(b.scale, b.causal, b.window, b.softcap, b.alibi_slopes, b.sinks)
    tables = b.block_table, b.query_start_loc, b.seq_lens
    return b.output.copy_(paged_attention(b.query, keys, values, *tables, options)[0])


@kvgate.gate(page_sizes=[16, 544], head_sizes=[16], gqa_ratios=[2], features={"window"})
def test_function(batch):
    return attention(batch)


class Mine(Backend):
    capabilities = Capabilities(
        page_sizes=lambda size: size % 16 == 0,
        head_sizes=[16],
        gqa_ratios=[1],
        features={"softcap", "sinks"},
        precision=Precision(scores="query"),
        assumes={"dense_strides"},
    )

    def forward(self, batch):
        self.capabilities.refuse_undeclared(batch)
        return attention(batch)

    def unsupported(self, case):
        if case.fp8 or (case.sinks and case.dtype == "float16" and case.kv_heads > 1):
            return "sinks on several heads need bf16"
        return None


test_class = kvgate.gate(Mine)


def selection():
    mine, oracle = Mine(), load("reference")
    case = Case(page_size=32, head_size=16, seqs=((2, 40),), softcap=30.0)
    assert kvgate.select([mine, oracle], case) is mine
    assert kvgate.select([mine, oracle], case.but(window=4)) is oracle
    assert mine.capabilities.reasons_against(case.but(page_size=7))
    encoder = Case().but(attn_type="encoder").but(causal=False)
    assert kvgate.select([mine, oracle], encoder) is oracle
    assert dataclasses.replace(mine.capabilities, features=()).features == set()


def oracle():
    query, key, value = torch.zeros(2, 1, 4), torch.ones(2, 1, 4), torch.eye(4)[:2, None]
    position = masks.positions(2, 2)
    assert masks.visible(position, position, causal=True, window=1).equal(torch.eye(2).bool())
    output, lse, _ = attend(query, key, value, position, Options(scale=1.0))
    assert output[1, 0].tolist() == [0.5, 0.5, 0, 0]
    both = unpaged_attention(query, key, value, torch.tensor([0, 2]), Options(1.0, causal=False))
    assert both[0][0].equal(output[1])
    assert torch.allclose(merge.merge_states(output, lse, output, lse)[0], output)
    assert rope.rotate(key, position, torch.tensor([[1.0, 0.0]] * 2), "neox").equal(key.double())
    assert fp8.dequantize(fp8.quantize(key, torch.float8_e4m3fn, 0.5), 0.5).equal(key.double())
    cache = Cache.of(
        torch.zeros(layouts.shape("hnd", "key", key.dtype, 2, 2, 1, 4)), "key", 1, "hnd"
    )
    slots = slots_of(torch.tensor([1]), 2, 2)
    cache.write(slots, value)
    assert cache.read(slots).equal(value.double())


def kernels():
    import kvgate.interpreter

    kvgate.interpreter.enable()
    from kvgate.kernels.attention import paged_attention
    from kvgate.kernels.cache_write import write_cache

    query, key, value = torch.randn(3, 1, 1, 16).half()
    key_cache, value_cache = torch.zeros(2, 1, 16, 1, 16).half()
    write_cache(key, value, key_cache, value_cache, torch.tensor([0]))
    tables = (torch.tensor(x, dtype=torch.int32) for x in ([[0]], [0, 1], [1]))
    assert paged_attention(query, key_cache, value_cache, *tables, max_query_len=1).equal(value)


if __name__ == "__main__":
    if "--kernels" in sys.argv:
        kernels()
    selection()
    oracle()
