"""The judge on a caller's own tensors."""

import dataclasses
import re
import sys
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given

import kvgate
from kvgate.adapters.oracle import Reference
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.memory.placed import PlacedBatch
from tests.faults import in_numerics, in_visibility
from tests.faults.correlated import FAMILIES, call, constant, large_scores, outlier_channels, step
from tests.faults.sound import AllAtOnce, FoldedQuery, KeyByKey, Online
from tests.helpers import python

NEEDED = "query", "key_cache", "value_cache", "block_table", "query_start_loc", "seq_lens"


class ScaleOnePercentOff(Online):
    def scale(self, b):
        return 1.01 * b.scale


def plain_call(backend=None, **fields):
    output, _, batch = call(backend or Online(), step(**fields))
    return output, {name: batch[name] for name in NEEDED}


@given(kvgate.strategies.cases(Reference, properties=["accuracy", "poison", "immutability"]))
def test_any_batch_that_the_oracle_computed_passes_and_fails_once_it_is_spoilt(case):
    case = case.but(inputs="randn", seqs=[(q, n or q) for q, n in case.seqs])
    batch = PlacedBatch(case, build(case), case.layout or "nhd", "cpu").batch
    output, lse = Reference().fused_step(batch)
    kvgate.assert_close(output, lse=lse, **vars(batch))
    with pytest.raises(kvgate.Mismatch, match="the LSE of sequence"):
        kvgate.assert_close(output, lse=lse + 2, **vars(batch))
    output[case.tokens - 1, -1, -1] = torch.nan
    with pytest.raises(kvgate.Mismatch, match=f"head {case.heads - 1}, channel"):
        kvgate.assert_close(output, **vars(batch))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.parametrize("kernel", [AllAtOnce, FoldedQuery], ids=lambda kernel: kernel.__name__)
def test_correlated_rounding_raises_no_alarm(kernel, family):
    output, lse, batch = call(kernel(), step(kv_dtype="fp8", k_scale=0.3, v_scale=0.037), family)
    # On large scores, rounding Q or K moves rows past a usual tolerance: no fault, and no pass.
    far = family is large_scores or (kernel, family) == (FoldedQuery, outlier_channels)
    with pytest.raises(ValueError, match="far from") if far else nullcontext():
        kvgate.assert_close(output, lse=lse, **batch)


def test_where_rounding_could_explain_anything_only_an_answer_near_the_truth_passes():
    output, _, batch = call(Online(), step(), large_scores)
    kvgate.assert_close(output, **batch)
    for token in range(10):
        spoilt = output.clone()
        spoilt[token, 1] *= 1.2
        with pytest.raises((kvgate.Mismatch, ValueError), match=r"sequence \d, query \d"):
            kvgate.assert_close(spoilt, **batch)


def test_every_row_with_correlated_rounding_is_judged(monkeypatch):
    """Each of 100 rows needs a second look, and the one that is least far off fails it."""
    looks = []

    def sigma(row, channels, r):
        looks.append(row)
        return torch.full((len(channels),), 1.0 if len(looks) < 100 else 0.0).double()

    monkeypatch.setattr("kvgate.properties.ops.attention.judge.statistics.correlated_sigma", sigma)
    output, tensors = plain_call(seqs=[(25, 4000)])
    output[:, :, 0] += 0.002
    with pytest.raises(kvgate.Mismatch, match="channel 0"):
        kvgate.assert_close(output, **tensors)
    assert len(looks) >= 100


@pytest.mark.parametrize(
    ("dtype", "factor"), [("bfloat16", 1.03), ("float16", 1.005), ("float32", 1.002)]
)
def test_a_finer_dtype_gets_a_tighter_limit_on_a_long_context(dtype, factor):
    output, tensors = plain_call(dtype=dtype, seqs=[(1, 32768)], kv_heads=1)
    kvgate.assert_close(output, **tensors)
    with pytest.raises(kvgate.Mismatch):
        kvgate.assert_close(output * factor, **tensors)


@pytest.mark.parametrize("family", [constant, FAMILIES[0]], ids=["equal terms", "randn"])
def test_a_scalar_loop_in_fp32_still_passes_on_a_long_context(family):
    case = step(dtype="float32", seqs=[(1, 20_000)], kv_heads=1, gqa_ratio=1)
    output, _, batch = call(KeyByKey(), case, family)
    kvgate.assert_close(output, **batch)


