"""What the gate does not reach: the launchers' own options, and their errors."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import kvgate
from kvgate.kernels import decoded_copy, fp8
from kvgate.kernels.addressing import Csr, Pages
from kvgate.kernels.attention import paged_attention
from kvgate.kernels.cache_write import write_cache
from kvgate.kernels.device import Gpu, gpu_of, warn_of_triton_version
from kvgate.kernels.placement import Neighbours
from kvgate.kernels.plan import plan_attention
from kvgate.kernels.sparse.attention import sparse_attention
from kvgate.kernels.sparse.indexer import indexer_logits, top_k
from kvgate.kernels.tiles import Source
from kvgate.kernels.tiling import NARROW_FP8
from kvgate.reference import attention as oracle
from kvgate.reference.cache import Cache, bits
from kvgate.reference.fp8 import FORMATS, quantize


@pytest.fixture
def step(device):
    def ints(*x):
        return torch.tensor(x, dtype=torch.int32, device=device)

    return {
        "query": torch.randn(71, 2, 16, device=device),
        "key_cache": torch.randn(80, 16, 1, 16, device=device),
        "value_cache": torch.randn(80, 16, 1, 16, device=device),
        "block_table": torch.randperm(80, device=device).view(2, 40).int(),
        "query_start_loc": ints(0, 1, 71),
        "seq_lens": ints(600, 90),
    }


def truth(step):
    query, keys, values, *table = step.values()
    caches = Cache.of(keys, "key"), Cache.of(values, "value")
    return oracle.paged_attention(query, *caches, *table, oracle.Options(0.25))[0].float()


@pytest.mark.parametrize("hint", [None, 1, 30, 70, 5000])
def test_max_query_len_is_only_a_hint(step, hint):
    torch.testing.assert_close(paged_attention(**step, max_query_len=hint), truth(step))


def test_lengths_are_not_taken_twice(step):
    table = Csr(step["query_start_loc"], step["block_table"][0], step["seq_lens"])
    with pytest.raises(ValueError, match="seq_lens must be None"):
        paged_attention(**step | {"block_table": table})


def test_the_indexer_drops_no_key_in_silence_when_max_seq_len_is_too_small(step):
    lengths = step["query_start_loc"], step["seq_lens"]
    weights = torch.ones_like(step["query"][..., 0]).contiguous()
    logits = indexer_logits(
        step["query"], weights, step["key_cache"], step["block_table"], *lengths, max_seq_len=90
    )
    chosen = top_k(logits, *lengths, k=8)
    assert logits[0].isnan().all() and (chosen[0] == -1).all()
    assert logits[-1].isfinite().all() and (chosen[-1] >= 0).all()


def test_layers_share_a_plan_that_fits_them(step):
    plan = plan_attention(
        step["query"], step["key_cache"], step["query_start_loc"], step["seq_lens"]
    )
    for _ in range(2):
        step["query"].normal_()
        torch.testing.assert_close(paged_attention(**step, plan=plan), truth(step))
    with pytest.raises(ValueError, match="the plan was made for"):
        paged_attention(**step, plan=plan, window=3)


def test_a_plan_serves_other_tensors_of_lengths(step):
    plan = plan_attention(
        step["query"], step["key_cache"], step["query_start_loc"], step["seq_lens"]
    )
    step |= {"query_start_loc": step["query_start_loc"].long(), "seq_lens": step["seq_lens"] + 1}
    torch.testing.assert_close(paged_attention(**step, plan=plan), truth(step))
    with pytest.raises(ValueError, match="seq_lens must be a dense vector of 2"):
        paged_attention(**step | {"seq_lens": step["seq_lens"][:1]}, plan=plan)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_huge_scores_give_the_right_row_or_a_loud_one(device, dtype):
    """Each row's score is rounded another way, and the exponent keeps that error."""
    query = torch.linspace(2e4, 6e4, 16, device=device).half()[None, :, None].repeat(1, 1, 16)
    keys, values = torch.zeros(2, 16, 16, 1, 16, device=device).half()
    keys[0, 3], values[0, 3] = 3e4, 1.0
    _, given = one_sequence(query, torch.stack([keys, values]), 256)
    if dtype.itemsize == 1:
        given["output_scale"] = torch.ones((), device=device)
    output = paged_attention(query, **given, output=torch.empty_like(query, dtype=dtype)).float()
    assert (~output.isfinite() | ((output - 1).abs() < 0.01)).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("scale", (0.5, 0.125)),
        ("softcap", (1.0, 3.0)),
        ("window", (3, 40)),
        ("causal", (True, False)),
    ],
)
def test_an_option_in_a_tensor_is_read_in_every_call(step, device, name, values):
    option = torch.tensor(values[0], device=device)
    for value in values:
        got = paged_attention(**step, **{name: option.fill_(value)})
        assert got.equal(paged_attention(**step, **{name: value}))


