"""Read a built model's attention layers from the attributes of its attention modules."""

import inspect
import math
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import transformers

from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.model_config import SPARSE, Layers, latent_layers, some_layers

# The names that transformers' modules give to each thing, the most exact first.
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "num_query_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
_HEAD_SIZE = ("qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim")
_WIDTH = ("embed_dim", "hidden_size", "dim", "d_model")
_SCALE = ("scaling", "softmax_scale", "scale")
_SOFTCAP = ("attn_logit_softcapping", "attention_logits_soft_cap")

_ATTENTION = re.compile("Attention|Attn|MLA")
_NO_SOFTMAX = re.compile("Lightning|Delta|Deformable|Rwkv")
_RECURRENT = re.compile("Lightning|Delta|Rwkv|Mamba|Recurrent|ShortConv|LinearAtt")
_FEED_FORWARD = ("mlp", "moe")  # the types of layer that mix no tokens
_CROSS = re.compile("cross_?att|encoder_attn|encoder_decoder_att|EncDecAtt", re.IGNORECASE)
_MASK = re.compile(r"create_\w+_mask")
_BIAS = re.compile(r"rel(ative)?_|position_bias|pos_bias|r_r_bias")
_UNWINDOWED = ("full_attention", "chunked_attention", "indexed_attention", "hybrid")
_EXPRESSIBLE = (*_UNWINDOWED, "sliding_attention")
_UNSCALED = ("gpt_neo",)  # these models do not scale their scores
_PREFIX_LM = ("gemma", "gemma2")  # here "bidirectional" applies only to PaliGemma's prompt
_ALIBI = ("bloom", "mpt")  # these models add ALiBi whatever their config says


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
        """Return a field of the config, as this module's layer has it."""
        config, index = self.config, self.number_in_stack
        if getattr(config, "is_heterogeneous", False) and index is not None:
            config = config.per_layer_config[index]
        return getattr(config, name, None)

    @property
    def number_in_stack(self) -> int | None:
        numbers = re.findall(r"\.(\d+)(?=\.|$)", self.path)
        own = getattr(self.module, "layer_idx", None)
        if type(own) is int and own >= 0:
            return own
        return int(numbers[0]) if numbers else None

    @property
    def side(self) -> str | None:
        """The half of an encoder-decoder model that holds this module, if the path says."""
        match = re.match(r"(?:\.\w+)??\.(encoder|decoder)\.", self.path)
        return match[1] if match else None

    @property
    def layer_type(self) -> str | None:
        types, index = getattr(self.config, "layer_types", None), self.number_in_stack
        return types[index] if types and index is not None and index < len(types) else None


def layers_in(model: Any, checked: Collection[torch.nn.Module] | None = None) -> Layers:
    """Return one case for each kind of layer. Raise ValueError if no layer can be read.

    `checked` are the attention modules that a run checks. The default is all that were read.
    """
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
    checked = {site.module for site in sites} if checked is None else checked
    left_out = [
        *(phrase for stack in _stacks(model, sites) for phrase in _other_layers(*stack, checked)),
        *(phrase for site in sites for phrase in _inexpressible(site)),
    ]
    if not text:
        left_out.append("all but the shapes of the model's attention, as it has no vocabulary")
    return Layers(tuple(dict.fromkeys(cases)), tuple(dict.fromkeys(left_out)))


def _stacks(model: Any, sites: list[_Site]) -> Iterator[tuple[torch.nn.ModuleList, Any]]:
    """Yield each list of layers that holds attention modules, with those modules' config."""
    configs = {}
    for site in sites:
        if match := re.match(r"\.(.+?)\.\d+(\.|$)", site.path):
            configs[match[1]] = site.config
    for path, config in configs.items():
        if isinstance(stack := model.get_submodule(path), torch.nn.ModuleList):
            yield stack, config


def _other_layers(
    stack: torch.nn.ModuleList, config: Any, checked: Collection[torch.nn.Module]
) -> Iterator[str]:
    """Yield phrases for the layers that are recurrent, or that have no checked attention."""
    types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    feed_forward = {number for number, name in enumerate(types) if name in _FEED_FORWARD}
    recurrent, unread = [], []
    for number, layer in enumerate(stack):
        parts = list(layer.modules())
        if any(_is_recurrent(part, config) for part in parts):
            recurrent.append(number)
        elif number not in feed_forward and not any(part in checked for part in parts):
            unread.append(number)
    if recurrent:
        yield some_layers(recurrent, len(stack), "recurrent part")
    if unread:
        layers = some_layers(unread, len(stack), "whole")
        yield f"{layers}, where kvgate found no attention to check"


def _is_recurrent(module: torch.nn.Module, config: Any) -> bool:
    """Return whether a module has a recurrent name, or the `A_log` that decays a state."""
    family = type(config).__name__.removesuffix("Config")  # such as RecurrentGemma
    name = type(module).__name__.removeprefix(family)
    return bool(_RECURRENT.search(name)) or hasattr(module, "A_log")


def _sites(site: _Site) -> list[_Site]:
    """Return the innermost modules that are named for attention and have a head count or size."""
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
    """Return the globals and attributes that a module's `forward` refers to."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


def _layers(site: _Site, model: Any, has_decoder: bool) -> list[Case]:
    heads, kv_heads, head_size, value_size = _shapes(site)
    scale = 1.0 if site.config.model_type in _UNSCALED else site.number(*_SCALE)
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
    """Return the numbers of query and KV heads, and the sizes of a key and a value."""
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
    """Return the module's window: a query sees a key that is less than this far from it."""
    if getattr(site.module, "attention_type", None) == "local":
        return int(site.setting("window_size"))
    if site.layer_type in _UNWINDOWED:
        return None
    if hasattr(site.module, "sliding_window"):
        return site.size("sliding_window")
    return site.setting("sliding_window") or None


def _inexpressible(site: _Site) -> Iterator[str]:
    """Yield a phrase for each thing that the module does and a case cannot express."""
    parts = [name for name, _ in (*site.module.named_children(), *site.module.named_parameters())]
    name = type(site.module).__name__
    if "indexer" in parts or site.layer_type == "indexed_attention":
        yield SPARSE
    elif "attention" in str(site.layer_type) and site.layer_type not in _EXPRESSIBLE:
        yield f"how the model's {site.layer_type} layers differ from plain attention"
    if "Merged" in name:
        yield "the decoder's one softmax over its own keys and the encoder's"
    if "ALL_ATTENTION_FUNCTIONS" not in _names_used_by(site.module):
        yield f"any mask or bias that is peculiar to {name}, which attends in code of its own"
    if any(_BIAS.match(part) for part in parts):
        yield "the learned position bias that the model adds to its scores"
