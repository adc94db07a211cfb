"""What is drawn: everything declared, nothing else, and the same again for a seed."""

import hashlib
from functools import cache
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvgate import Capabilities, Case
from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.properties import operations, registry
from kvgate.properties.ops.attention.checks.effects import effective_hazards
from kvgate.properties.ops.attention.features import DECLARABLE
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.memory.placed import PlacedBatch
from kvgate.properties.search import suite
from kvgate.reference.cache import bits
from tests.faults.model import EVERYTHING
from tests.helpers import python
from tests.release.tensors import RELEASED_FIELDS

ALL = Capabilities(**EVERYTHING | {"features": DECLARABLE})
FAR = {name for name, hazard in HAZARDS.items() if hazard.kind == "addresses"}
QUICK = suite.PROFILES["quick", False]


@cache
def quick(capabilities):
    suites = (
        suite.suite(capabilities, lambda case: None, name, QUICK, 0)
        for name in registry.properties_of(ALL.CASE)
    )
    return [case for each in suites for case in each.cases]


def test_the_quick_profile_reaches_every_edge():
    cases = quick(ALL)
    assert {1, 7, 16, 544, 1024} <= {case.page_size for case in cases}
    assert {8, 40, 72, 80, 96, 256} <= {case.head_size for case in cases}
    assert {1, 3, 5, 7, 24, 64} <= {case.gqa_ratio for case in cases}
    assert {name for case in cases for name in case.hazards} == set(HAZARDS)
    assert {case.inputs for case in cases} == {*vocabulary.INPUTS, "close_scores"}
    assert max(case.max_seq_len for case in cases) > 2**16
    assert max(len(case.seqs) for case in cases) > 512
    pairs = {(a, b, case.fp8) for case in cases for a in case.features for b in case.features}
    scoring = "alibi", "non_causal", "sinks", "softcap", "window"
    assert set(product(scoring, scoring, (False, True))) <= pairs


def test_nothing_undeclared_or_assumed_is_drawn():
    narrow = Capabilities(
        page_sizes=[48],
        head_sizes=lambda size: size % 56 == 0,
        max_query_len=1,
        assumes=vocabulary.ASSUMPTIONS,
    )
    cases = quick(narrow)
    assert len(cases) > 500
    assert {(c.page_size, c.head_size % 56, c.max_query_len, c.features, c.fp8) for c in cases} == {
        (48, 0, 1, frozenset(), False)
    }
    assert not any(case.has_empty_rows for case in cases)
    for case in cases[::25]:
        batch = PlacedBatch(case, build(case), "nhd", "cpu").batch
        assert all(x.is_contiguous() for x in vars(batch).values() if isinstance(x, torch.Tensor))
        assert batch.block_table.shape[1] * 48 >= case.max_seq_len + 256
        assert len(batch.key_cache) > 1000 or batch.value_cache.isfinite().all()


def test_refusals_are_counted_and_made_up_for():
    drawn = suite.suite(ALL, lambda case: None if case.sinks else "no sink", "needles", QUICK, 0)
    assert drawn.refusals["no sink"] > 0
    assert all(case.sinks for case in drawn.cases)
    assert len(drawn.cases) >= operations.property_named("needles").cases / 2


def test_a_seed_fixes_the_cases():
    def drawn(seed):
        return suite.suite(ALL, lambda case: None, "needles", QUICK, seed).cases

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.sweep
def test_the_cases_depend_on_neither_hypothesis_nor_the_order_of_sets(tmp_path, monkeypatch):
    script = (
        "import hashlib, sys\n"
        "from kvgate.adapters.oracle import Reference\n"
        "from kvgate.properties.registry import properties_of\n"
        "from kvgate.properties.search.suite import PROFILES, suite\n"
        "c, quick = Reference.capabilities, PROFILES['quick', False]\n"
        "cases = [\n"  # as in the gate, each declared value is required under visibility
        "    suite(c, lambda _: None, name, quick, 0, name == 'visibility').cases\n"
        "    for name in properties_of(c.CASE)\n"
        "]\n"
        "print(hashlib.sha256(repr(cases).encode()).hexdigest(), 'hypothesis' in sys.modules)"
    )
    printed = set()
    for hash_seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        printed.add(python("-c", script, cwd=tmp_path).stdout)
    assert [line.split()[1] for line in printed] == ["False"]


