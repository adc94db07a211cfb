"""Build a model with no weights from the fields of a config.json, with transformers' classes."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from huggingface_hub import constants as hub
from transformers.initialization import no_init_weights

from kvgate.properties.ops.attention.model_config import MOST_LAYERS

# These fields name code or kernels to download, or say how weights are stored.
_IGNORED = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")
_MOST_MODULES = 200_000


def config_class(fields: dict[str, Any]) -> Any:
    """Return the config class that `model_type` or else `architectures` names, if any."""
    model_type, names = fields.get("model_type"), fields.get("architectures")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    for name in names if isinstance(names, list) else ():
        if model := _model_class(getattr(transformers, str(name), None)):
            return model.config_class
    return None


def config_of(fields: dict[str, Any]) -> Any:
    """Return the config with its defaults filled in. `config_class` must recognise the fields."""
    own = {name: value for name, value in _cleaned(fields).items() if name != "model_type"}
    kind = config_class(fields)
    if "text_config" in kind.sub_configs and "num_attention_heads" in own:
        own.setdefault("text_config", dict(own))  # or some classes would build their defaults
    with _quietly():
        return kind.from_dict(own)


def language_model(config: Any) -> torch.nn.Module:
    """Build the model's text part on the meta device, or the whole model if it has no such part."""
    with _quietly(), _limited(), no_init_weights(), torch.device("meta"):
        # Some text parts can be built only by the model around them.
        with suppress(Exception):
            if (text := _text_part(config)) is not config:
                return _built(text)
        return _built(config)


def _built(config: Any) -> torch.nn.Module:
    if (model := _base_class(config)) is None:
        raise ValueError("transformers has no model for this config")
    return model._from_config(config, attn_implementation="eager")


def _text_part(config: Any) -> Any:
    while not config.is_encoder_decoder:
        text = config.get_text_config(decoder=True)
        if text is config or not isinstance(text, transformers.PreTrainedConfig):
            break
        config = text
    return config


def _base_class(config: Any) -> Any:
    """Return the model class for a config, without a task's head if there is a choice."""
    if type(config) in transformers.MODEL_MAPPING:
        found = transformers.MODEL_MAPPING[type(config)]
        return found[0] if isinstance(found, tuple) else found
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    classes = [
        model
        for model in map(_model_class, vars(importlib.import_module(name)).values())
        if model and model.config_class is type(config) and "PreTrained" not in model.__name__
    ]
    return min(classes, key=lambda model: not model.__name__.endswith("Model"), default=None)


def _model_class(found: Any) -> Any:
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _cleaned(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in fields.items():
        if name.endswith(("layers", "layer")) and type(value) is int and value > MOST_LAYERS:
            raise ValueError(f"{name} must be at most {MOST_LAYERS:,}, not {value:,}")
        if not any(word in name for word in _IGNORED):
            kept[name] = _cleaned(value) if isinstance(value, dict) else value
    return kept


@contextmanager
def _quietly() -> Iterator[None]:
    """Turn off warnings and downloads. Some configs would download a backbone's config."""
    offline, verbosity = hub.HF_HUB_OFFLINE, transformers.logging.get_verbosity()
    hub.HF_HUB_OFFLINE = True
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        hub.HF_HUB_OFFLINE = offline
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def _limited() -> Iterator[None]:
    """Stop building a model that a damaged config makes endless."""
    modules = 0

    def count(*_: object) -> None:
        nonlocal modules
        modules += 1
        if modules > _MOST_MODULES:
            raise ValueError(f"the model has more than {_MOST_MODULES:,} modules")

    with torch.nn.modules.module.register_module_module_registration_hook(count):
        yield
