"""A sweep has every length that it claims, judges each, and shrinks to the sequence that fails."""

import itertools

import pytest

import kvgate
from kvgate import Case
from kvgate.core.launches import Trace
from kvgate.properties.ops.attention.checks import shared_pages
from kvgate.properties.ops.attention.strategies import sweeps
from kvgate.properties.search.suite import PROFILES
from kvgate.properties.spec import casefile
from kvgate.runner.triage.shrink import Shrinker
from kvgate.runner.workers.answers import verdict_on
from tests.faults.model import EVERYTHING, Model
from tests.helpers import needs_triton
from tests.properties.test_causes import under_test

SQUARE = Case(seqs=[(6, 46)], head_size=16, sweep={"queries": 5, "contexts": 20, "batch": 30})
CROSS = {"attn_type": "encoder_decoder", "causal": False, "cached": True}
ENCODER = {"attn_type": "encoder_only", "causal": False, "seqs": [(46, 46)]}


class WrongOnOneShape(Model):
    def sequence(self, b, seq, start, end, keys):
        self.queries = end - start
        return super().sequence(b, seq, start, end, keys)

    def loaded(self, b, keys):
        return keys - ((self.queries, keys) == (3, 34))


class WrongOnOneLength(Model):
    def loaded(self, b, keys):
        return keys - (keys == 43)


class WrongInBatchesOfSeven(Model):
    def loaded(self, b, keys):
        return keys - (len(b.seq_lens) == 7)


def test_the_calls_hold_every_shape_and_every_size_of_batch():
    case = SQUARE.but(sweep={"queries": 3, "contexts": 50, "batch": 9, "batches": 4})
    calls = [batch.seqs for batch in case.batches()]
    wanted = {(q, q + context) for q in (4, 5, 6) for context in range(41)}
    assert set(itertools.chain(*calls)) == wanted
    assert {len(seqs) for seqs in calls} == {6, 7, 8, 9}
    assert case.swept_shapes == len(wanted)


@pytest.mark.parametrize("target", ["reference", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize(
    "layer",
    [
        {"window": 9, "page_size": 7, "sinks": True, "gqa_ratio": 3, "kv_heads": 2},
        {"kv_dtype": "float8_e4m3fn", "k_scale": 0.3, "v_scale": 0.037, "csr": True},
        {"kv_dtype": "int8", "scaling": "token_head", "chunk": 16, "alibi": True},
        {"latent": True, "head_size": 112, "value_size": 96, "shares_cache": True},
        {"causal": False, "window": 3, "alibi": True, "gqa_ratio": 2},
        {"causal": False, "causal_flags": True},
        CROSS | {"kv_dtype": "float8_e4m3fn"},
        ENCODER | {"window": 5, "alibi": True, "sinks": True},
    ],
)
def test_a_sound_kernel_passes(target, layer):
    if target == "reference" and layer.get("latent"):
        layer |= {"head_size": 576, "value_size": 512}
    small = SQUARE.but(sweep={"queries": 2, "contexts": 5, "batch": 4}, **layer)
    kvgate.check_case(target, small, device="cpu")


@pytest.mark.parametrize(
    ("backend", "case", "words"),
    [
        (WrongOnOneShape, SQUARE, "in 3 queries on 34 keys"),
        (WrongInBatchesOfSeven, SQUARE.but(sweep={"batch": 9, "batches": 9}), "in a batch of 7"),
    ],
)
def test_a_failure_is_placed_and_shrinks_to_an_ordinary_case(backend, case, words):
    tested = under_test(backend)
    (failure,) = verdict_on(tested, case).failures
    assert words in failure.message
    shrinker = Shrinker(
        lambda cases: [verdict_on(tested, each) for each in cases],
        *(1, tested.capabilities.simplest(), float("inf"), lambda *_: True),
    )
    *_, (smallest, _) = shrinker.smaller(case, failure)
    assert smallest.sweep is None
    assert smallest.seqs == ((3, 34),) if backend is WrongOnOneShape else len(smallest.seqs) == 7


@pytest.mark.parametrize("mask", [{"causal": False, "window": 4}, CROSS, ENCODER])
def test_one_wrong_length_shows_under_a_mask_that_is_not_causal(mask):
    (failure,) = verdict_on(under_test(WrongOnOneLength), SQUARE.but(**mask)).failures
    assert "43" in failure.message.rpartition(" in ")[0]


def test_a_sweep_that_stops_early_does_not_pass(monkeypatch):
    compared = shared_pages.excess
    monkeypatch.setattr(shared_pages, "excess", lambda *given: compared(*given) + 2)
    assert verdict_on(under_test(Model), SQUARE).status == "inconclusive"


def test_the_backend_is_asked_about_each_call():
    class Small(Model):
        def unsupported(self, case):
            return "too many sequences" if len(case.seqs) > 29 else None

    assert verdict_on(under_test(Small), SQUARE).reason == "too many sequences"


def test_a_backend_that_writes_in_forward_is_swept_unless_it_cannot_skip_a_slot():
    class Fused(WrongOnOneShape):
        capabilities = kvgate.Capabilities(**EVERYTHING, forward_writes_cache=True)

    class FindsItsOwnSlots(Fused):
        def unsupported(self, case):
            return "it skips no slot" if "skipped_slots" in case.hazards else None

    assert verdict_on(under_test(Fused), SQUARE).status == "failed"
    assert verdict_on(under_test(FindsItsOwnSlots), SQUARE).reason == "it skips no slot"


def test_a_sweep_survives_a_file_and_its_own_repr(tmp_path):
    (tmp_path / "case.json").write_text(casefile.dumps(SQUARE))
    assert casefile.load(tmp_path / "case.json") == eval(repr(SQUARE)) == SQUARE


@pytest.mark.parametrize(
    "change",
    [
        {"tree": True},
        {"inputs": "randn"},
        {"padding": 1},
        CROSS | {"cached": False},
        CROSS | {"seqs": [(6, 5)]},
    ],
)
def test_a_sweep_that_cannot_be_cut_from_one_step_is_refused(change):
    assert "a sweep needs" in SQUARE.but(**change).contradiction()


def test_a_non_causal_sweep_that_the_oracle_cannot_afford_is_refused():
    wide = SQUARE.but(seqs=[(3000, 3000)], sweep={"queries": 3000})
    assert wide.contradiction() is None
    assert "more than 2^32 scores" in wide.but(causal=False).contradiction()


def test_a_gpu_sweeps_twice_the_largest_tile_in_both_directions():
    traced = [(Case(seqs=[(9, 40)], window=400), Trace({"attend": (16, 64)}))]
    found = sweeps.cases(Model.capabilities, traced, [], PROFILES["quick", True], 0)
    square = max(found, key=lambda case: case.swept_shapes)
    assert len(square.sweep.query_range(square.seqs[0])) == 130
    assert square.sweep.context_range(square.seqs[0]) == range(400, 530)