def test_an_fp8_output_gets_the_statistical_tests():
    output, tensors = plain_call(seqs=[(1, 1024)])
    as_fp8 = (output.float() / 0.001).clamp(-448, 448)
    kvgate.assert_close(as_fp8.to(torch.float8_e4m3fn), output_scale=0.001, **tensors)
    with pytest.raises(kvgate.Mismatch):
        too_large = (1.1 * as_fp8).clamp(-448, 448).to(torch.float8_e4m3fn)
        kvgate.assert_close(too_large, output_scale=0.001, **tensors)


def test_one_sequence_does_not_vouch_for_another():
    output, tensors = plain_call(seqs=[(1, 8192), (1, 3)])
    rounded = (output.float() / 100).to(torch.float8_e4m3fn)
    assert not rounded[0].float().any() and rounded[1].float().any()
    with pytest.raises(ValueError, match=r"zeros would have passed \(sequence 0\)"):
        kvgate.assert_close(rounded, output_scale=100, **tensors)


def test_a_margin_that_is_nan_is_no_pass(monkeypatch):
    tests = {"aggregate": (torch.nan, "")}
    monkeypatch.setattr(
        "kvgate.properties.ops.attention.judge.statistics._pooled_tests", lambda *_: tests
    )
    output, tensors = plain_call()
    with pytest.raises(ValueError, match="the aggregate test could not be computed"):
        kvgate.assert_close(output, **tensors)


@pytest.mark.parametrize("fields", [{}, {"kv_dtype": "fp8", "k_scale": 0.3}], ids=["plain", "fp8"])
def test_the_write_is_judged_when_it_is_given(fields):
    output, _, batch = call(Online(), step(**fields))
    flat = {name: batch[name].flatten(1) for name in ("key", "value")}
    kvgate.assert_close(output, **batch | flat)
    batch["key"][4, 1, 7] += 1
    with pytest.raises(kvgate.Mismatch, match=r"wrong-write: key\[4, 1, 7\]"):
        kvgate.assert_close(output, **batch)
    for skipping in (batch["slot_mapping"][:4], torch.full((10,), -1)):
        with pytest.raises(kvgate.Mismatch, match="wrong-write"):
            kvgate.assert_close(output, **batch | {"slot_mapping": skipping})


def test_rows_past_num_actual_tokens_are_padding():
    output, tensors = plain_call(seqs=[(1, 300), (1, 70), (1, 33)])
    del tensors["query_start_loc"]
    output[2], tensors["block_table"][2] = torch.nan, 10**6
    kvgate.assert_close(output, num_actual_tokens=2, **tensors)
    output[1] *= 2
    with pytest.raises(kvgate.Mismatch, match="sequence 1"):
        kvgate.assert_close(output, num_actual_tokens=2, **tensors)


def another_value(name, value):
    if isinstance(value, torch.Tensor):
        return value.flip(0) if value.ndim else 2 * value
    named = {"attn_type": "encoder", "layout": "hnd", "row_format": "nvfp4"}
    if name in named or isinstance(value, bool):
        return named.get(name, not value)
    if value is None:
        tensors = "Tensor" in str(kvgate.Batch.__dataclass_fields__[name].type)
        return torch.tensor(2.0) if tensors else 2
    return value // 2 + 2


def test_every_field_of_a_batch_is_used_or_refused():
    output, _, batch = call(Online(), step(kv_dtype="fp8", k_scale=0.3))
    ignored = set()
    for name in (field.name for field in dataclasses.fields(kvgate.Batch)):
        try:
            kvgate.assert_close(output, **batch | {name: another_value(name, batch[name])})
        except (kvgate.Mismatch, ValueError, TypeError):
            continue
        ignored.add(name)
    # These say how the kernel ran, or that it wrote nothing, and leave the right answer as it is.
    assert ignored == {"output", "plan", "shares_cache"}


