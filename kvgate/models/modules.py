"""The attention layers of a built model, read from the attributes of its attention modules."""

import inspect
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from kvgate.properties.spec.case import Case
from kvgate.properties.spec.model_config import SPARSE, Layers, latent_layers

# The names that transformers' modules give to each thing, the most exact first.
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "num_query_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
_HEAD_SIZE = ("qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim")
_WIDTH = ("embed_dim", "hidden_size", "dim", "d_model")
_SCALE = ("scaling", "softmax_scale", "scale")
_SOFTCAP = ("attn_logit_softcapping", "attention_logits_soft_cap")

_ATTENTION = re.compile("Attention|Attn|MLA")
_NO_SOFTMAX = re.compile("Lightning|Delta|Deformable|Rwkv")
_CROSS = re.compile("cross_?att|encoder_attn|encoder_decoder_att|EncDecAtt", re.IGNORECASE)
_MASK = re.compile(r"create_\w+_mask")
_BIAS = re.compile(r"rel(ative)?_|position_bias|pos_bias|r_r_bias")
_UNWINDOWED = ("full_attention", "chunked_attention", "indexed_attention", "hybrid")
_EXPRESSIBLE = (*_UNWINDOWED, "sliding_attention")
_UNSCALED = ("gpt_neo",)  # whose modules have no scale because they apply none
_PREFIX_LM = ("gemma", "gemma2")  # in which bidirectional means PaliGemma's prompt, not all keys
_ALIBI = ("bloom", "mpt")  # whose models add it whatever the config says


class _Site(NamedTuple):
    """An attention module, and where it is in its model."""

    module: Any
    path: str
    config: Any  # its own, or that of the nearest module around it
    masks: frozenset[str] = frozenset()  # the mask functions of the nearest module that calls any

    def size(self, *names: str) -> int | None:
        values = (getattr(self.module, name, None) for name in names)
        return next((x for x in values if type(x) is int and x > 0), None)

    def number(self, *names: str) -> float | None:
        values = (getattr(self.module, name, None) for name in names)
        return next((float(x) for x in values if isinstance(x, int | float) and x > 0), None)

    def setting(self, name: str) -> Any:
        """A field of the config, as this module's layer has it."""
        config, index = self.config, self.number_in_stack
        if getattr(config, "is_heterogeneous", False) and index is not None:
            config = config.per_layer_config[index]
        return getattr(config, name, None)

    @property
    def number_in_stack(self) -> int | None:
        numbers = re.findall(r"\.(\d+)(?=\.|$)", self.path)
        own = getattr(self.module, "layer_idx", None)
        return own if type(own) is int and own >= 0 else int(numbers[0]) if numbers else None

    @property
    def side(self) -> str | None:
        """Which half of an encoder-decoder model it is in."""
        match = re.match(r"(?:\.\w+)??\.(encoder|decoder)\.", self.path)
        return match[1] if match else None

    @property
    def layer_type(self) -> str | None:
        types, index = getattr(self.config, "layer_types", None), self.number_in_stack
        return types[index] if types and index is not None and index < len(types) else None


def layers_in(model: Any) -> Layers:
    """One case for each kind of layer. Raises ValueError if there is none that can be read."""
    sites = _sites(_Site(model, "", model.config))
    if not sites:
        raise ValueError("it has no softmax attention that kvgate can read")
    # Towers for images and sound have no vocabulary. They count only as a decoder's one encoder.
    text = [site for site in sites if getattr(site.config, "vocab_size", None)]
    needs_encoder = model.config.is_encoder_decoder and all(x.side != "encoder" for x in text)
    if text and not needs_encoder:
        sites = text
    has_decoder = any(_is_causal(site, model) for site in sites)
    cases = [case for site in sites for case in _layers(site, model, has_decoder)]
    notes = [note for site in sites for note in _notes(site)]
    if not text:
        notes.append("the model has no vocabulary: only the shapes of its attention were read")
    return Layers(tuple(dict.fromkeys(cases)), tuple(dict.fromkeys(notes)))


def _sites(site: _Site) -> list[_Site]:
    """The innermost modules that are named for attention and know their heads."""
    module, name = site.module, type(site.module).__name__
    if isinstance(own := getattr(module, "config", None), transformers.PreTrainedConfig):
        site = site._replace(config=own)
    if masks := frozenset(filter(_MASK.fullmatch, _names_used_by(module))):
        site = site._replace(masks=masks)
    inner = [
        found
        for part, child in module.named_children()
        if "indexer" not in part
        for found in _sites(site._replace(module=child, path=f"{site.path}.{part}"))
    ]
    if inner or not _ATTENTION.search(name) or _NO_SOFTMAX.search(name):
        return inner
    if site.layer_type == "linear_attention" or not site.size(*_HEADS, *_HEAD_SIZE):
        return []
    return [site]