def test_the_output_may_lie_between_the_queries_or_in_their_place(step):
    wanted = truth(step)
    for axis in (1, 2):
        query, output = torch.cat([step["query"]] * 2, axis).chunk(2, axis)
        paged_attention(**step | {"query": query}, output=output)
        torch.testing.assert_close(output, wanted)
    torch.testing.assert_close(paged_attention(**step, output=step["query"]), wanted)


def test_an_encoder_attends_as_the_docs_say(step):
    query, starts = step["query"], step["query_start_loc"][::2].contiguous()
    key, value = torch.randn(2, 71, 1, 16, device=query.device)
    output = paged_attention(query, key, value, None, starts, None, causal=False)
    given = {"query": query, "key": key, "value": value, "query_start_loc": starts}
    kvgate.assert_close(output, attn_type="encoder_only", **given)


def test_a_hopper_without_its_kernel_is_told_once(step, monkeypatch):
    warn_of_triton_version.cache_clear()
    hopper = gpu_of(step["query"].device)._replace(hopper=False, wants_other_triton=True)
    monkeypatch.setattr("kvgate.kernels.plan.gpu_of", lambda _: hopper)
    query, cache = (step[name].half().repeat_interleave(4, -1) for name in ("query", "key_cache"))
    with pytest.warns(UserWarning, match="need Triton 3.6.x to 3.9.x") as said:
        for _ in range(2):
            plan_attention(query, cache, step["query_start_loc"], step["seq_lens"])
    assert sum("need Triton" in str(each.message) for each in said) == 1


def test_empty_steps_do_nothing(step):
    empty = step | {"query": step["query"][:0], "query_start_loc": step["query_start_loc"] * 0}
    assert paged_attention(**empty).shape == (0, 2, 16)
    before, rows = step["key_cache"].clone(), step["query"][:0, :1]
    write_cache(rows, rows, step["key_cache"], step["value_cache"], step["seq_lens"][:0].long())
    assert step["key_cache"].equal(before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"window": 0}, "window must be at least 1"),
        (lambda s: {"scale": -1.0}, "must be positive"),
        (lambda s: {"seq_lens": None}, "give both block_table and seq_lens"),
        (lambda s: {"seq_lens": s["seq_lens"][:1]}, "seq_lens must be a dense vector of 2"),
        (lambda s: {"sinks": s["query"][0, 0]}, "sinks must be a dense vector of 2"),
        (lambda s: {"query": s["query"].half()}, "the keys the same, fp8 or int8"),
        (lambda s: {"query": s["query"][..., ::2]}, "dense last dimension"),
        (lambda s: {"value_cache": s["value_cache"][:9]}, "do not match"),
        (lambda s: {"output": s["query"][:9]}, "output must be"),
        (lambda s: {"output": s["query"].int()}, "output must be fp16"),
        (lambda s: {"lse": s["query"][..., 0].half()}, "lse must be fp32"),
        (lambda s: {"scale": float("nan")}, "scale must be positive and finite"),
        (lambda s: {"softcap": float("inf")}, "softcap must be positive and finite"),
        (lambda s: {"window": float("nan")}, "window must be at least 1"),
        (lambda s: {"window": 2.5}, "and whole"),
        (lambda s: {"sinks": 0.5}, "sinks must be a tensor, not float"),
        (lambda s: {"seq_lens": s["seq_lens"].float()}, "must hold integers"),
        (lambda s: {"block_table": s["block_table"].float()}, "must hold integers"),
        (lambda s: {"seq_lens": s["seq_lens"].to("meta")}, "seq_lens is on meta"),
        (lambda s: {"output": s["query"].clone()[:1].expand(71, 2, 16)}, "overlaps itself"),
        (lambda s: {"output": s["key_cache"].view(-1, 2, 16)[3:74]}, "output overlaps key_cache"),
        (lambda s: {"lse": s["query"].view(-1, 2)[:71]}, "lse overlaps query"),
    ],
)
def test_bad_arguments_are_named(step, change, message):
    with pytest.raises(ValueError, match=message):
        paged_attention(**step | change(step))


