"""The operations beside attention, and the life cycle."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvgate
from kvgate import Case
from kvgate.adapters.oracle import Reference
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.ops.attention import script
from kvgate.properties.search import suite
from kvgate.properties.spec import casefile
from kvgate.reference import rope
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.search.replay import replay
from kvgate.runner.workers.answers import InProcess
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.faults.in_extras import Copy, Merge, Rope
from tests.faults.model import Model
from tests.helpers import verdict


@pytest.mark.parametrize(
    ("backend", "property"), [(Rope, "rope_write"), (Copy, "page_copy"), (Merge, "merge_states")]
)
def test_one_operation_is_gated_alone(backend, property, pool):
    result = check(pool, Target(f"{backend.__module__}:{backend.__name__}"), Settings())
    assert (result.passed, list(result.properties)) == (True, [property])
    assert result.cases >= 20


class DeclaresOnly(Model):
    capabilities = kvgate.Capabilities(features={"page_copy"})


def test_a_declared_operation_must_be_defined(pool):
    result = check(pool, Target(f"{__name__}:DeclaresOnly"), Settings())
    assert "does not define copy_pages" in result.error


class Writes(kvgate.Backend):
    update_cache, write, live, source = Model.update_cache, Model.write, Model.live, Model.source
    scatter = Model.scatter


class Misspelled(Writes):
    def foward(self, b):
        return b.output.zero_()


class WriteMisspelled(kvgate.Backend):
    forward = Reference.forward

    def update_kv_cache(self, b): ...


class DeclarationMisspelled(Writes):
    capabilites = kvgate.Capabilities(page_sizes=[544])


class MisspelledOverride(Model):
    def forwrad(self, b): ...


class Callable(Writes):
    def __call__(self, b): ...


class BareFeatures(Model):
    features = ("window",)


class WindowWithoutForward(Writes):
    capabilities = kvgate.Capabilities(features={"window"})


def declaring(**capabilities):
    return type("Declaring", (Reference,), {"capabilities": kvgate.Capabilities(**capabilities)})


NEVER_JUDGED = {
    "defines `foward` but not `forward`": Misspelled,
    "defines `update_kv_cache` but not `update_cache`": WriteMisspelled,
    "defines `capabilites` but not `capabilities`": DeclarationMisspelled,
    "defines `forwrad` but not `forward`": MisspelledOverride,
    "defines `__call__` but not `forward`": Callable,
    "defines `features` but not `capabilities`": BareFeatures,
    "declares window, but does not define forward": WindowWithoutForward,
    '"rope_write" is declared, but': declaring(requires={"mla"}, features={"rope_write"}),
    '"indexer_topk" is declared, but': declaring(kv_heads=[8], features={"indexer_topk"}),
    '"indexer_logits" is declared': declaring(
        requires={"token_sparse"}, features={"indexer_logits"}
    ),
    "alibi is declared, but": declaring(attn_types={"encoder_decoder"}, features={"alibi"}),
    "page_size 7 is declared, but": declaring(layout="vectorized", page_sizes=[7, 16]),
}


@pytest.mark.parametrize("words", NEVER_JUDGED)
def test_what_would_never_be_judged_stops_the_gate_and_a_given_test(words):
    backend = NEVER_JUDGED[words]
    with Pool(workers=InProcess(BackendUnderTest(backend(), backend.capabilities))) as pool:
        assert words in check(pool, Target(), Settings()).error
    with pytest.raises(ValueError, match=words):
        kvgate.strategies.cases(backend)


def test_a_property_that_is_asked_for_by_name_is_drawn_or_refused():
    with pytest.raises(ValueError, match="no case of encoder"):
        kvgate.strategies.cases(Model, properties=["write", "encoder"], attn_types=["decoder"])


class TakesTheFirstKeys(kvgate.Backend):
    capabilities = kvgate.Capabilities(features={"indexer_topk"}, topk_sizes=[2048], head_sizes=[8])

    def indexer_topk(self, b):
        seen = Reference().indexer_logits(b).isfinite().sum(1, keepdim=True)
        first = torch.arange(b.index_topk)
        return first.where(first < seen, -1)


def test_a_top_k_proves_nothing_on_rows_with_no_more_than_k_keys():
    case = Case(property="indexer_topk", inputs="randn", head_size=8, index_topk=2048)
    judged = verdict(TakesTheFirstKeys(), case.but(seqs=[(2, 2048), (1, 9)]))
    assert judged.reason == "choosing the first k keys would have passed"


@given(kvgate.strategies.cases(TakesTheFirstKeys))
def test_every_drawn_top_k_has_a_choice_to_make(case):
    assert case.max_seq_len > case.index_topk
    assert verdict(TakesTheFirstKeys(), case).status != "passed"


def test_a_write_proves_nothing_if_no_slot_had_to_change():
    cases = (Case(property="write", hazards=["skipped_slots"], seed=seed) for seed in range(9))
    reasons = {verdict(Model(), case).reason for case in cases}
    assert reasons == {"", "leaving the cache untouched would have passed"}


def test_a_check_that_shows_nothing_does_not_pass(monkeypatch):
    empty = operations.property_named("visibility")._replace(check=lambda *given: Judgement())
    monkeypatch.setattr(operations, "property_named", lambda name: empty)
    assert verdict(Model(), Case()).reason == "nothing was compared with the oracle"


class ImpreciseAndPicky(Model):
    def scale(self, b):
        return 1.002 * b.scale

    def unsupported(self, case):
        return "only seed 0" if case.seed else None


def test_a_statistical_failure_stands_if_the_runs_that_would_confirm_it_are_refused():
    case = Case(property="accuracy", inputs="randn", gqa_ratio=8, seqs=[(20, 300)])
    (failure,) = verdict(ImpreciseAndPicky(), case).failures
    assert failure.statistical


@pytest.mark.parametrize("style", ["neox", "gptj"])
def test_the_oracles_rotation_is_a_complex_product(style):
    x, angles = torch.randn(3, 2, 10, dtype=torch.float64), torch.randn(5, 3, dtype=torch.float64)
    at = torch.tensor([4, 0, 4])
    got = rope.rotate(x, at, torch.cat([angles.cos(), angles.sin()], 1), style)
    real, imaginary = ([0, 1, 2], [3, 4, 5]) if style == "neox" else ([0, 2, 4], [1, 3, 5])
    wanted = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[at, None]).exp()
    torch.testing.assert_close(torch.complex(got[..., real], got[..., imaginary]), wanted)
    assert torch.equal(got[..., 6:], x[..., 6:])


def test_quantisation_is_charged_apart_from_the_kernel():
    case = Case(property="accuracy", inputs="randn", seqs=((8, 90),))
    plain, e4m3, e5m2 = (
        verdict(Model(), case.but(kv_dtype=name)).error
        for name in ("auto", "float8_e4m3fn", "float8_e5m2")
    )
    assert plain.quantisation == 0 < e4m3.kernel < 1e-3 < 0.02 < e4m3.quantisation < 0.05
    assert 1.5 < e5m2.quantisation / e4m3.quantisation < 2.5


names, sizes = st.integers(0, 2), st.integers(0, 9)
lines = st.one_of(
    st.builds("admit {} {}".format, names, sizes),
    st.builds("step {}:{} {}:{}".format, names, sizes, names, sizes),
    st.builds("rollback {} {}".format, names, sizes),
    st.builds("fork {} {} {}".format, names, names, sizes),
    st.builds("evict {}".format, names),
    st.builds("free {}".format, names),
)


@given(
    st.lists(lines, max_size=30),
    st.sampled_from([{}, {"window": 3}, {"attn_type": "encoder_decoder", "causal": False}]),
)
def test_any_script_leaves_a_sound_kernel_right(more, layer):
    lines = "admit 0 5", "step 0:2", *more
    case = Case(property="life_cycle", inputs="randn", page_size=4, script=lines, **layer)
    assert verdict(Model(), case).status == "passed"


def test_drawn_life_cycles_do_all_that_a_server_does():
    profile = suite.PROFILES["full", False]._replace(layers=60)
    drawn = suite.suite(Model.capabilities, lambda case: None, "life_cycle", profile, 0)
    cases = drawn.drawn
    verbs = Counter(line.split()[0] for case in cases for line in case.script)
    assert set(verbs) == {"admit", "step", "rollback", "fork", "evict", "free"}
    assert any(isinstance(event, script.Copy) for case in cases for event in script.play(case))


def test_a_life_cycle_shrinks_to_a_few_lines_and_replays(pool, tmp_path):
    target = Target("tests.faults.in_extras:NeverRewritesASlot")
    finding = check(pool, target, Settings(properties=["life_cycle"], fail_fast=True)).findings[0]
    assert 3 <= len(finding.case.script) <= 5
    path = tmp_path / "case.json"
    path.write_text(casefile.dumps(finding.case))
    cases = {path: casefile.load(path)}
    assert replay(pool, target, cases).findings[0].failure == finding.failure
    assert replay(pool, Target("reference"), cases).passed


class CopiesAndAttends(Model):
    capabilities = kvgate.Capabilities(features={"page_copy"})
    copy_pages = Copy.copy_pages


def test_a_life_cycle_may_copy_pages_more_than_once():
    lines = "admit 0 2", "step 0:5", "fork 0 1 3", "step 1:1", "fork 0 2 3", "step 2:1"
    case = Case(property="life_cycle", script=lines)
    assert sum(isinstance(event, script.Copy) for event in script.play(case)) == 2
    assert verdict(CopiesAndAttends(), case).status == "passed"