def test_without_the_correlations_it_would(monkeypatch):
    monkeypatch.setattr(
        "kvgate.properties.ops.attention.judge.statistics.correlated_sigma",
        lambda *_: torch.zeros(1),
    )
    alarms = 0
    for family in FAMILIES:
        output, _, batch = call(AllAtOnce(), step(seqs=[(4, 4000)]), family)
        try:
            kvgate.assert_close(output, **batch)
        except kvgate.Mismatch:
            alarms += 1
    assert alarms


def test_a_window_that_is_one_key_too_wide_is_named_with_its_key():
    output, tensors = plain_call(in_visibility.WindowInclusive(), window=512, seqs=[(9, 700)])
    with pytest.raises(kvgate.Mismatch) as caught:
        kvgate.assert_close(output, window=512, **tensors)
    report = str(caught.value)
    assert "cause: window-off-by-one" in report
    position, key, page, offset = re.search(
        r"position (\d+)\), head \d read key (\d+), which .*: page (\d+), offset (\d+)",
        report,
    ).groups()
    assert int(key) == int(position) - 512
    assert [tensors["block_table"][0, int(key) // 16], int(key) % 16] == [int(page), int(offset)]


@pytest.mark.parametrize(
    ("backend", "fields", "cause"),
    [
        (in_visibility.TopLeftCausal, {}, "top-left-causal"),
        (in_visibility.KvHeadByRemainder, {}, "wrong-kv-head"),
        (ScaleOnePercentOff, {"dtype": "float16"}, "scale-wrong"),
        (
            in_numerics.CacheScalesSwapped,
            {"kv_dtype": "fp8", "k_scale": 0.3, "v_scale": 0.5},
            "kv-scales-swapped",
        ),
        (in_numerics.LseInBaseTwo, {}, "lse-base-2"),
    ],
)
def test_the_likely_mistake_is_named(backend, fields, cause):
    output, lse, batch = call(backend(), step(**fields))
    with pytest.raises(kvgate.Mismatch, match=f"cause: {cause}"):
        kvgate.assert_close(output, lse=lse, **batch)


def test_a_declared_precision_widens_the_limits():
    class Fp8Weights(Online):
        def weights(self, b, weights):
            return weights.to(torch.float8_e4m3fn).float()

    output, tensors = plain_call(Fp8Weights(), dtype="float16")
    with pytest.raises(kvgate.Mismatch):
        kvgate.assert_close(output, **tensors)
    kvgate.assert_close(output, precision=kvgate.Precision(weights="fp8"), **tensors)


def test_the_forms_that_engines_use_are_taken():
    output, _, b = call(Online(), step(seqs=[(1, 70), (1, 9)], kv_dtype="fp8", k_scale=0.3))
    tensors = {name: b[name] for name in ("query", "key_cache", "value_cache")}
    csr = {name: b[name] for name in ("kv_indptr", "kv_indices", "kv_last_page_lens")}
    kvgate.assert_close(output.flatten(1).float(), **tensors, **csr, k_scale=0.3, softcap=0)
    by_head = torch.tensor(0.3).expand(2, 2)
    kvgate.assert_close(
        output, **tensors, block_table=b["block_table"], seq_lens=[70, 9], k_scale=by_head
    )


def test_the_callers_default_dtype_and_device_change_nothing():
    output, tensors = plain_call(dtype="float16", kv_dtype="fp8", k_scale=0.3, v_scale=0.3)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            kvgate.assert_close(output, k_scale=0.3, v_scale=0.3, **tensors)
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_pages_before_the_window_may_be_anything():
    output, tensors = plain_call(window=20, seqs=[(1, 100)])
    tensors["key_cache"][tensors["block_table"][0, 1]] = torch.nan
    tensors["block_table"][0, 0] = -1
    kvgate.assert_close(output, window=20, **tensors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"window": (127, 0)}, r"give left \+ 1"),
        (lambda t: {"window": -1}, "or -1 give None"),
        (lambda t: {"sliding_window": 4}, "did you mean 'window'"),
        (lambda t: {"key_cache": t["key_cache"].view(torch.uint8)}, "names no format"),
        (lambda t: {"key_cache": t["key_cache"][0]}, "key_cache, in the layout nhd, must have"),
        (lambda t: {"layout": "hnd"}, "is the layout hnd"),
        (lambda t: {"block_table": None}, "give block_table"),
        (lambda t: {"block_table": t["block_table"] + 999}, "the pool has"),
        (lambda t: {"seq_lens": t["seq_lens"] + 9999}, "the block table holds"),
        (lambda t: {"seq_lens": t["seq_lens"] * 0 + 2}, "at least as many keys"),
        (lambda t: {"query_start_loc": t["query_start_loc"] + 1}, "must rise from 0"),
        (lambda t: {"value_cache": t["value_cache"] * torch.inf}, "has no right answer"),
        (lambda t: {"positions": torch.arange(10)}, "positions belongs to another operation"),
        (lambda t: {"key": t["query"][:, :2]}, "give all of key, value and slot_mapping"),
        (lambda t: {"slot_mapping": [0]}, "slot_mapping sends token 0 to slot 0"),
        (lambda t: {"num_actual_tokens": 5}, "lies within a sequence"),
        (lambda t: {"output_scale": 0.5}, "applies only if output is float8"),
        (lambda t: {"num_actual_tokens": 10, "query_start_loc": [0, 1, 9]}, "gives only 9 rows"),
        (lambda t: {"tree_mask": torch.ones(10, 9, dtype=torch.bool)}, "see a later one"),
        (lambda t: {"sample": 0}, "sample must be"),
        (lambda t: {"sinks": torch.zeros(3)}, r"sinks must have the shape \[4\]"),
        (lambda t: {"lse": torch.zeros(4, 10)}, "lse must have the shape"),
    ],
)
def test_bad_arguments_are_named_and_are_no_mismatch(change, message):
    output, tensors = plain_call()
    with pytest.raises((ValueError, TypeError), match=message):
        kvgate.assert_close(output, **tensors | change(tensors))


