"""Each check, on its own, passes a sound kernel and fails one made to break it."""

import pytest
import torch

import kvgate
from kvgate import Case
from kvgate.adapters.oracle import Reference
from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Row, contrasted
from kvgate.core.vocabulary import LAYOUTS
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.diagnosis.tokens import name_token
from tests.faults import in_memory, in_numerics, in_visibility, in_writes
from tests.faults.at_serving_sizes import ScaledFp8Weights
from tests.faults.model import EVERYTHING, Model
from tests.faults.sound import KeyByKey, RoundedPartials
from tests.helpers import codes, verdict

SHUFFLED = ("shuffled_pages",)


class IgnoresTheTable(Model):
    def pages(self, b, seq, column):
        return column


class ReadsTheFirstSequence(Model):
    def pages(self, b, seq, column):
        return super().pages(b, 0, column)


class Drifts(Model):
    calls = 0

    def store(self, b, rows, output, keys):
        self.calls += 1
        super().store(b, rows, output * self.calls, keys)


class RemembersItsAnswer(Model):
    query = None

    def forward(self, b):
        if self.query is not b.query:
            self.query, self.answer = b.query, [x.clone() for x in super().forward(b)]
        return self.answer


@pytest.mark.parametrize(
    ("fault", "case", "code"),
    [
        *(
            (
                RemembersItsAnswer,
                Case(property="new_values", inputs="randn", seqs=((1, 9),), seed=seed),
                "wrong-output",
            )
            for seed in range(3)
        ),
        (Drifts, Case(property="repeat"), "answer-changed"),
        (IgnoresTheTable, Case(property="placement", seqs=((1, 99),)), "answer-changed"),
        (
            in_visibility.PageOffsetByBitMask,
            Case(property="page_size", page_size=7, seqs=((1, 6),)),
            "answer-changed",
        ),
        (
            ReadsTheFirstSequence,
            Case(property="neighbours", seqs=((1, 3), (1, 3))),
            "answer-changed",
        ),
        (in_visibility.TopLeftCausal, Case(property="chunking", seqs=((4, 4),)), "answer-changed"),
        (in_numerics.LseInBaseTwo, Case(property="split_merge", seqs=((1, 30),)), "answer-changed"),
        (in_visibility.PlanKeptFromWarmUp, Case(property="reuse", seqs=((1, 30),)), "wrong-output"),
        (
            in_visibility.SeesTheNextToken,
            Case(property="needles", inputs="needles", seqs=((30, 30),)),
            "wrong-output",
        ),
        (
            in_writes.NoEncoderGuard,
            Case(property="encoder", attn_type="encoder", causal=False),
            "raised",
        ),
        (
            in_memory.ScalesTheQueryInPlace,
            Case(property="immutability", inputs="randn"),
            "modified-input",
        ),
        (in_memory.StoresAWholeTileOfRows, Case(), "out-of-bounds"),
        (
            in_writes.MinusOneWrapsAround,
            Case(property="write", inputs="randn", padding=1, hazards=("nan_padding",)),
            "stray-write",
        ),
    ],
)
def test_a_property_has_a_fault_that_only_it_needs_to_see(fault, case, code):
    assert verdict(Model(), case).status == "passed"
    assert code in codes(fault(), case)


@pytest.mark.parametrize(
    ("judge", "inputs", "spoil"),
    [
        ("element", "randn", lambda x: x.flatten()[:1].add_(0.008)),
        ("aggregate", "randn", lambda x: x.add_(0.0015 * torch.randn(x.shape).sign())),
        ("output factor", "mean_v", lambda x: x.mul_(1.008)),
        ("truncation", "mean_v", lambda x: x.mul_(0.9975)),
    ],
)
def test_each_statistical_judge_sees_what_the_worst_case_cannot(judge, inputs, spoil):
    class Spoilt(Model):
        def store(self, b, rows, output, keys):
            output = output.contiguous()
            spoil(output)
            super().store(b, rows, output, keys)

    case = Case(property="accuracy", inputs=inputs, dtype="bfloat16", seqs=((64, 300),))
    result = verdict(Spoilt(), case)
    assert [failure.code for failure in result.failures] == ["imprecise-output"]
    assert result.margins["worst case"] < 1 < result.margins[judge]


def test_rounded_fp8_weights_are_not_taken_for_a_wrong_softmax_scale():
    class ScaleTenPercentOff(ScaledFp8Weights):
        def scale(self, b):
            return 1.1 * super().scale(b)

    case = Case(
        property="accuracy", inputs="randn", kv_dtype="fp8_e4m3", fp8_query=True, head_size=256
    )
    for seed in range(20):
        margins = verdict(ScaledFp8Weights(), case.but(seqs=[(1, 2)], seed=seed)).margins
        assert margins["softmax scale factor"] < 1
    wrong = verdict(ScaleTenPercentOff(), case.but(seqs=[(8, 100)]))
    assert (wrong.status, wrong.margins["softmax scale factor"] > 1) == ("failed", True)


def test_a_statistical_failure_that_does_not_repeat_is_chance():
    class OnceUnlucky(Model):
        factor = 1.008

        def store(self, b, rows, output, keys):
            super().store(b, rows, output * self.factor, keys)
            self.factor = 1

    case = Case(property="accuracy", inputs="mean_v", dtype="bfloat16", seqs=((64, 300),))
    assert verdict(OnceUnlucky(), case).status == "passed"


