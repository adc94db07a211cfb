"""The quick profile catches every planted fault, and no sound kernel."""

import pytest

from kvgate.properties import registry
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features import METHOD_FEATURES
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.protocol import Target
from tests.faults.registry import every_fault
from tests.faults.sound import SOUND, SOUND_SPARSE, RoundsGroupScales
from tests.helpers import HAS_TRITON, needs_triton

FAULTS = every_fault()
# A whole run meets these faults late. A property has the same cases when it is run alone.
_CAUGHT_BY = {
    "serving_sizes": [
        "MaskedTilesCountFromKeyZero",
        "RowsOnACappedGridAxis",
        "DecodeNeverMasksTileZero",
    ],
    "extremes": [
        "TritonFiniteMinusInfinity",
        "Bfloat16ValuesThroughFloat16",
        "TanhFromTwoExponentials",
        "UnnormalisedSumsInHalf",
        "MinusABillionAsInfinity",
        "MaximumStartsAtZero",
    ],
    "visibility": [
        "LengthsInSixteenBits",
        "AtMost256Sequences",
        "ListsInSixteenBits",
        "ReducerSkipsLateSplits",
        "TritonTileCrossesPageEdge",
        "TritonEmptyRowDividesByZero",
        "TritonDiagonalTileUnmasked",
        "TritonPrefetchLeavesTheTable",
    ],
    "write": [
        "CoreKeepsItsFirstHead",
        "TritonFnuzNegativeZero",
        "TritonWritesSlotMinusOne",
        "NoClamp",
        "NegativeUnderflowBecomesNan",
    ],
    "addressing": ["TritonPageIdNotWidened", "TritonWriteOffsetNarrowed"],
    "poison": ["AbsentKeysTimesZero", "TritonLoadsWholeTiles"],
    "accuracy": ["SinkAddedInEverySplit", "Fp8AccumulatorLosesBits"],
    "plan": ["CounterStaysWhenWorkIsHandedOut"],
}
PROPERTY_OF = {name: [property] for property, names in _CAUGHT_BY.items() for name in names}
# One for each way of reaching a cause. The scorecard diagnoses them all.
NAMED = [
    "TopLeftCausal",
    "LseInBaseTwo",
    "FloorsAfterDividing",
    pytest.param("FirstHeadsBlocksForAll", marks=pytest.mark.sweep),
    pytest.param("MasksByLocalPositions", marks=pytest.mark.sweep),
    pytest.param("WindowInclusive", marks=pytest.mark.sweep),
    pytest.param("CacheScalesSwapped", marks=pytest.mark.sweep),
    pytest.param("ValueScaleTwoPercentOff", marks=pytest.mark.sweep),
    pytest.param("KvHeadByRemainder", marks=pytest.mark.sweep),
    pytest.param("CrossAttentionOvershoots", marks=pytest.mark.sweep),
    pytest.param("WindowAssumesPagesInOrder", marks=pytest.mark.sweep),
    pytest.param("PageIdsInSixteenBits", marks=pytest.mark.sweep),
    pytest.param("WholeLastPageTimesZero", marks=pytest.mark.sweep),
    pytest.param("MaximumStartsAtZero", marks=pytest.mark.sweep),
    pytest.param("DividesByAnEmptySum", marks=pytest.mark.sweep),
    pytest.param("MinusOneWrapsAround", marks=pytest.mark.sweep),
    pytest.param("TiesAwayFromZero", marks=pytest.mark.sweep),
    pytest.param("PlanKeptFromWarmUp", marks=pytest.mark.sweep),
    pytest.param("TritonClearsTheNextHeadsOutput", marks=[pytest.mark.sweep, needs_triton]),
]


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, pool):
    if name.startswith("Triton") and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    properties = PROPERTY_OF.get(name, registry.case_types())
    settings = Settings(properties=properties, fail_fast=True, effort=Effort(findings=0))
    result = check(pool, Target(FAULTS[name].target), settings)
    assert result.findings, "a false pass"
    # A fault that no longer fits the code it was planted in would raise, and prove nothing.
    assert result.findings[0].failure.code != "raised" or "raised" in FAULTS[name].causes


@pytest.mark.parametrize("name", NAMED)
def test_a_planted_fault_is_named(name, pool):
    result = check(pool, Target(FAULTS[name].target), Settings(fail_fast=True))
    assert result.findings[0].diagnosis.cause in FAULTS[name].causes


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", SOUND, ids=lambda kernel: kernel.__name__)
def test_a_sound_kernel_passes_where_rounding_matters_most(kernel, pool):
    settings = Settings(properties=("accuracy", "extremes"))
    result = check(pool, Target(f"{kernel.__module__}:{kernel.__name__}"), settings)
    assert result.findings == []
    assert result.cases > 250


@pytest.mark.sweep
@pytest.mark.parametrize(
    "target",
    [pytest.param("reference", marks=pytest.mark.outside_ci), "tests.faults.sound:AllAtOnce"],
)
def test_the_most_exact_and_the_least_exact_pass_everything(target, pool):
    result = check(pool, Target(target), Settings())
    assert (result.findings, result.passed) == ([], True)
    skipped = result.skipped.keys() & registry.properties_of(Case)
    assert skipped == ({"plan"} if target == "reference" else {*METHOD_FEATURES})


@pytest.mark.sweep
@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(x, marks=pytest.mark.outside_ci) if x is RoundsGroupScales else x
        for x in SOUND_SPARSE
    ],
    ids=lambda kernel: kernel.__name__,
)
def test_a_sound_kernel_of_a_sparse_model_passes(kernel, pool):
    result = check(pool, Target(f"{kernel.__module__}:{kernel.__name__}"), Settings())
    assert (result.findings, result.passed) == ([], True)
