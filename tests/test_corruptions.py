"""A right answer with one row spoilt never passes, whatever the operation, dtype and way in.

It fails, or is refused as impossible to judge. `check`, `fuzz`, `compare` and pytest share the
runner that is used here, and tests/runner/test_agreement.py shows that they agree.
"""

import dataclasses
import warnings
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import kvgate
from kvgate.bench.verify import AttentionCheck
from kvgate.core.vocabulary import DTYPES
from kvgate.ports.verify import verify
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.memory.placed import PlacedBatch
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.search.replay import replay
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.answers import InProcess
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.corrupting import CORRUPTIONS, OPERATIONS, Corrupting
from tests.helpers import export_pack, run_as_port, verdict

EVERY_CORRUPTION = pytest.mark.parametrize("corruption", CORRUPTIONS)


def for_drawn_cases(strategy, examples, outcome_of):
    """Return how often each outcome came of a backend's corruptions that really spoilt a row."""
    outcomes = Counter()

    @seed(0)
    @settings(
        max_examples=examples,
        database=None,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy, st.integers(0, 2**20))
    def never_passes(case, place):
        for corruption in CORRUPTIONS:
            for outcome in outcome_of(case, corruption, place):
                assert outcome != "passed", corruption
                outcomes[corruption, outcome] += 1

    never_passes()
    return outcomes


def mostly_failed(outcomes):
    """Refusing everything would never pass either, so each corruption must mostly be caught."""
    return all(outcomes[x, "failed"] > 2 * outcomes[x, "inconclusive"] for x in CORRUPTIONS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", OPERATIONS)
def test_no_operation_passes_with_a_row_spoilt(method, dtype):
    names = [OPERATIONS[method]]
    if method == "forward":
        names += ["visibility", "needles", "extremes", "neighbours"]

    def outcome_of(case, corruption, place):
        backend = Corrupting(method, corruption, place)
        status = verdict(backend, case).status
        return [status] if backend.spoilt else []

    cases = kvgate.strategies.cases(Corrupting, properties=names, dtypes=[dtype])
    assert mostly_failed(for_drawn_cases(cases, 60 if method == "forward" else 15, outcome_of))


def status_of(call):
    try:
        call()
    except kvgate.Mismatch:
        return "failed"
    except ValueError:
        return "inconclusive"
    return "passed"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", ["forward", "update_cache"])
def test_no_given_tensors_pass_with_a_row_spoilt(method, dtype, tmp_path):
    def outcome_of(case, corruption, place):
        backend = Corrupting(method, corruption, place)
        batch = PlacedBatch(case, build(case), case.layout or "nhd", "cpu").batch
        output, _ = backend.fused_step(batch)
        if not backend.spoilt:
            return []
        with warnings.catch_warnings(action="ignore"):
            assert kvgate.capture(tmp_path / "a", output, only_if_wrong=True, **vars(batch))
        return [status_of(lambda: kvgate.assert_close(output, **vars(batch)))]

    cases = kvgate.strategies.cases(Corrupting, properties=["accuracy", "needles"], dtypes=[dtype])
    assert mostly_failed(for_drawn_cases(cases, 25, outcome_of))


@pytest.mark.parametrize("fp8_output", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_row_of_a_long_context_or_a_long_prefill_passes_spoilt(dtype, fp8_output, monkeypatch):
    """Here most rows get only the screen, and a short sequence stands beside the long ones."""
    monkeypatch.setattr("kvgate.properties.ops.attention.judge.judge._SCORES_IN_FULL", 1000)
    case = kvgate.Case(
        property="accuracy",
        inputs="randn",
        dtype=dtype,
        head_size=16,
        fp8_output=fp8_output and dtype != "float32",
        seqs=[(2, 20_000), (40, 90), (1, 3)],
    )
    batch = PlacedBatch(case, build(case), "nhd", "cpu").batch
    right = Corrupting(None, None).fused_step(batch)[0].clone()
    kvgate.assert_close(right, **vars(batch))
    bench = AttentionCheck(case, batch)
    for corruption in CORRUPTIONS:
        for token in (0, 1, 2, 17, 42):
            backend = Corrupting("forward", corruption, seed=token)
            backend.pick = lambda count, token=token: token
            backend.spoil_heads("forward", [batch.output.copy_(right)], case.tokens)
            if backend.spoilt:
                assert (
                    status_of(lambda: kvgate.assert_close(batch.output, **vars(batch))) == "failed"
                )
                assert bench.problem(kvgate.Precision())


def narrowed(backend, dtype, property):
    features = {"lse", *([property] if property in backend.capabilities.features else [])}
    sizes = {"page_sizes": [16], "head_sizes": [16], "gqa_ratios": [4]}
    backend.capabilities = kvgate.Capabilities(dtypes=[dtype], features=features, **sizes)
    return backend


@EVERY_CORRUPTION
@pytest.mark.parametrize("method", OPERATIONS)
def test_the_runner_fails_a_spoilt_row_and_so_do_its_replay_and_check_case(method, corruption):
    dtype, property = DTYPES[len(method + corruption) % 3], OPERATIONS[method]
    backend = narrowed(Corrupting(method, corruption, seed=5), dtype, property)
    with Pool(workers=InProcess(BackendUnderTest(backend, backend.capabilities))) as pool:
        quickly = Settings(properties=[property], fail_fast=True, effort=Effort(findings=0))
        case = check(pool, Target(), quickly).findings[0].case
        assert replay(pool, Target(), {Path("case.json"): case}).findings
    assert status_of(lambda: kvgate.check_case(backend, case, device="cpu")) == "failed"


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pack")
    c = narrowed(Corrupting(None, None), "float16", "accuracy").capabilities
    c = dataclasses.replace(c, dtypes=DTYPES, features=())
    export_pack(c, folder)
    return folder


@EVERY_CORRUPTION
def test_a_pack_with_spoilt_rows_does_not_pass(corruption, pack):
    run_as_port(Corrupting("forward", corruption, seed=5), pack)
    result = verify(pack)
    assert result.findings and not result.passed
