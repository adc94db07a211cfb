"""Real models' layers are searched first, and each finding says which models reach it."""

import dataclasses
from functools import partial

import pytest
import torch

from kvgate import Capabilities, Case
from kvgate.adapters.oracle import Reference
from kvgate.models import reach, table
from kvgate.models.searching import first_cases
from kvgate.properties.checks.evaluate import evaluate
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.spec import casefile
from kvgate.reports import findings
from kvgate.runner.run import Run, Settings
from kvgate.runner.search.check import check
from kvgate.runner.triage.form import Form
from kvgate.runner.triage.signature import Condition
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.answers import InProcess
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.faults.model import Model, is_fp8

WINDOWED = {each.model for each in table.layers() if each.layer.window}


class Sound(Model):
    capabilities = Capabilities(
        kv_dtypes=["auto", "fp8"],
        page_sizes=[16, 544],
        features={"window", "sinks", "non_causal"},
        variants=["--fast"],
    )


class WideWindow(Sound):
    def in_window(self, b, distance):
        return distance.abs() <= b.window


class ShortWindowsAreWide(Sound):
    def in_window(self, b, distance):
        return distance.abs() < b.window + (b.window < 32)


class AlwaysCausal(Sound):
    def forward(self, b):
        return super().forward(dataclasses.replace(b, causal=True))


class TwoFaults(AlwaysCausal, WideWindow):
    pass


class ShortWindowsAndSinks(ShortWindowsAreWide):
    def store(self, b, rows, output, keys):
        b.output[rows] = output * (1 if b.sinks is None else 2)


class WideWindowOnSomeServers(Sound):
    def in_window(self, b, distance):
        wrong = is_fp8(b) and b.page_size == 544 and b.variant == "--fast"
        return distance.abs() < b.window + wrong


class NoHeadsOf96(Sound):
    def store(self, b, rows, output, keys):
        b.output[rows] = output * (2 if output.shape[-1] == 96 else 1)


class LongRangesAreCut(Reference):
    """Wrong only for a prefix range of more than `most` tokens."""

    capabilities = Capabilities(features={"window", "prefix_ranges"}, page_sizes=[16])

    def __init__(self, most):
        self.most = most

    def forward(self, b):
        if b.prefix_ranges is not None and b.prefix_ranges.diff().max() > self.most:
            b = dataclasses.replace(b, scale=0.0, prefix_ranges=None)
        return super().forward(b)[0]


def wrong_when(condition, **declared):
    class Doubles(Reference):
        capabilities = Capabilities(page_sizes=[16], **declared)

        def forward(self, b):
            return super().forward(b)[0].mul_(2 if condition(b) else 1)

    return Doubles()


def reach_of(backend, case, *needs):
    """The reruns of a failing case that needs these things, without the shrinking."""
    tested = BackendUnderTest(backend, backend.capabilities)
    failure = evaluate(tested, case).failures[0]
    form = Form(case, failure, frozenset(map(Condition, needs)), tested.capabilities.simplest())
    return reach.search(partial(evaluate, tested), [form], [])


def inline(backend):
    return Pool(workers=InProcess(BackendUnderTest(backend, backend.capabilities)))


def findings_of(backend, *cases, effort=Effort()):  # noqa: B008
    with inline(backend) as pool:
        run = Run(pool, Target("inline"), Settings(effort=effort), None)
        with run.concluding():
            run.begin()
            run.scheduler.add(cases)
            run.work()
    return run.result.findings


PAST_A_WINDOW = Case(window=5, seqs=[(1, 20)])
NON_CAUSAL = Case(causal=False, seqs=[(2, 2)])


def test_every_kind_of_layer_is_searched_within_the_budget():
    c = Reference.capabilities
    seen, accurate = (first_cases(c, lambda case: None, x, 0) for x in ("visibility", "accuracy"))
    assert len(seen + accurate) <= 50
    assert all(map(table.has_layer, seen + accurate))
    assert {table.kind_of(case) for case in seen} == set(table.by_kind())
    cached = {table.kind_of(case) for case in seen if case.paged}
    assert {table.kind_of(case) for case in accurate if case.fp8} == cached
    assert all(case.max_seq_len > (case.window or case.chunk or 0) for case in seen + accurate)


def test_only_declared_layers_are_searched():
    c = Capabilities(head_sizes=[64], dtypes=["float16"])
    cases = first_cases(c, lambda case: "no" if case.gqa_ratio == 4 else None, "visibility", 0)
    assert [(case.gqa_ratio, case.head_size, case.dtype) for case in cases] == [(71, 64, "float16")]


@pytest.mark.sweep
def test_a_check_begins_with_models_layers():
    with inline(Sound()) as pool:
        settings = Settings(profile="edges", properties=["needles", "visibility", "accuracy"])
        result = check(pool, Target("inline"), settings)
    assert result.passed
    real = [table.has_layer(casefile.from_fields(fields)) for fields, _ in result.outcomes]
    assert sum(real) >= 8
    assert real == sorted(real, reverse=True)


def test_a_fault_in_any_window_is_reached_by_windowed_models(monkeypatch):
    reruns, judged = [], reach._Search._judged
    monkeypatch.setattr(
        reach._Search, "_judged", lambda *x: reruns.append(judged(*x)) or reruns[-1]
    )
    (finding,) = findings_of(WideWindow(), PAST_A_WINDOW)
    found = finding.reach
    assert found.models and {*found.models, *found.untried} <= WINDOWED
    assert (found.needs, found.passed) == ([], [])
    assert sum(verdict.status != "refused" for verdict in reruns) <= reach.RUNS
    assert f"  reached by {found.models[0]}" in "\n".join(findings.described(finding))


