"""A run of a part of the gate may exit 0, but nothing that it leaves reads as a whole pass."""

import json
from xml.etree import ElementTree

import msgspec
import pytest

import kvgate
from kvgate.core.errors import CannotRun
from kvgate.ports import traces
from kvgate.ports.compare import Side, compare
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.search.only import region_of
from kvgate.reports import files, terminal
from kvgate.runner import result as results
from kvgate.runner import scope
from kvgate.runner.conclusion import conclude, exit_code
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.workers.answers import InProcess
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.faults.model import Model
from tests.helpers import ROOT, python
from tests.ports.solutions import SOUND, saved, solution


class OnlyWrites(kvgate.Backend):
    """The whole gate is quick on it, as `write` is the only property that applies."""

    capabilities = kvgate.Capabilities(dtypes={"float16"}, page_sizes=[16], head_sizes=[16])

    def update_cache(self, batch):
        Model().update_cache(batch)


def run(backend, model=(), **settings):
    with Pool(workers=InProcess(BackendUnderTest(backend, backend.capabilities))) as pool:
        return check(pool, Target("mine", model=model), Settings(**settings))


@pytest.fixture(scope="module")
def whole():
    return run(OnlyWrites())


@pytest.fixture(scope="module")
def part():
    return run(Model(), properties=["repeat"])


def test_each_option_that_narrows_a_run_is_named(whole, part):
    assert (whole.passed_whole, whole.left_out) == (True, [])
    assert part.left_out == ["every property but repeat"]
    assert run(OnlyWrites(), shard=(1, 2)).left_out == ["every shard but 1 of 2"]
    assert "one model" in run(OnlyWrites(), model=(kvgate.Case(head_size=16),)).left_out[0]
    assert "memcheck" in scope.left_out(sanitize="memcheck")[0]


def test_options_that_leave_nothing_out_give_a_whole_pass():
    assert run(OnlyWrites(), properties=["write"], shard=(1, 1)).passed_whole


def test_no_report_of_a_part_reads_as_a_whole_pass(part, tmp_path, capsys):
    with files.Folder(tmp_path) as folder:
        folder.save(part)
    terminal.show(part)
    assert exit_code(part) == 0
    content = json.loads((tmp_path / "result.json").read_text())
    assert (content["passed"], content["passed_as_asked"]) == (False, True)
    page = (tmp_path / "report.html").read_text().partition("</style>")[2]
    for text in (capsys.readouterr().out, (tmp_path / "summary.md").read_text(), page):
        assert "PASSED" not in text
        assert "PARTIAL" in text and "Not checked: every property but repeat" in text
    skipped = ElementTree.parse(tmp_path / "junit.xml").find(".//*[@name='the whole gate']/skipped")
    assert "every property but repeat" in skipped.text


def test_only_a_whole_pass_leaves_a_trace_that_passed(whole, part, tmp_path):
    target = str(saved(tmp_path, solution(SOUND["gqa_decode"])))
    traces.save(msgspec.structs.replace(part, target=target), tmp_path)
    assert not (tmp_path / traces.FILE).exists()
    traces.save(msgspec.structs.replace(whole, target=target), tmp_path)
    assert json.loads((tmp_path / traces.FILE).read_text())["evaluation"]["status"] == "PASSED"


@pytest.mark.parametrize("narrowed", [{"left_out": ["every shard but 1 of 2"]}, {"profile": None}])
def test_a_comparison_with_a_partial_side_is_partial(whole, narrowed):
    full, partial = Side.of(whole), Side.of(conclude(msgspec.structs.replace(whole, **narrowed)))
    assert compare(full, full).passed_whole
    for result in (compare(full, partial), compare(partial, full)):
        assert (result.passed, result.passed_whole) == (True, False)


def test_an_older_result_of_a_part_is_known_for_one():
    assert "every property but" in results.load(ROOT / "tests/samples/result-v3.json").left_out[0]


def run_only(*words, properties=("repeat", "reuse")):
    backend, target = Model(), Target("mine", only=region_of(words))
    with Pool(workers=InProcess(BackendUnderTest(backend, backend.capabilities))) as pool:
        return check(pool, target, Settings(properties=properties))


def test_only_draws_nothing_outside_its_region_and_reads_partial():
    result = run_only("page_size=544", "dtype=bf16", "features=window", "page_size= 7")
    assert (exit_code(result), result.passed_whole) == (0, False)
    assert "every case but those with page_size 544 or 7, dtype bfloat16" in result.left_out[1]
    assert result.coverage["page_size"].keys() == {"544", "7"}
    assert result.coverage["attn_type"] == {"decoder": result.cases}
    assert result.coverage["dtype"]["bfloat16"] == result.cases > 20
    assert result.coverage["features"]["window"] == result.cases


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("kv_dtype=int8", "the target does not declare kv_dtype int8"),
        ("features=mla", "the target does not declare features mla"),
        ("width=4", "the target's cases have no field width"),
        ("window=777", "nothing was checked"),
    ],
)
def test_a_region_without_cases_is_no_pass(words, message):
    result = run_only(words)
    assert exit_code(result) == 2 and message in result.error


@pytest.mark.parametrize(
    ("words", "message"),
    [("page_size", "FIELD=VALUE"), ("pagesize=4", "page_size"), ("dtype=fp12", "unknown dtype")],
)
def test_a_mistyped_region_is_refused(words, message):
    with pytest.raises(CannotRun, match=message):
        region_of([words])


def test_pytest_takes_a_region_too(tmp_path):
    (tmp_path / "test_mine.py").write_text("import kvgate\ntest_gate = kvgate.gate('reference')\n")
    options = ["--kvgate-only", "page_size=544", "--kvgate-only", "dtype=bf16"]
    run = python("-m", "pytest", "-k", "repeat", *options, cwd=tmp_path)
    assert run.returncode == 0, run.stdout
    assert "not checked: every case but those with page_size 544, dtype bfloat16" in run.stdout
    assert "every property but" not in run.stdout
