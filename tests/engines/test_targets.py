"""How a user's module that imports an engine gets that engine."""

import importlib
import sys

import pytest

from kvgate.engines import targets


@pytest.fixture
def hints_for(tmp_path, monkeypatch):
    """Import a module with this text, and return the hint of each engine that was started."""

    def run(text):
        (tmp_path / "vllm.py").write_text("rocm_attn = None")
        (tmp_path / "my_plugin.py").write_text(text)
        hints = []
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(targets, "_started", lambda engine, source, hint: hints.append(hint))
        targets.importing_plugin(lambda: importlib.import_module("my_plugin"), "my_plugin", None)
        del sys.modules["vllm"], sys.modules["my_plugin"]
        return hints

    return run


def test_a_plugins_imports_suggest_its_gpu_and_its_comments_do_not(hints_for):
    text = '"""Not for AITER.\nimport kvgate\n"""\nimport vllm\nfrom vllm import rocm_attn'
    assert hints_for(text) == ["my_plugin vllm vllm rocm_attn"]


def test_a_module_that_imports_kvgate_gets_the_engine_as_it_is(hints_for):
    assert hints_for("import vllm\nfrom kvgate import Backend") == []
