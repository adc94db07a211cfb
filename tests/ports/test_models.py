"""Real weights. They are downloaded once, and without them these tests are skipped."""

from dataclasses import replace

import pytest

from kvgate import Case
from kvgate.adapters.oracle import Reference
from kvgate.ports import model
from kvgate.runner.protocol import RunModel, Target
from kvgate.runner.run import Settings

transformers = pytest.importorskip("transformers")


class WrongFromTheThirdLayer(Reference):
    calls = 0

    def forward(self, b):
        self.calls += 1
        return super().forward(replace(b, scale=b.scale * (1.5 if self.calls > 2 else 1)))


class ClampsKeys(Reference):
    """Right on randn, which stays below 4."""

    def forward(self, b):
        return super().forward(replace(b, key=b.key.clamp(-5, 5)))


def run(pool, target, folder):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    request = RunModel(
        Target(target), name, Case(), None, None, 1, str(folder / "step.safetensors")
    )
    result = model.run(pool, request, Settings())
    if "cannot load" in str(result.error):
        pytest.skip(result.error)
    return result


def test_every_layer_is_judged(pool, tmp_path):
    result = run(pool, "tests.faults.sound:AllAtOnce", tmp_path)
    assert (result.passed, result.cases) == (True, 6)


@pytest.mark.sweep
def test_the_first_layer_that_departs_is_named(pool, tmp_path):
    result = run(pool, f"{__name__}:WrongFromTheThirdLayer", tmp_path)
    assert not result.passed
    assert "layer.2.attention" in dict(result.sections[0].rows)["first to depart"]


@pytest.mark.sweep
def test_a_fault_that_needs_real_activations_is_shrunk_to_a_few_tokens(pool, tmp_path):
    (finding,) = run(pool, f"{__name__}:ClampsKeys", tmp_path).findings
    assert (finding.case.inputs, finding.case.heads) == ("captured", 1)
    assert finding.case.keys <= 3 < 40 < finding.original.keys
    assert "on plainer inputs" in finding.passes


@pytest.mark.sweep
def test_a_window_that_is_one_key_too_wide_shows_on_real_activations(pool, tmp_path):
    """SmolLM2's weights, in an architecture that has a window."""
    name, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model"
    try:
        windowed = transformers.MistralForCausalLM.from_pretrained(name, sliding_window=32)
    except OSError as error:
        pytest.skip(str(error))
    windowed.config.model_type = "mistral"
    windowed.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)

    def served(target):
        capture = str(tmp_path / "step.safetensors")
        request = RunModel(Target(target), str(folder), Case(dtype="bf16"), None, None, 1, capture)
        return model.run(pool, request, Settings())

    assert served("tests.faults.sound:AllAtOnce").passed
    result = served("tests.faults.in_visibility:WindowInclusive")
    assert "layers.0." in dict(result.sections[0].rows)["first to depart"]
    assert result.findings[0].diagnosis.cause == "window-off-by-one"


def test_a_target_that_takes_no_layer_does_not_pass(pool, tmp_path):
    result = run(pool, "tests.runner.targets:Small", tmp_path)
    assert (result.passed, "nothing was checked" in result.error) == (False, True)