def test_tensors_on_which_zeros_would_pass_do_not_pass():
    output, tensors = plain_call(dtype="float16")
    tensors["value_cache"] = (tensors["value_cache"].sign() * 2.0**-24).half()
    with pytest.raises(ValueError, match="all zeros would have passed"):
        kvgate.assert_close(output * 0, **tensors)


def test_every_row_of_a_large_step_is_judged(monkeypatch):
    monkeypatch.setattr("kvgate.properties.ops.attention.judge.judge._SCORES_IN_FULL", 10_000)
    output, lse, batch = call(Online(), step(seqs=[(60, 300), (2, 9)]))
    kvgate.assert_close(output, lse=lse, **batch)
    for token in range(0, 62, 7):
        spoilt, spoilt_lse = output.clone(), lse.clone()
        spoilt[token, 1, 1] += 0.02
        spoilt_lse[token, 1] += 0.2
        for wrong in ((spoilt, lse), (output, spoilt_lse)):
            with pytest.raises(kvgate.Mismatch, match=f"query {token % 60} "):
                kvgate.assert_close(wrong[0], lse=wrong[1], **batch)


def test_a_sample_that_is_asked_for_takes_in_each_sequence_and_a_row_of_nan():
    output, tensors = plain_call(seqs=[(60, 300), (2, 9)])
    output[0] *= 2
    kvgate.assert_close(output, sample=1, **tensors)
    for token, factor in ((59, 2), (61, 2), (30, torch.nan)):
        spoilt = output.clone()
        spoilt[token] *= factor
        with pytest.raises(kvgate.Mismatch, match=f"query {token % 60} "):
            kvgate.assert_close(spoilt, sample=1, **tensors)


def test_large_values_get_no_more_room_than_a_usual_tolerance_gives():
    case = step(seqs=[(1, 900)], kv_dtype="fp8", k_scale=0.01, v_scale=0.04)
    output, _, batch = call(Online(), case, lambda q, k, v: (q, k, v + 10))
    kvgate.assert_close(output, **batch)
    output[0, 0, 0] += 0.28  # where atol and rtol of 0.02 allow 0.22
    with pytest.raises((kvgate.Mismatch, ValueError), match="sequence 0"):
        kvgate.assert_close(output, **batch)


