"""Case files and results: every released version opens, and bad ones say what is wrong."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate import Case
from kvgate.cli import main, settings
from kvgate.core import timings
from kvgate.core.errors import CannotRun
from kvgate.ports import manifest
from kvgate.properties.spec import casefile
from kvgate.runner import known
from kvgate.runner import result as results
from kvgate.runner.search import campaign
from tests.helpers import ROOT, kvgate

SAMPLES = ROOT / "tests/samples"


def test_version_1_opens():
    case = casefile.load(SAMPLES / "case-v1.json")
    assert (case.seqs, case.window, case.causal) == (((2, 2),), 1, False)
    result = results.load(SAMPLES / "result-v1.json")
    assert result.findings[0].case == case


def test_an_older_case_gets_the_settings_that_its_seed_stood_for():
    fields = {"seqs": [[1, 1]], "fp8_output": True, "seed": 4}
    old, new = (casefile.parse(fields | {"version": version}) for version in (3, 4))
    assert (old.saturating_output, old.autotune) == (True, 4)
    assert (new.saturating_output, new.autotune) == (False, 0)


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
        ('{"version": 99, "seqs": [[1, 1]]}', "reads versions 1 to "),
        ('{"seqs": [[1, 1]]}', "version"),
        ('{"version": 1}', "seqs"),
        ('{"version": 1, "seqs": [[1, 1]], "seqs": [[1, 2]]}', "given twice"),
        ('{"version": 1, "seqs": [[1, 1]], "windw": 3}', "did you mean 'window'"),
        ('{"version": 1, "seqs": [[1, 1]], "window": 0}', "window cannot be 0"),
        ('{"version": 1, "seqs": [[1, 1]], "scale": NaN}', "scale cannot be nan"),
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


def test_dtypes_are_spelled_as_people_spell_them(tmp_path):
    path = tmp_path / "case.json"
    path.write_text(
        '{"version":1, "seqs":[[1,1]], "dtype":"torch.BFloat16", "kv_dtype":"FP8_E4M3"}'
    )
    assert casefile.load(path) == Case(dtype="bfloat16", kv_dtype="float8_e4m3fn")
    assert casefile.load(path) == Case(dtype="bf16", kv_dtype="fp8")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_heads": 0}, "kv_heads cannot be 0"),
        ({"window": -3}, "window cannot be -3"),
        ({"seqs": [[3, 2]]}, "at least as many keys"),
        ({"dtype": "float64"}, "unknown dtype"),
        ({"block_size": 16}, "did you mean 'page_size'"),
    ],
)
def test_python_and_files_refuse_a_bad_case_alike(fields, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Case(**fields)
    (tmp_path / "case.json").write_text(json.dumps({"version": 2, "seqs": [[1, 1]]} | fields))
    with pytest.raises(CannotRun, match=message):
        casefile.load(tmp_path / "case.json")


def read_settings(path):
    return settings.load(path, main.commands)


READERS = {
    "case-v1.json": casefile.load,
    "case-v2.json": casefile.load,
    "case-v3.json": casefile.load,
    "case-v4.json": casefile.load,
    "known-v1.json": known.load,
    "known-v2.json": known.load,
    "known-v3.json": known.load,
    "result-v1.json": results.load,
    "result-v2.json": results.load,
    "result-v3.json": results.load,
    "result-v4.json": results.load,
    "bench-v1.json": timings.load,
    "bench-v2.json": timings.load,
    "campaign-v1.json": campaign.load,
    "campaign-v2.json": campaign.load,
    "pack-v1/manifest.json": lambda path: manifest.load(path.parent),
    "pack-v2/manifest.json": lambda path: manifest.load(path.parent),
    "pack-v3/manifest.json": lambda path: manifest.load(path.parent),
    "pyproject.toml": read_settings,
}


@pytest.mark.parametrize("name", ["case-v3.json", "pyproject.toml"])
def test_a_file_that_cannot_be_decoded_is_refused_with_the_cause(name, tmp_path):
    (tmp_path / name).write_bytes(b"# caf\xe9\n")
    with pytest.raises(CannotRun, match=f"(?i){name}: .*utf-8.* 5"):
        READERS[name](tmp_path / name)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [(name, "utf-8-sig") for name in READERS]
    + [(name, "utf-16") for name in READERS if name.endswith(".json")],
)
def test_every_released_format_opens_however_it_was_saved(name, encoding, tmp_path, monkeypatch):
    copy = tmp_path / (SAMPLES / name).name
    copy.write_text((SAMPLES / name).read_text("utf-8"), encoding, newline="\r\n")
    monkeypatch.chdir(SAMPLES)
    original = READERS[name](SAMPLES / name)
    monkeypatch.chdir(tmp_path)
    assert READERS[name](copy) == original


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def opens_or_says_why_not(name, path):
    try:
        READERS[name](path)
    except CannotRun as error:
        assert len(str(error).splitlines()) == 1


@pytest.mark.parametrize("name", [name for name in READERS if name.endswith(".json")])
@given(data=st.data(), value=anything)
def test_any_value_anywhere_is_read_or_refused_in_a_line(name, data, value, tmp_path_factory):
    whole = part = json.loads((SAMPLES / name).read_text("utf-8"))
    while True:
        key = data.draw(st.sampled_from([*part] if isinstance(part, dict) else range(len(part))))
        if not (isinstance(part[key], dict | list) and part[key] and data.draw(st.integers(0, 3))):
            break
        part = part[key]
    part[key] = value
    path = tmp_path_factory.mktemp("file") / (SAMPLES / name).name
    path.write_text(json.dumps(whole))
    opens_or_says_why_not(name, path)


@pytest.mark.parametrize("name", READERS)
@given(data=st.data(), junk=st.binary(max_size=4), keep=st.booleans())
def test_any_damage_is_read_or_refused_in_a_line(name, data, junk, keep, tmp_path_factory):
    text = (SAMPLES / name).read_bytes()
    cut = data.draw(st.integers(0, len(text)))
    path = tmp_path_factory.mktemp("file") / (SAMPLES / name).name
    path.write_bytes(text[:cut] + junk + text[cut + 1 :] * keep)
    opens_or_says_why_not(name, path)


@given(fields=st.dictionaries(st.sampled_from(list(Case.DEFAULTS)), anything, max_size=2))
def test_any_json_is_a_sound_case_or_a_clear_error(fields, tmp_path_factory):
    path = tmp_path_factory.mktemp("file") / "fuzzed.json"
    path.write_text(json.dumps({"version": 1, "seqs": [[1, 1]], **fields}))
    with suppress(CannotRun):
        assert casefile.load(path).contradiction() is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sed = 3", "did you mean 'seed'"),
        ("seed = -1", "tool.kvgate.seed"),
        ("timeout = nan", "tool.kvgate.timeout"),
        ('fuzz.time = "soon"', "tool.kvgate.fuzz.time"),
        ('check.time = "9s"', "tool.kvgate.check: unknown setting"),
        ("chek.seed = 1", "did you mean 'check'"),
    ],
)
def test_a_bad_setting_is_named(line, message, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"[tool.kvgate]\n{line}")
    with pytest.raises(CannotRun, match=message):
        read_settings(tmp_path / "pyproject.toml")


def test_settings_are_defaults_found_from_any_subfolder(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes((SAMPLES / "pyproject.toml").read_bytes())
    (tmp_path / "below").mkdir()
    assert kvgate("check", "--seed", 4, cwd=tmp_path / "below").returncode == 0
    result = results.load(tmp_path / "results/result.json")
    assert (result.target, result.seed, [*result.properties]) == ("reference", 4, ["merge_states"])