@pytest.mark.parametrize(("start", "meets"), [(0, False), (1, True), (13, True), (14, False)])
def test_a_repeated_call_sees_an_output_that_reaches_one_element_of_a_tensor(start, meets):
    memory = torch.empty(20)
    other, output = memory[4:14], memory[start : start + 4]
    neighbours = Neighbours([other, output], outputs=[output])
    assert bool(neighbours.distances([other.data_ptr(), output.data_ptr()])) == meets


def test_sparse_attention_refuses_an_output_in_its_cache(step):
    query, cache = step["query"][:1].half(), step["key_cache"].half()
    slots, output = step["block_table"][:1, None], cache.view(-1, 2, 16)[5:6]
    with pytest.raises(ValueError, match="output overlaps key_cache"):
        sparse_attention(query, cache, None, slots, output=output)


def test_sparse_attention_refuses_a_table_of_floats(step):
    query, cache = step["query"].half(), step["key_cache"].half()
    table = step["block_table"].float(), step["query_start_loc"], step["seq_lens"]
    with pytest.raises(ValueError, match="must hold integers"):
        sparse_attention(query, cache, None, None, *table, output=query)


def test_a_write_refuses_more_slots_than_rows(step):
    rows = step["query"][:1, :1]
    with pytest.raises(ValueError, match="2 slots do not fit"):
        write_cache(rows, rows, step["key_cache"], step["value_cache"], step["seq_lens"].long())


def test_a_write_refuses_bytes_of_no_format_and_a_plain_scale(step):
    rows, slots, cache = step["query"][:2, :1], step["seq_lens"].long(), step["key_cache"]
    with pytest.raises(ValueError, match="if its bytes are fp8"):
        write_cache(rows, None, cache.to(torch.uint8), None, slots)
    with pytest.raises(ValueError, match="k_scale must be a tensor"):
        write_cache(rows, None, cache.to(torch.float8_e4m3fn), None, slots, 0.5)