def _names_used_by(module: torch.nn.Module) -> tuple[str, ...]:
    """The globals and attributes that a module's `forward` refers to."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


def _layers(site: _Site, model: Any, has_decoder: bool) -> list[Case]:
    heads, kv_heads, head_size, value_size = _shapes(site)
    if site.config.model_type in _UNSCALED:
        scale: float | None = 1.0
    else:
        scale = site.number(*_SCALE)
    if scale and math.isclose(scale, head_size**-0.5):
        scale = None
    attn_type = _attn_type(site, model, has_decoder)
    layer = Case(
        attn_type=attn_type,
        kv_heads=kv_heads,
        gqa_ratio=heads // kv_heads,
        head_size=head_size,
        value_size=None if value_size == head_size else value_size,
        scale=scale,
        softcap=site.number(*_SOFTCAP) or site.setting(_SOFTCAP[0]) or None,
        sinks=getattr(site.module, "sinks", None) is not None,
    )
    if attn_type != "encoder_decoder":
        alibi = site.config.model_type in _ALIBI or site.setting("alibi") is True
        layer = layer.but(alibi=alibi, window=_window(site))
    if attn_type != "decoder":
        return [layer]
    if site.layer_type == "chunked_attention":
        layer = layer.but(window=None, chunk=site.setting("attention_chunk_size"))
    layer = layer.but(shares_cache=bool(getattr(site.module, "is_kv_shared_layer", False)))
    if rank := site.size("kv_lora_rank"):
        return latent_layers(layer, rank, site.size("qk_rope_head_dim") or 0)
    return [layer]


def _shapes(site: _Site) -> tuple[int, int, int, int]:
    """The numbers of query and KV heads, and the sizes of a key and a value."""
    heads, head_size = site.size(*_HEADS), site.size(*_HEAD_SIZE)
    value_size = site.size("v_head_dim") or head_size
    merged = getattr(getattr(site.module, "o_proj", None), "in_features", None)
    if heads is None:
        heads = merged // value_size if merged else site.setting("num_attention_heads")
    if head_size is None and heads and (width := site.size(*_WIDTH)):
        head_size = width // heads
    if type(heads) is not int or not head_size:
        raise ValueError(f"kvgate cannot tell the heads of {type(site.module).__name__}")
    kv_heads = site.size(*_KV_HEADS) or heads // (site.size("num_key_value_groups") or 1)
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"num_key_value_heads: {heads} query heads cannot share {kv_heads}")
    return heads, kv_heads, head_size, value_size or head_size


def _attn_type(site: _Site, model: Any, has_decoder: bool) -> str:
    if _is_cross(site):
        return "encoder_decoder"
    if _is_causal(site, model):
        return "decoder"
    return "encoder" if has_decoder else "encoder_only"


def _is_cross(site: _Site) -> bool:
    names = f"{site.path} {type(site.module).__name__}"
    return bool(_CROSS.search(names)) or getattr(site.module, "is_cross_attention", None) is True


def _is_causal(site: _Site, model: Any) -> bool:
    if _is_cross(site) or site.setting("is_causal") is False:
        return False
    if model.config.is_encoder_decoder and site.side:
        return site.side == "decoder"
    if site.setting("use_bidirectional_attention") in (True, "all"):
        return site.config.model_type in _PREFIX_LM
    if site.masks == {"create_causal_mask"}:
        return True
    for name in ("is_causal", "is_decoder"):
        if isinstance(value := getattr(site.module, name, None), bool):
            return value
    kind = type(site.config)
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return bool(site.setting("is_decoder"))
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _window(site: _Site) -> int | None:
    """As kvgate counts it: a key is seen if it is less than this far from the query."""
    if getattr(site.module, "attention_type", None) == "local":
        return int(site.setting("window_size"))
    if site.layer_type in _UNWINDOWED:
        return None
    if hasattr(site.module, "sliding_window"):
        return site.size("sliding_window")
    return site.setting("sliding_window") or None


def _notes(site: _Site) -> Iterator[str]:
    """What the module does that a case cannot express."""
    parts = [name for name, _ in (*site.module.named_children(), *site.module.named_parameters())]
    if "indexer" in parts or site.layer_type == "indexed_attention":
        yield SPARSE
    elif "attention" in str(site.layer_type) and site.layer_type not in _EXPRESSIBLE:
        yield f"the model's {site.layer_type} layers were checked as plain attention"
    if "Merged" in type(site.module).__name__:
        yield "the decoder has its own keys and the encoder's in one softmax, which was not checked"
    if "ALL_ATTENTION_FUNCTIONS" not in _names_used_by(site.module):
        yield (
            f"{type(site.module).__name__} computes attention in code of its own, "
            "so a mask or a bias that is peculiar to it was not read"
        )
    if any(_BIAS.match(name) for name in parts):
        yield "the model adds a learned position bias to its scores, which was not checked"
