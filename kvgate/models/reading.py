"""Read a model's attention layers from the fields of its config.json."""

from typing import Any

from kvgate.core.errors import described
from kvgate.properties.ops.attention import model_config
from kvgate.properties.ops.attention.model_config import SPARSE, SPARSE_LATENT, Layers


def read(fields: Any) -> Layers:
    """Return the layers of the model that transformers builds, or else a guess at them."""
    layers = _text_layers(fields)
    return layers._replace(cases=tuple(model_config.with_images(layers.cases, fields)))


def _text_layers(fields: Any) -> Layers:
    text = model_config.text_fields(fields)
    if not any(name in part for part in (fields, text) for name in ("model_type", "architectures")):
        return _guessed(fields, "its config has no model_type")
    try:
        from kvgate.models import building, modules  # which load torch and transformers
    except ImportError:
        return _guessed(fields, "transformers is not installed (see kvgate[model])")
    reason = f"transformers does not know its model_type, {str(fields.get('model_type'))[:60]!r}"
    for part in [fields] if text is fields else [fields, text]:
        try:
            if not building.config_class(part):
                continue
            model = building.language_model(building.config_of(part))
        except Exception as error:  # transformers raises all kinds for a config that it dislikes
            reason = f"transformers cannot build it ({' '.join(described(error).split())[:200]})"
        else:
            return _with_lists(modules.layers_in(model), getattr(model.config, "index_topk", None))
    try:
        return _guessed(fields, reason)
    except ValueError as error:
        raise ValueError(f"{error}; {reason}") from None


def _guessed(fields: dict[str, Any], reason: str) -> Layers:
    left_out = [
        f"whatever the usual fields of a config do not say (the layers were guessed, as {reason})",
        *model_config.recurrent_layers(fields),
    ]
    if topk := model_config.text_fields(fields).get("index_topk"):
        left_out.append(SPARSE)
    return _with_lists(Layers(tuple(model_config.layers_of(fields)), tuple(left_out)), topk)


def _with_lists(layers: Layers, topk: Any) -> Layers:
    sparse = SPARSE in layers.left_out and type(topk) is int
    if not (sparse and any(layer.latent for layer in layers.cases)):
        return layers
    left_out = (SPARSE_LATENT if each == SPARSE else each for each in layers.left_out)
    return Layers(tuple(model_config.with_lists(layers.cases, topk)), tuple(left_out))
