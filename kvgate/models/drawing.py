"""Add the layers of real models to a run's cases, or narrow a run to the layers of one model.

Models are described by their attention layers, so the cases of another operation pass through.
A whole engine runs all of a model's layers at once, so its capabilities are narrowed just once.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from kvgate.core.errors import CannotRun
from kvgate.models import table
from kvgate.models.searching import first_cases, windowed_prefills
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.model_config import in_words, narrowed
from kvgate.properties.ops.attention.strategies import models
from kvgate.properties.ops.engine import narrowing
from kvgate.properties.ops.engine.backend import Capabilities as EngineCapabilities
from kvgate.properties.search.drawing import Profile
from kvgate.properties.search.suite import Suite, suite


def with_model(c: Any, model: Sequence[Any]) -> Any:
    """Return a whole engine's capabilities for this model. Any other target's stay as they are."""
    return narrowing.for_model(c, model) if isinstance(c, EngineCapabilities) else c


def layers_left_out(c: Any, model: Sequence[Any]) -> list[str]:
    """Return a phrase for each of a model's layers that the target does not take."""
    if model and not isinstance(c, Capabilities | EngineCapabilities):
        raise CannotRun("--model narrows a run to attention layers, and the target has none")
    against = (
        narrowing.reason_against if isinstance(c, EngineCapabilities) else models.reason_against
    )
    refused = {layer: reason for layer in model if (reason := against(layer, c))}
    if model and len(refused) == len(model):
        raise CannotRun(f"the target supports no layer of the model: {refused[model[0]]}")
    return [f"the model's {in_words(layer)}, as {reason}" for layer, reason in refused.items()]


def suite_with_models(
    tested: BackendUnderTest, model: Sequence[Any], property: str, profile: Profile, seed: int
) -> Suite:
    c, applicable = tested.capabilities, operations.applicable(tested.backend)
    every_value = property in operations.must_cover_each_value(applicable)
    if model and isinstance(c, Capabilities):
        return models.suite_for(
            list(model), c, tested.refusal, property, profile, seed, every_value
        )
    drawn = suite(c, tested.refusal, property, profile, seed, every_value)
    drawn.edges[:0] = first_cases(c, tested.refusal, property, seed)
    return drawn


def narrowings(c: Any, model: Sequence[Any]) -> list[Any]:
    """Return the capabilities that are left for each layer of the model, or else `c` itself."""
    if not isinstance(c, Capabilities):
        return [c]
    return [narrowed(c, layer) for layer in model if not models.reason_against(layer, c)] or [c]


def long_prefills(
    c: Any, model: Sequence[Any], property: str, interpreted: bool, seed: int
) -> Iterable[Any]:
    """Return prefills that are longer than the windows of the model's layers.

    Without a model, use the windows of the table's models, unless kernels are interpreted.
    """
    if property != "serving_sizes" or (interpreted and not model):
        return ()
    return windowed_prefills(c, model or [each.layer for each in table.layers()], seed)
