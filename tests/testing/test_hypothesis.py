"""`kvgate.strategies` and `kvgate.check_case`, as ordinary Hypothesis."""

import json
import sys
import time

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import DeadlineExceeded, Unsatisfiable

import kvgate
from kvgate import Capabilities, Case, strategies
from kvgate.adapters.oracle import Reference
from kvgate.core.vocabulary import ASSUMPTIONS
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.spec import casefile
from kvgate.testing.cases import _outside_the_default_deadline
from tests.faults.in_visibility import WindowInclusive
from tests.faults.sound import Online
from tests.helpers import ROOT, needs_triton, python

DECLARATIONS = {
    "everything": Reference.capabilities,
    "default": Capabilities(),
    "decode": Capabilities(max_query_len=1, page_sizes=[544], assumes=ASSUMPTIONS),
    "mla": Capabilities(requires={"mla"}, features={"lse"}, kv_dtypes={"fp8"}, max_query_len=4),
    "encoder": Capabilities(attn_types={"encoder_only"}, features={"window", "sinks"}),
    "cross": Capabilities(attn_types={"encoder_decoder"}, features={"page_copy", "sinks"}),
    "vectorized": Capabilities(
        layout="vectorized", kv_dtypes={"auto", "int8"}, requires={"window"}
    ),
    "odd": Capabilities(
        head_sizes=[7, 33], page_sizes=lambda n: n % 17 == 0, features={"rope_write"}
    ),
}


@pytest.mark.parametrize("name", DECLARATIONS)
@settings(max_examples=100)
@given(data=st.data())
def test_every_drawn_case_is_valid_and_declared(name, data):
    c = DECLARATIONS[name]
    case = data.draw(strategies.cases(c))
    assert (case.contradiction(), c.reasons_against(case)) == (None, [])
    assert eval(repr(case)) == case


@given(st.data())
def test_the_smaller_strategies_make_valid_cases_too(data):
    c = DECLARATIONS["vectorized"]
    layer = data.draw(strategies.layers(c))
    case = layer.but(seqs=data.draw(strategies.lengths(layer, c)))
    case = case.but(hazards=data.draw(strategies.hazards(case, c)))
    assert (case.contradiction(), c.reasons_against(case)) == (None, [])
    assert all(HAZARDS[name].applies(case) for name in case.hazards)
    assert data.draw(strategies.steps(layer, c, property="write")).layer == layer.layer
    assert data.draw(strategies.page_sizes(DECLARATIONS["odd"])) % 17 == 0
    assert data.draw(strategies.head_sizes(DECLARATIONS["odd"])) in (7, 33)


@settings(deadline=200)
@given(st.none())
def test_a_hypothesis_whose_clock_cannot_be_stopped_is_noticed(_):
    with pytest.MonkeyPatch.context() as patch, pytest.warns(match="deadline=None"):
        patch.setitem(sys.modules, "hypothesis.internal.conjecture.junkdrawer", object())
        _outside_the_default_deadline().__enter__()


def test_scratch_memory_that_was_never_written_shows_in_this_process_too():
    class ReadsScratch(Online):
        def accumulate(self, b, acc, product):
            return acc + product + 0 * torch.empty(1)

    with pytest.raises(kvgate.Mismatch, match="non-finite-output"):
        kvgate.check_case(ReadsScratch(), Case(seqs=[(1, 70)]), device="cpu")
    assert torch.get_deterministic_debug_mode() == 0


def test_a_declared_feature_that_is_always_refused_is_no_pass():
    class RefusesWindows(Online):
        capabilities = Capabilities(features={"window", "lse"}, page_sizes=[16], head_sizes=[16])

        def unsupported(self, case):
            return "no windows" if case.window else None

    @settings(phases=["generate"])
    @given(strategies.cases(RefusesWindows))
    def test(case):
        kvgate.check_case(RefusesWindows(), case, device="cpu")

    with pytest.raises(ValueError, match=r"refused \(no windows\), so nothing was judged"):
        test()


def test_a_failure_is_shrunk_reported_and_remembered():
    tried = []

    @settings(database=InMemoryExampleDatabase(), derandomize=False, max_examples=300)
    @given(strategies.cases(Capabilities(features={"window"}), properties=["visibility"]))
    def test(case):
        tried.append(case)
        kvgate.check_case(WindowInclusive(), case, device="cpu")

    with pytest.raises(kvgate.Mismatch, match="cause: window-off-by-one") as caught:
        test()
    assert "which it must not see" in str(caught.value)
    smallest = casefile.parse(json.loads(str(caught.value).rpartition("case: ")[2]))
    assert (smallest.heads, len(smallest.seqs), smallest.features) == (1, 1, {"window"})
    last = tried[-1]
    tried.clear()
    with pytest.raises(AssertionError):
        test()
    assert tried[0] == last


def test_a_slow_kernel_misses_only_a_deadline_that_its_test_sets():
    class Slow(Online):
        def forward(self, b):
            time.sleep(0.4)
            return super().forward(b)

    def run(deadline):
        @settings(deadline=deadline, database=None)
        @given(st.just(Case()))
        def test(case):
            kvgate.check_case(Slow(), case, device="cpu")

        test()

    run(settings.get_profile("default").deadline)
    with pytest.raises(DeadlineExceeded):
        run(100)


def test_a_case_that_is_not_judged_never_passes():
    class Refuses(Online):
        def unsupported(self, case):
            return "not today"

    with pytest.raises(ValueError, match="was not checked: not today"):
        kvgate.check_case(Refuses, Case(), device="cpu")
    with pytest.raises(ValueError, match="the feature tree_mask is not declared"):
        kvgate.check_case(Online(), Case(tree=True), device="cpu")

    class RefusesOneKey(Online):
        def unsupported(self, case):
            return "not today" if case.keys == 1 else None

    @settings(max_examples=2, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([Case(), Case(seed=1)]))
    def test(case):
        kvgate.check_case(RefusesOneKey(), case, device="cpu")

    with pytest.raises(Unsatisfiable):
        test()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"properties": ["visiblity"]}, "did you mean 'visibility'"),
        ({"properties": ["encoder"]}, "have no case of encoder"),
        ({"block_sizes": [16]}, "did you mean 'page_sizes'"),
    ],
)
def test_a_bad_narrowing_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        strategies.cases(Capabilities(), **arguments)


@pytest.mark.sweep
@needs_triton
def test_a_triton_kernel_needs_no_set_up_and_no_settings(tmp_path):
    """In a process that imports the kernel first, under Hypothesis's default deadline."""
    (tmp_path / "test_mine.py").write_text(
        f"import sys, time\nsys.path.append({str(ROOT / 'examples')!r})\n"
        "from hypothesis import given, settings\n"
        "import kvgate, decode_kernel\n"
        "@settings(max_examples=15)\n"
        "@given(kvgate.strategies.cases(decode_kernel.test_sound, properties=['visibility']))\n"
        "def test_right(case):\n"
        "    kvgate.check_case(decode_kernel.test_sound, case, device='cpu')\n"
        "def test_wrong():\n"
        "    case = kvgate.Case(page_size=544, seqs=[(1, 700)], hazards=['shuffled_pages'], "
        "seed=3)\n"
        "    kvgate.check_case(decode_kernel.test_buggy, case, device='cpu')\n"
    )
    run = python("-m", "pytest", "-q", "test_mine.py", cwd=tmp_path)
    assert "1 failed, 1 passed" in run.stdout, run.stdout
    assert "kvgate.Mismatch: FAIL  visibility" in run.stdout