@pytest.mark.parametrize("property", ["visibility", "poison", "immutability", "write"])
def test_a_hazard_counts_as_covered_only_if_it_changes_the_batch(property):
    def given_to_the_backend(case):
        built = PlacedBatch(case, build(case), case.layout or "nhd", "cpu")
        memory = [bits(buffer.memory).numpy().tobytes() for buffer in built.buffers]
        views = [(x.shape, x.stride()) for x in built.tensors.values()]
        return memory, views

    cases = [case for case in quick(ALL) if case.property == property]
    cases = [x for x in cases if x.elements < 2**16 and not {*x.hazards} & FAR][::4]
    assert len(cases) >= 8
    for case in cases:
        counted = effective_hazards(case, ALL)
        for name in counted:
            without = case.but(hazards=[other for other in case.hazards if other != name])
            assert given_to_the_backend(without) != given_to_the_backend(case), (name, case)


@pytest.mark.parametrize(
    "fields",
    [
        {"hazards": ["nan_expired"]},  # there is no window
        {"hazards": ["nan_tail"], "seqs": [(1, 16)]},  # the last page is full
        {"hazards": ["strided_query"]},  # a gap between heads, with one head
        {"hazards": ["strided_table"], "csr": True},
    ],
)
def test_a_hazard_with_nothing_to_act_on_is_not_counted(fields):
    assert effective_hazards(Case(**fields), ALL) == ()


@given(st.data(), st.sampled_from(["visibility", "extremes", "poison"]))
def test_drawn_cases_keep_to_the_domain(data, property):
    choices = Choices(lambda low, high: data.draw(st.integers(low, high)))
    drawing = operations.drawing_for(ALL)
    case = drawing.step(choices, drawing.layer(choices, ALL), ALL, property, 40)
    if case.tokens:
        assert case.contradiction() is None
        placed = PlacedBatch(case, build(case), "nhd", "cpu")
        numbers = [
            x for each in placed.problem.sequences for x in (each.query, each.key, each.value)
        ]
        assert all((x.abs() <= 2**14).all() for x in numbers)
        slots = placed.slot_mapping[placed.slot_mapping >= 0]
        assert len(slots.unique()) == len(slots)
        table = placed.tensors["block_table"]
        assert 0 <= table.min() <= table.max() < placed.placement.pool


def digest(name):
    case = Case(
        property="write",
        inputs=name,
        kv_dtype="float8_e4m3fn",
        k_scale=0.3,
        kv_heads=2,
        gqa_ratio=3,
        head_size=24,
        alibi=True,
        sinks=True,
        seqs=((2, 40), (3, 19)),
        hazards=("shuffled_pages", "stale_ids"),
        seed=7,
    ).with_turn(7)
    batch = PlacedBatch(case, build(case), "nhd", "cpu").batch
    fields = (getattr(batch, name, None) for name in RELEASED_FIELDS.split())
    tensors = (bits(x).numpy().tobytes() for x in fields if isinstance(x, torch.Tensor))
    return hashlib.sha256(b"".join(tensors)).hexdigest()[:12]


DIGESTS = {
    "census": "4d9dd6d887bc",
    "keyed_census": "f9756c23334a",
    "needles": "782732ba308a",
    "randn": "97a81fd93878",
    "peaked": "24494ab48e56",
    "mean_v": "970f6adcbc09",
    "high_scores": "20f5365750d3",
    "highest_scores": "27b5cb45fa83",
    "low_scores": "b38fae97fe2d",
    "lowest_scores": "0d1e9312309b",
    "near_cap": "d7f59ebda4bf",
    "loud_sinks": "ce0dd8de20e2",
    "large_values": "60f4b00dcc8a",
    "small_values": "d53d0ca25b6c",
    "rounding_edges": "6661002c844f",
    "heavy_key": "df2a299c94de",
}


@pytest.mark.parametrize("name", vocabulary.INPUTS)
def test_a_case_file_rebuilds_the_same_tensors_for_ever(name):
    assert digest(name) == DIGESTS[name]


def test_a_target_that_compiles_each_shape_gets_few_shapes_and_many_numbers():
    def shapes_and_cases(arrays):
        c, profile = Capabilities(arrays=arrays), suite.PROFILES["quick", False]
        drawn = suite.suite(c, lambda case: None, "accuracy", profile, seed=0).drawn
        return len({(x.layer, x.seqs, x.padding, x.hazards) for x in drawn}), len(set(drawn))

    assert shapes_and_cases("jax") == (13, 130)
    assert shapes_and_cases("torch") == (130, 130)
