"""The cause that is given when an engine cannot be imported."""

import importlib.metadata
import tomllib

import pytest

from kvgate.core.errors import CannotRun
from kvgate.engines import engine
from kvgate.engines.vllm.startup import Vllm
from tests.helpers import ROOT


def cause_with(monkeypatch, **versions):
    installed = engine.OLDEST_THAT_WORKS | versions
    monkeypatch.setattr(importlib.metadata, "version", installed.__getitem__)
    vllm = Vllm("vllm", "0.35")
    with pytest.raises(CannotRun) as raised, vllm.importing():
        raise ImportError("cannot import name 'ALLOWED_LAYER_TYPES'")
    return str(raised.value)


def test_a_package_that_is_too_old_is_named_as_the_cause(monkeypatch):
    cause = cause_with(monkeypatch, transformers="5.2.0")
    assert "ALLOWED_LAYER_TYPES" in cause
    assert "transformers 5.2.0 is older than 5.18" in cause
    assert "written for" not in cause


def test_no_package_is_blamed_if_none_is_too_old(monkeypatch):
    assert cause_with(monkeypatch, transformers="5.100.0.dev0").endswith("was written for 0.35")


def test_the_extra_installs_no_version_that_is_too_old():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = dict(each.split(">=") for each in project["optional-dependencies"]["engines"])
    assert floors.keys() == engine.OLDEST_THAT_WORKS.keys()
    for package, oldest in engine.OLDEST_THAT_WORKS.items():
        assert engine.release(floors[package]) >= engine.release(oldest), package
