"""`--model` draws the model's own features, and names the layers that the target does not take."""

import pytest

from kvgate import Capabilities, Case
from kvgate.adapters.oracle import Reference
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.model_config import MODEL_FEATURES
from kvgate.properties.ops.attention.strategies.models import suite_for
from kvgate.properties.search.suite import PROFILES
from kvgate.runner.workers.describe import describe
from tests.faults.model import Model

PLAIN = Case(kv_heads=3, gqa_ratio=3, head_size=64)


@pytest.mark.parametrize("layer", [PLAIN, PLAIN.but(window=512), PLAIN.but(prefix_ranges=True)])
def test_every_case_has_the_models_features_and_no_other_models(layer):
    profile = PROFILES["quick", False]._replace(layers=40)
    drawn = suite_for(
        [layer], Reference.capabilities, lambda _: None, "visibility", profile, 0, True
    )
    assert {case.features & MODEL_FEATURES for case in drawn.cases} == {layer.features}
    assert all(case.causal for case in drawn.cases)
    assert any(case.quantized for case in drawn.cases)  # a server's settings are still drawn


def test_a_layer_that_the_target_does_not_declare_is_named():
    tested = BackendUnderTest(Model(), Capabilities())
    assert describe(tested, (PLAIN, PLAIN.but(window=512))).left_out == [
        "the model's decoder layers (heads 9/3/64, window 512), "
        "as the feature window is not declared"
    ]
