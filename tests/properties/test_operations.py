"""The operations beside attention, and the life cycle."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvgate
from kvgate import Case
from kvgate.properties.spec import casefile, script
from kvgate.properties.strategies import suite
from kvgate.reference import rope
from kvgate.runner.check import check
from kvgate.runner.protocol import Target
from kvgate.runner.replay import replay
from kvgate.runner.run import Settings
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