def test_a_hard_failure_in_a_confirmation_run_counts():
    class NanTheSecondTime(Model):
        factor = 1.008

        def store(self, b, rows, output, keys):
            super().store(b, rows, output * self.factor, keys)
            self.factor = torch.nan

    case = Case(property="accuracy", inputs="mean_v", dtype="bfloat16", seqs=((64, 300),))
    assert codes(NanTheSecondTime(), case) == ["non-finite-output"]


def test_a_case_that_zeros_would_pass_does_not_count():
    case = Case(property="extremes", inputs="lowest_scores", sinks=True)
    assert verdict(Model(), case).status == "inconclusive"


@pytest.mark.parametrize(
    "returned",
    [
        lambda o, lse: o,
        lambda o, lse: (o.float(), lse),
        lambda o, lse: (o, lse.T),
        lambda o, lse: (1, 2),
    ],
)
def test_a_wrong_kind_of_result_fails(returned):
    class Careless(Model):
        def forward(self, b):
            return returned(*super().forward(b))

    assert codes(Careless(), Case(gqa_ratio=2)) == ["bad-return"]


def test_a_backend_that_copies_a_huge_pool_is_not_blamed_for_it():
    class Copies(Model):
        def gather(self, b, cache, page, offset):
            return cache.float()[page, offset]

    result = verdict(Copies(), Case(property="addressing", hazards=("huge_pool",)))
    assert (result.status, "copies the whole pool" in result.reason) == ("inconclusive", True)
    assert (
        verdict(Copies(), Case(property="addressing", hazards=("far_strides",))).status == "passed"
    )


def test_declared_precision_decides_what_passes():
    class Declared(in_numerics.ScoresRoundedToSixteenBits):
        capabilities = kvgate.Capabilities(**EVERYTHING, precision=kvgate.Precision(scores="query"))

    case = Case(property="accuracy", inputs="peaked", dtype="bfloat16", seqs=((64, 300),))
    assert codes(in_numerics.ScoresRoundedToSixteenBits(), case) == ["imprecise-output"]
    assert verdict(Declared(), case).status == "passed"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("hazard", ["interleaved_kv", "padded_cache", "uneven_kv", "huge_pool"])
def test_batches_are_built_in_every_layout(layout, hazard):
    backend = Reference()
    backend.capabilities = kvgate.Capabilities(**EVERYTHING, layout=layout)
    case = Case(kv_dtype="float8_e5m2", kv_heads=2, seqs=((3, 40),), hazards=(*SHUFFLED, hazard))
    assert verdict(backend, case).status == "passed"


def test_a_census_whose_keys_cancel_is_a_pass():
    """A NaN shrinks to such cases, and the fixed kernel must be able to replay them."""
    assert verdict(Model(), Case(head_size=16, window=2, seqs=((1, 130),))).status == "passed"


def test_weight_that_goes_to_no_value_is_reported():
    class CountsAnAbsentKey(Model):
        def divide(self, acc, total):
            return acc / (total + 1)

    def lines(kernel):
        tested = BackendUnderTest(kernel, kernel.capabilities)
        return name_token(tested, Case(seqs=((1, 3),)), Row(0, 0, 0)).lines

    assert lines(Model()) == ()
    assert "gave each key 75% of its weight" in lines(CountsAnAbsentKey())[0]


class LosesItsLastKey(KeyByKey):
    def softmax(self, b, scores, v):
        return super().softmax(b, scores[..., :-1], v[:, :-1])


@pytest.mark.parametrize("keys", [240, 1500, 2100, 3000])
def test_an_fp32_kernel_may_add_equal_terms_one_by_one(keys):
    case = Case(property="extremes", inputs="heavy_key", dtype="float32", seqs=((1, keys),))
    assert codes(KeyByKey(), case) == []
    for inputs, property in (("census", "visibility"), ("randn", "accuracy")):
        assert "wrong-output" in codes(
            LosesItsLastKey(), case.but(inputs=inputs, property=property)
        )


def test_a_message_has_the_digits_that_differ():
    assert (contrasted(1.00001, 1), contrasted(0.123456789, 2)) == (
        "1.00001, not 1",
        "0.12346, not 2",
    )


def test_a_missing_assembler_is_not_the_kernels_fault():
    from triton import knobs

    class NeedsAnAssembler(Model):
        def forward(self, b):
            knobs.env_nvidia_tool("ptxas-absent").get()

    with pytest.raises(CannotRun, match="Triton cannot compile here: Cannot find ptxas-absent"):
        verdict(NeedsAnAssembler(), Case())


def test_rounded_splits_pass_where_a_shared_prefix_has_the_opposite_mean():
    case = Case(
        property="accuracy",
        inputs="mean_v",
        dtype="bfloat16",
        seqs=[(1, 769), (1, 1536)],
        hazards=["shared_prefix"],
        gqa_ratio=7,
        head_size=128,
        page_size=128,
    )
    assert verdict(RoundedPartials(), case).status == "passed"
    assert codes(in_numerics.SplitsMergedWithoutRescaling(), case)
