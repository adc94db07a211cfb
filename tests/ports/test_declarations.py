"""Whatever is said in `--declare`, in KVGATE_DECLARE or in the settings is used or refused."""

import pytest

from kvgate.cli import main, settings
from kvgate.core.errors import CannotRun
from kvgate.properties.spec.declaration import from_assignments


def test_the_values_of_a_repeated_name_add_up():
    words = "features=window page-sizes=16 features=softcap page_sizes=544,16 packed_kv packed_kv"
    declared = from_assignments(words.split())
    assert (declared.features, declared.page_sizes) == ({"window", "softcap"}, (16, 544))
    assert declared.packed_kv


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("layout=nhd,hnd", "layout takes one value, and was given nhd and hnd"),
        ("max_query_len=8 max_query_len=1", "was given 8 and 1"),
        ("packed_kv packed_kv=false", "was given false and true"),
        ("packed_kv=", "was given none"),
        ("precision.scores=fp32 precision.scores=bf16", "precision.scores takes one value"),
        ("precision=bf16 precision.scores=bf16", "precision has parts"),
        ("latent_sizes=576/512", "no effect without the feature mla"),
    ],
)
def test_a_word_that_would_be_dropped_is_refused(words, message):
    with pytest.raises(ValueError, match=message):
        from_assignments(words.split())


def settings_of_check(folder, text):
    (folder / "pyproject.toml").write_text(f"[tool.kvgate]\n{text}")
    return settings.defaults(main.commands, folder)["check"]


@pytest.mark.parametrize(
    "text", ["fail-fast = true\nfail_fast = false", "check.seed = 1\ncheck.Seed = 2"]
)
def test_a_setting_that_is_spelled_twice_is_refused(tmp_path, text):
    with pytest.raises(CannotRun, match="are one setting"):
        settings_of_check(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "value", "is_path"),
    [
        ("target", "build/port.so.1", True),
        ("target", "solution.json", True),
        ("target", "mine.py:Mine", True),
        ("target", "mine:Mine", False),
        ("target", "vllm/TRITON_ATTN", False),
        ("model", "config.json", True),
        ("model", "checkpoint", True),
        ("model", "someone/some-model", False),
    ],
)
def test_a_settings_path_starts_at_its_file(tmp_path, name, value, is_path):
    (tmp_path / "checkpoint").mkdir()
    found = settings_of_check(tmp_path, f'{name} = "{value}"')[name]
    assert found == (str(tmp_path / value) if is_path else value)
