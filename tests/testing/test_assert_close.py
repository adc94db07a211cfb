"""The judge on a caller's own tensors."""

import re
import sys

import pytest
import torch
from hypothesis import given

import kvgate
from kvgate.adapters.oracle import Reference
from kvgate.properties.inputs.build import build
from kvgate.properties.judge import sampling
from kvgate.properties.memory.placed import PlacedBatch
from tests.faults import in_numerics, in_visibility
from tests.faults.correlated import FAMILIES, call, step
from tests.faults.sound import AllAtOnce, FoldedQuery, Online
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


@pytest.mark.filterwarnings("ignore:kvgate")
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.parametrize("kernel", [AllAtOnce, FoldedQuery], ids=lambda kernel: kernel.__name__)
def test_correlated_rounding_raises_no_alarm(kernel, family):
    output, lse, batch = call(kernel(), step(kv_dtype="fp8", k_scale=0.3, v_scale=0.037), family)
    kvgate.assert_close(output, lse=lse, **batch)


def test_without_the_correlations_it_would(monkeypatch):
    monkeypatch.setattr("kvgate.properties.judge.statistics.correlated_sigma", lambda *_: 0.0)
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
        (lambda t: {"window": -1}, "window cannot be -1"),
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


def test_a_sample_is_announced_and_takes_in_a_row_of_nan(monkeypatch):
    monkeypatch.setattr(sampling, "_SCORES_ON_A_CPU", 10_000)
    output, tensors = plain_call(seqs=[(60, 300), (2, 9)])
    with pytest.warns(match=r"only a sample of \d+ of the 62 queries"):
        kvgate.assert_close(output, **tensors)
    for token in range(0, 62, 10):
        spoilt = output.clone()
        spoilt[token, 1, 1] = torch.inf
        with (
            pytest.warns(match="sample"),
            pytest.raises(kvgate.Mismatch, match=f"query {token % 60} "),
        ):
            kvgate.assert_close(spoilt, **tensors)


def test_a_large_output_is_judged_in_parts(monkeypatch):
    monkeypatch.setattr("kvgate.properties.judge.judge._ELEMENTS_AT_ONCE", 1000)
    monkeypatch.setattr("kvgate.properties.judge.bounds.SCORES_AT_ONCE", 1000)
    output, tensors = plain_call()
    kvgate.assert_close(output, **tensors)
    output[8, 3] *= 2
    with pytest.raises(kvgate.Mismatch, match=r"sequence 1, query 7 \(position 88\), head 3"):
        kvgate.assert_close(output, **tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
def test_memory_follows_the_pages_used_and_not_the_pool(tmp_path):
    script = """
import resource, torch, kvgate
from kvgate.core.memory import reserve
pool = torch.frombuffer(reserve(2**35), dtype=torch.bfloat16).view(-1, 16, 2, 64)
table = torch.randperm(len(pool))[:64][None]
pool[table[0]] = torch.randn(64, 16, 2, 64).bfloat16()
output = pool[table[0]].double().mean((0, 1))[None].bfloat16()
kvgate.assert_close(output, query=output * 0, key_cache=pool, value_cache=pool,
                    block_table=table, seq_lens=[1024])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    run = python("-c", script, cwd=tmp_path)
    assert int(run.stdout) < 2**20, run.stderr  # KiB, beside a pool of 32 GiB
