"""Case files and results: every released version opens, and bad ones say what is wrong."""

import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate import Case
from kvgate.core import casefile
from kvgate.core.errors import CannotRun
from kvgate.runner.result import Result
from tests.helpers import ROOT

SAMPLES = ROOT / "tests/samples"


def test_version_1_opens():
    case = casefile.load(SAMPLES / "case-v1.json")
    assert (case.seqs, case.window, case.causal) == (((2, 2),), 1, False)
    result = msgspec.json.decode((SAMPLES / "result-v1.json").read_bytes(), type=Result)
    assert result.findings[0].case == case


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_case_survives_being_saved_by_any_editor(encoding, tmp_path):
    case = Case(kv_dtype="float8_e5m2", k_scale=0.037, seqs=((0, 0), (3, 9)), hazards=("nan_tail",))
    path = tmp_path / "case.json"
    path.write_text(casefile.dumps(case, 'a "note"'), encoding, newline="\r\n")
    assert casefile.load(path) == case


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1, "seqs": [[1,', "not valid JSON"),
        ('{"version": 3, "seqs": [[1, 1]]}', "reads versions 1 to 2"),
        ('{"seqs": [[1, 1]]}', "version"),
        ('{"version": 1}', "seqs"),
        ('{"version": 1, "seqs": [[1, 1]], "seqs": [[1, 2]]}', "given twice"),
        ('{"version": 1, "seqs": [[1, 1]], "windw": 3}', "did you mean 'window'"),
        ('{"version": 1, "seqs": [[1, 1]], "window": 0}', r"\$.window"),
        ('{"version": 1, "seqs": [[1, 1]], "scale": NaN}', r"\$.scale"),
        ('{"version": 1, "seqs": [[3, 2]]}', "at least as many keys"),
        ('{"version": 1, "seqs": [[1, 1]], "hazards": ["nan"]}', "unknown hazard"),
        ('{"version": 1, "seqs": [[1000000, 1000000]]}', r"2\^32 scores"),
        ('{"version": 1, "seqs": [[1, 1000000]], "kv_heads": 8}', r"2\^27 elements"),
        (" " * 2**21, "at most 1 MiB"),
        ("[" * 10**5, "not valid JSON"),
    ],
    ids=lambda text: text[:60],
)
def test_a_bad_case_file_names_its_problem(text, message, tmp_path):
    (tmp_path / "case.json").write_text(text)
    with pytest.raises(CannotRun, match=message):
        casefile.load(tmp_path / "case.json")


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists
)


@given(fields=st.dictionaries(st.sampled_from(Case.__struct_fields__), anything, max_size=2))
def test_any_json_is_a_sound_case_or_a_clear_error(fields, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_text(json.dumps({"version": 1, "seqs": [[1, 1]], **fields}))
    with suppress(CannotRun):
        assert casefile.load(path).contradiction() is None