def test_a_sample_takes_in_an_lse_of_nan():
    output, lse, batch = call(Online(), step())
    lse[3] = torch.nan
    with pytest.raises(kvgate.Mismatch, match="the LSE of sequence 1, query 2"):
        kvgate.assert_close(output, lse=lse, sample=1, **batch)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_nothing_passes_that_a_usual_tolerance_would_fail(family):
    output, lse, batch = call(Online(), step(seqs=[(3, 70)]), family)
    room = 0.02 * (output[1, 2, 3].abs() + batch["value"].abs().max().clamp(min=1))
    spoilt = output.clone()
    spoilt[1, 2, 3] += 1.5 * room
    for wrong in ((spoilt, lse), (output, lse + 0.1)):
        with pytest.raises((kvgate.Mismatch, ValueError), match="sequence 0"):
            kvgate.assert_close(wrong[0], lse=wrong[1], **batch)


def test_sequences_are_read_a_few_at_a_time_and_keep_their_numbers(monkeypatch):
    monkeypatch.setattr("kvgate.properties.ops.attention.checks.given_call._ELEMENTS_AT_ONCE", 1000)
    output, tensors = plain_call(seqs=[(1, 70), (0, 9), (3, 40), (2, 50), (0, 0)], window=20)
    kvgate.assert_close(output, window=20, **tensors)
    output[5] *= 2
    with pytest.raises(kvgate.Mismatch, match=r"sequence 3, query 1 \(position 49\)"):
        kvgate.assert_close(output, window=20, **tensors)


def test_a_large_output_is_judged_in_parts(monkeypatch):
    monkeypatch.setattr("kvgate.properties.ops.attention.judge.judge._ELEMENTS_AT_ONCE", 1000)
    monkeypatch.setattr("kvgate.properties.ops.attention.judge.bounds.SCORES_AT_ONCE", 1000)
    output, tensors = plain_call()
    kvgate.assert_close(output, **tensors)
    output[8, 3] *= 2
    with pytest.raises(kvgate.Mismatch, match=r"sequence 1, query 7 \(position 88\), head 3"):
        kvgate.assert_close(output, **tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_follows_the_pages_used_and_not_the_pool_or_the_sequences_that_share_them(tmp_path):
    script = """
import re, torch, kvgate
from kvgate.core.memory import reserve
pool = torch.frombuffer(reserve(2**35), dtype=torch.bfloat16).view(-1, 16, 2, 64)
table = torch.randperm(len(pool))[:1024]
pool[table] = torch.randn(1024, 16, 2, 64).bfloat16()
output = pool[table].double().mean((0, 1)).expand(96, 2, 64).bfloat16()
kvgate.assert_close(output, query=output * 0, key_cache=pool, value_cache=pool,
                    block_table=table.expand(96, -1), seq_lens=[2**14] * 96)
# ru_maxrss would start from the size of the process that ran this one.
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    run = python("-c", script, cwd=tmp_path)
    # In KiB. The pool has 32 GiB, and a copy of each sequence's keys and values would be 768 MiB.
    assert int(run.stdout) < 2**20, run.stderr


def test_a_jax_array_that_is_sharded_over_two_devices_is_taken(tmp_path):
    pytest.importorskip("jax")
    script = """
import os
os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")
import jax, numpy as np, kvgate
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("heads",))
cache = np.ones((1, 16, 2, 8), "float16")
ones = jax.device_put(cache[:, 0], jax.NamedSharding(mesh, jax.P(None, "heads")))
kvgate.assert_close(ones, query=ones, key_cache=cache, value_cache=cache, block_table=[[0]],
                    seq_lens=[3])
"""
    run = python("-c", script, cwd=tmp_path)
    assert run.returncode == 0, run.stderr


def test_a_custom_mask_is_obeyed():
    output, tensors = plain_call()
    mask = torch.zeros(len(output), int(tensors["seq_lens"].max()), dtype=torch.bool)
    mask[:, 0] = True
    first_pages = tensors["block_table"][:, 0].repeat_interleave(tensors["query_start_loc"].diff())
    first_values = tensors["value_cache"][first_pages.long(), 0]
    right = first_values.repeat_interleave(output.shape[1] // first_values.shape[1], 1)
    masked = tensors | {"causal": False, "custom_mask": mask}
    kvgate.assert_close(right, **masked)
    with pytest.raises(kvgate.Mismatch):
        kvgate.assert_close(output, **masked)
    with pytest.raises(ValueError, match="custom_mask must be a bool tensor"):
        kvgate.assert_close(right, **masked | {"custom_mask": mask[:, :1]})