def test_matching_features_are_not_enough():
    (finding,) = findings_of(ShortWindowsAreWide(), PAST_A_WINDOW)
    assert finding.reach.models == []
    assert "gpt-oss 20B" in finding.reach.passed


def test_another_fault_of_a_models_layer_does_not_count():
    (finding,) = findings_of(ShortWindowsAndSinks(), PAST_A_WINDOW)
    assert finding.reach.models == []
    assert "gpt-oss 20B" in finding.reach.untried


def test_no_model_is_a_non_causal_decoder():
    (finding,) = findings_of(AlwaysCausal(), NON_CAUSAL)
    assert findings.described(finding)[-1].startswith("  no model of the table reaches it")


def test_a_shape_leads_to_the_model_that_has_it():
    (finding,) = findings_of(NoHeadsOf96(), Case(head_size=96))
    assert finding.reach.models == ["Phi-3 mini 4k"]


def test_a_range_that_is_longer_than_an_image_is_not_reached():
    case = Case(prefix_ranges=True, seqs=[(2, 900)], seed=1)
    found = reach_of(LongRangesAreCut(most=256), case, "prefix_ranges")
    assert (found.models, "Gemma 3 4B" in found.passed + found.untried) == ([], True)
    found = reach_of(LongRangesAreCut(most=1), case, "prefix_ranges")
    assert ("Gemma 3 4B" in found.models, found.needs) == (True, ["an image in the prompt"])


def test_short_ranges_do_not_clear_a_model_whose_images_outgrow_its_window():
    backend = wrong_when(
        lambda b: b.prefix_ranges is not None and b.prefix_ranges.diff().max() > b.window,
        requires={"clamped_ranges"},
    )
    ranges = {"prefix_ranges": True, "clamped_ranges": True}
    case = Case(window=2, seqs=[(3, 3)], **ranges)
    assert reach_of(backend, case, *ranges).untried == ["Gemma 4 26B-A4B"]


def test_a_layer_that_engines_compute_elsewhere_is_not_reached():
    encoder = wrong_when(lambda b: True, attn_types=["encoder"])
    assert reach_of(encoder, Case(attn_type="encoder", seqs=[(5, 5)])) == reach.Reach()
    narrow = wrong_when(lambda b: True, requires={"uneven_heads"}, gqa_ratios=[1])
    found = reach_of(narrow, Case(head_size=192, value_size=128, gqa_ratio=1))
    assert (found.models, "DeepSeek V3" in found.untried) == ([], True)


def test_whisper_always_has_1500_keys_to_cross_attend_to():
    case, declared = Case(attn_type="encoder_decoder"), {"attn_types": ["encoder_decoder"]}
    on_few_keys = wrong_when(lambda b: b.max_seq_len < 1000, **declared)
    assert reach_of(on_few_keys, case).passed == ["Whisper large"]
    assert reach_of(wrong_when(lambda b: True, **declared), case).models == ["Whisper large"]


def test_a_model_that_is_never_served_in_float16_does_not_reach_a_fault_in_it():
    backend = wrong_when(
        lambda b: b.softcap and b.query.dtype == torch.float16, features={"softcap"}
    )
    assert reach_of(backend, Case(softcap=50.0), "softcap", "float16").models == []


def test_a_rerun_has_all_of_a_models_heads():
    backend = wrong_when(lambda b: b.key.shape[1] <= 2, head_sizes=[96], requires={"window"})
    case = Case(head_size=96, gqa_ratio=1, kv_heads=1, window=5, seqs=[(1, 6)])
    assert reach_of(backend, case).passed == ["Phi-3 mini 4k"]


def test_the_table_does_not_say_who_reaches_an_operation_that_it_does_not_describe():
    class Uncompressed(Reference):
        def compress(self, b):
            return super().compress(b) * 2

    case = Case(property="compress", inputs="randn", kv_heads=1, seqs=[(8, 8)])
    assert reach_of(Uncompressed(), case) == reach.unknown()


def test_server_settings_are_named():
    served = PAST_A_WINDOW.but(kv_dtype="fp8", page_size=544, variant="--fast")
    (finding,) = findings_of(WideWindowOnSomeServers(), served)
    assert finding.reach.models
    assert finding.reach.needs == [
        "a cache of float8_e4m3fn",
        "the setting --fast",
        "page size 544",
    ]


def test_what_a_model_reaches_is_investigated_and_reported_first():
    first, second = findings_of(TwoFaults(), NON_CAUSAL, PAST_A_WINDOW)
    assert first.case.window and first.reach.models
    assert not second.case.causal and not second.reach.models
    found = findings_of(TwoFaults(), NON_CAUSAL, PAST_A_WINDOW, effort=Effort(findings=1))
    assert [finding.original for finding in found] == [PAST_A_WINDOW]


def test_nothing_is_rerun_without_shrinking(monkeypatch):
    monkeypatch.setattr(reach, "search", lambda *_: pytest.fail("a finding was rerun"))
    (finding,) = findings_of(WideWindow(), PAST_A_WINDOW, effort=Effort(shrink=False))
    assert finding.reach is None
