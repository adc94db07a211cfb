"""A model's attention layers from the fields of its config.json, by the best means at hand."""

from typing import Any

from kvgate.core.errors import described
from kvgate.properties.spec import model_config
from kvgate.properties.spec.model_config import Layers


def read(fields: Any) -> Layers:
    """From the model that transformers builds, or else guessed. Raises ValueError."""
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
    notes = [f"the model's layers were guessed from the usual fields of a config, as {reason}"]
    if topk := model_config.text_fields(fields).get("index_topk"):
        notes.append(model_config.SPARSE)
    return _with_lists(Layers(tuple(model_config.layers_of(fields)), tuple(notes)), topk)


def _with_lists(layers: Layers, topk: Any) -> Layers:
    sparse = model_config.SPARSE in layers.notes and type(topk) is int
    if not (sparse and any(layer.latent for layer in layers.cases)):
        return layers
    notes = (model_config.SPARSE_LATENT if x == model_config.SPARSE else x for x in layers.notes)
    return Layers(tuple(model_config.with_lists(layers.cases, topk)), tuple(notes))
