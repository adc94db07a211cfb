"""The quick profile catches every planted fault, and no sound kernel."""

import pytest

from kvgate.core.vocabulary import PROPERTIES
from kvgate.runner.check import Settings, check
from kvgate.runner.protocol import Target
from tests.faults.registry import every_fault
from tests.faults.sound import SOUND
from tests.helpers import HAS_TRITON, needs_triton

FAULTS = every_fault()
# One for each way of reaching a cause. The scorecard diagnoses them all.
NAMED = [
    "TopLeftCausal",
    "WindowInclusive",
    "CacheScalesSwapped",
    "ValueScaleTwoPercentOff",
    "LseInBaseTwo",
    "KvHeadByRemainder",
    "CrossAttentionOvershoots",
    "WindowAssumesPagesInOrder",
    "PageIdsInSixteenBits",
    "WholeLastPageTimesZero",
    "MaximumStartsAtZero",
    "DividesByAnEmptySum",
    "MinusOneWrapsAround",
    "TiesAwayFromZero",
    "PlanKeptFromWarmUp",
    pytest.param("TritonClearsTheNextHeadsOutput", marks=needs_triton),
]
# These show late. Asking only the property that finds them runs fewer of the same cases.
FOUND_BY = {
    "TritonWindowFromTheTilesFirstRow": "visibility",
    "TritonDiagonalTileUnmasked": "visibility",
    "ReducerSkipsLateSplits": "visibility",
    "LargeWindowLosesAKey": "visibility",
    "ChunkSlides": "visibility",
    "LengthsInSixteenBits": "visibility",
    "AtMost256Sequences": "visibility",
    "RangeIncludesItsEnd": "visibility",
    "TreeTakenAsAChain": "visibility",
    "LastKeyOfAFullTileDropped": "visibility",
    "OnePageIdPerTile": "visibility",
    "SixteenBitAccumulator": "accuracy",
    "OutputTruncated": "accuracy",
    "TritonFiniteMinusInfinity": "extremes",
    "TanhFromTwoExponentials": "extremes",
    "UnnormalisedSumsInHalf": "extremes",
    "Bfloat16ValuesThroughFloat16": "extremes",
    "SinkLeftOutOfTheMaximum": "extremes",
    "MinusABillionAsInfinity": "extremes",
    "MaximumStartsAtZero": "extremes",
    "TritonPageIdNotWidened": "addressing",
    "TritonWriteOffsetNarrowed": "addressing",
    "SinkAddedInEverySplit": "addressing",
    "PageTimesStrideIn32Bits": "addressing",
    "NoClamp": "write",
    "OnlyTheFirstTileOfARow": "write",
    "OneScaleForAllOfATokensHeads": "write",
    "OrderOfSumsVaries": "repeat",
    "SplitsDependOnTheBatch": "neighbours",
    "TokenScaleOfThePagesFirstSlot": "life_cycle",
    "AlibiWithoutAbsoluteValue": "life_cycle",
    "DecodeDropsAlibi": "life_cycle",
    "SmallBatchesAlwaysCausal": "life_cycle",
    "FnuzReadAsFn": "life_cycle",
    "Fp8AccumulatorLosesBits": "split_merge",
    "PrefetchesASpareColumn": "poison",
    "LargeSoftcapDropped": "needles",
    "SinksDropped": "needles",
    "LseLeavesOutTheSink": "needles",
    "ScaleOnePercentOff": "needles",
    "MaximumTakenBeforeMasking": "chunking",
    "NegativeUnderflowBecomesNan": "chunking",
    "TritonFnuzNegativeZero": "chunking",
    "FusedStepAttendsBeforeItWrites": "fused_step",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, pool):
    if name.startswith("Triton") and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    properties = [FOUND_BY[name]] if name in FOUND_BY else PROPERTIES
    settings = Settings(properties=properties, fail_fast=True, shrink=False)
    result = check(pool, Target(FAULTS[name].target), settings)
    assert result.findings, "a false pass"
    # A fault that no longer fits the code it was planted in would raise, and prove nothing.
    assert result.findings[0].failure.code != "raised" or "raised" in FAULTS[name].causes


@pytest.mark.parametrize("name", NAMED)
def test_a_planted_fault_is_named(name, pool):
    result = check(pool, Target(FAULTS[name].target), Settings(fail_fast=True))
    assert result.findings[0].diagnosis.cause in FAULTS[name].causes


@pytest.mark.parametrize("kernel", SOUND, ids=lambda kernel: kernel.__name__)
def test_a_sound_kernel_passes_where_rounding_matters_most(kernel, pool):
    settings = Settings(properties=("accuracy", "extremes"))
    result = check(pool, Target(f"{kernel.__module__}:{kernel.__name__}"), settings)
    assert result.findings == []
    assert result.cases > 250


@pytest.mark.parametrize("target", ["reference", "tests.faults.sound:AllAtOnce"])
def test_the_most_exact_and_the_least_exact_pass_everything(target, pool):
    result = check(pool, Target(target), Settings())
    assert (result.findings, result.passed) == ([], True)
    undeclared = {"rope_write", "page_copy", "merge_states", "fused_step"}
    assert set(result.skipped) == (set() if target == "reference" else undeclared)
