"""Programs that follow an earlier release's manual keep working, and its files still open.

Earlier releases wrote the files in `written/`. `surface.json` lists only what their manual shows.
"""

import dataclasses
import json
import shutil

import pytest

from kvgate import Capabilities, Case
from kvgate.core import vocabulary
from kvgate.properties import operations
from kvgate.properties.spec import casefile
from tests import HAS_TRITON
from tests.helpers import ROOT, kvgate, python, result_in
from tests.release import surface, tensors

WRITTEN = ROOT / "tests/release/written"
SURFACE = json.loads((WRITTEN / "surface.json").read_text())
FAULT = "tests.faults.in_visibility:WindowInclusive"
QUICKLY = "--property=needles", "--device=cpu", "-n1"


def fields_of(name):
    return {field: default for field, _, default in SURFACE["callables"][name]}


def test_every_field_of_a_case_has_its_default_in_the_cases_that_use_it():
    owners = dict.fromkeys(("merged_ranks", "base_2"), "merge_ranks")
    owners |= dict.fromkeys(("compress_ratio", "compress_overlap"), "compress")
    owners["index_topk"] = "indexer_topk"
    for field, default in fields_of("kvgate:Case").items():
        case = Case().but(property=owners[field]) if field in owners else Case()
        assert repr(getattr(case, field)) == default


def test_every_field_of_a_batch_is_in_the_batch_of_some_operation():
    types = (each.batch_type for each in operations.every().values())
    now = {field.name for each in types for field in dataclasses.fields(each)}
    assert fields_of("kvgate:Batch").keys() <= now


@pytest.mark.parametrize(
    "name", sorted(SURFACE["callables"].keys() - {"kvgate:Case", "kvgate:Batch"})
)
def test_every_call_still_binds_as_it_did(name):
    if name.startswith("kvgate.kernels") and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    then, now = SURFACE["callables"][name], surface.parameters(name)
    positional = [each for each in then if each[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert [each for each in then if each not in now] == []
    assert [x for x in now if x not in then and x[2] == "required" and "VAR" not in x[1]] == []


def test_every_command_and_option_is_there_with_its_default():
    now = surface.commands()
    for command, options in SURFACE["commands"].items():
        assert options.items() <= now[command].items()
    assert {*SURFACE["pytest"]} <= {*surface.pytest_options()}


def test_every_documented_value_can_still_be_declared():
    declared = Capabilities(**SURFACE["declarable"])
    for name, values in SURFACE["declarable"].items():
        assert {*values} <= {*getattr(declared, name)}


def test_the_indices_in_a_pack_keep_their_meaning():
    for name, then in SURFACE["indexed"].items():
        assert [*getattr(vocabulary, name)][: len(then)] == then


def test_a_program_still_runs_and_its_gates_pass(tmp_path):
    shutil.copy(ROOT / "tests/release/program.py", tmp_path)
    run = python("program.py", *(["--kernels"] if HAS_TRITON else []), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    options = "-p", "kvgate.plugin", "--kvgate-device=cpu", "-k", "needles or page_size"
    run = python("-m", "pytest", "program.py", *options, "--kvgate-workers=1", cwd=tmp_path)
    assert "4 passed" in run.stdout, run.stdout


@pytest.mark.parametrize(
    ("script", "target", "words"),
    [
        ("literal.py", FAULT, "AssertionError: kernel:"),
        ("replaying.py", "tests.faults.in_memory:PageIdsInSixteenBits", "never read key 0"),
    ],
)
def test_a_saved_script_fails_until_its_kernel_is_fixed(script, target, words, tmp_path):
    if not HAS_TRITON:
        pytest.skip("the script enables Triton's interpreter")
    text = (WRITTEN / f"{script}.txt").read_text("utf-8")
    (tmp_path / script).write_text(text, "utf-8")
    run = python(script, cwd=tmp_path)
    assert (run.returncode, words in run.stdout + run.stderr) == (1, True), run.stderr
    (tmp_path / script).write_text(text.replace(target, "reference"), "utf-8")
    assert python(script, cwd=tmp_path).returncode == 0


def test_a_known_failures_file_still_excuses_its_failure(tmp_path):
    run = kvgate("check", FAULT, "--known", WRITTEN / "known.json", *QUICKLY, cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(result_in(tmp_path)["known"]) == 1


def test_a_campaign_goes_on_from_its_state_and_its_corpus(tmp_path):
    shutil.copytree(WRITTEN / "campaign", tmp_path / ".kvgate")
    before = json.loads((tmp_path / ".kvgate/campaign.json").read_text())
    (saved,) = tmp_path.glob(".kvgate/corpus/*.json")
    first = casefile.load(saved)
    assert kvgate("fuzz", FAULT, "-x", *QUICKLY, cwd=tmp_path).returncode == 1
    result = result_in(tmp_path)
    assert f"went on from {before['cases']:,} cases of earlier runs" in result["caveats"]
    assert casefile.from_fields(result["findings"][0]["original"]) == first
    corpus = [casefile.load(path) for path in tmp_path.glob(".kvgate/corpus/*.json")]
    assert len(corpus) == len(set(corpus))


@pytest.mark.sweep
def test_a_result_can_be_the_base_of_a_comparison(tmp_path):
    run = kvgate("compare", WRITTEN / "base", FAULT, *QUICKLY, cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    worse = "tests.runner.targets:TwoBugs"
    assert kvgate("compare", WRITTEN / "base", worse, *QUICKLY, cwd=tmp_path).returncode == 1


def test_saved_cases_rebuild_the_same_tensors():
    saved = [json.loads(line) for line in (WRITTEN / "digests.jsonl").read_text().splitlines()]
    assert len(saved) > 200
    cases = ((digest, casefile.from_fields(fields, old=True)) for digest, fields in saved)
    changed = [case for digest, case in cases if tensors.digest(case) != digest]
    assert changed == []