@triton.jit
def _round_trip(x, codes, back, FORMAT: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    code = fp8.encode(tl.load(x + at).to(tl.float32), tl.uint8, FORMAT)
    tl.store(codes + at, code)
    tl.store(back + at, fp8.decode(code, FORMAT))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_software_fp8_matches_the_oracle_on_every_half(dtype, device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.float16)
    codes, back = torch.empty_like(x, dtype=torch.uint8), torch.empty_like(x)
    _round_trip[(64,)](x, codes, back, fp8.format_of(dtype, Gpu(1, 0, frozenset())))
    wanted = quantize(x, dtype, 1.0)
    assert codes[~x.isnan()].equal(bits(wanted)[~x.isnan()])
    torch.testing.assert_close(back, wanted.half(), rtol=0, atol=0, equal_nan=True)


def plan_as_on_hopper(monkeypatch, device, **changes):
    hopper = gpu_of(torch.empty(0, device=device).device)._replace(hopper=True, **changes)
    monkeypatch.setattr("kvgate.kernels.plan.gpu_of", lambda _: hopper)


def one_sequence(query, caches, keys):
    """The lengths, and with them the other arguments of a step whose pages are shuffled."""
    ints = {"dtype": torch.int32, "device": query.device}
    lengths = {"query_start_loc": [0, len(query)], "seq_lens": [keys]}
    lengths = {name: torch.tensor(x, **ints) for name, x in lengths.items()}
    table = torch.randperm(caches.shape[1], **ints)[None]
    given = {"key_cache": caches[0], "value_cache": caches[1], "block_table": table, **lengths}
    return lengths, given


@pytest.mark.parametrize("keys", [70, 1500])  # whole tiles, and split ones
def test_the_portable_kernel_takes_a_plan_for_three_groups_of_warps(device, keys, monkeypatch):
    plan_as_on_hopper(monkeypatch, device, sms=16)
    query = torch.randn(70, 4, 65, device=device).half()[..., :64]  # too unaligned for Hopper's
    caches = torch.randn(2, 100, 16, 1, 64, device=device).half()
    lengths, given = one_sequence(query, caches, keys)
    plan = plan_attention(query, caches[0], *lengths.values(), max_query_len=1024)
    assert plan.schedules[0].tiling.rows == 192
    assert plan.schedules[0].merges[:, 1].any() == (keys > 70)
    kvgate.assert_close(paged_attention(query, **given, plan=plan), query=query, **given)


def test_the_portable_kernel_takes_a_plan_for_the_narrow_kernel(device, monkeypatch):
    plan_as_on_hopper(monkeypatch, device)
    query = torch.randn(1, 4, 129, device=device).half()[..., :128]  # too unaligned for Hopper's
    caches = torch.randn(2, 20, 16, 1, 128, device=device).to(torch.float8_e4m3fn)
    lengths, given = one_sequence(query, caches, 300)
    plan = plan_attention(query, caches[0], *lengths.values())
    assert plan.schedules[0].tiling == NARROW_FP8
    given |= dict.fromkeys(("k_scale", "v_scale"), torch.tensor(0.5, device=device))
    kvgate.assert_close(paged_attention(query, **given, plan=plan), query=query, **given)

    rows = caches[0, 0, :1]  # without pages, which that kernel needs
    unpaged = plan_attention(query.to(rows.dtype), rows, lengths["query_start_loc"], None)
    assert not unpaged.schedules[0].tiling.hopper


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_decoded_copy_holds_each_sequences_keys(device, dtype):
    def ints(x):
        return torch.tensor(x, dtype=torch.int32, device=device)

    sizes, lengths = (48, 32), [130, 2**30, 7]  # the second is padding, with a stale length
    caches = [torch.randn(60, 7, 2, n, device=device).to(torch.float8_e4m3fn) for n in sizes]
    table = torch.randperm(60, device=device).view(3, 20).int()
    table[1], table[0, 19:], table[2, 1:] = 2**30, 2**30, 2**30
    source = Source(*(Pages(x, *x.stride()[:3]) for x in caches), table, None, None, None)
    spec = SimpleNamespace(page_size=7, kv_heads=2, head_size=48, value_size=32)
    copy = decoded_copy.decoded(source, ints([0, 5, 5, 6]), ints(lengths), dtype, spec)
    for old, new in zip(caches, copy[:2], strict=True):
        for seq in (0, 2):
            key = torch.arange(lengths[seq], device=device)
            page, slot = key // decoded_copy.PAGE_SIZE, key % decoded_copy.PAGE_SIZE
            wanted = old.to(dtype)[table[seq, key // 7], key % 7]
            assert new.data[copy.block_table[seq, page], :, slot].equal(wanted)
