"""From a name or a class to the way that SGLang makes that backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

from kvgate.core.errors import CannotRun, unknown

# A backend called NAME is in the module NAME_backend, except for these.
_NAMED_OTHERWISE = {
    "torch_flex": "flex_attention",
    "flashattention": "fa3",
    "flashinfer_mla": "flashinfer",
    "qwen_sparse_attn": "qsa",
}


@dataclass(frozen=True)
class Selection:
    label: str  # for messages
    name: str | None  # in SGLang's registry; for a class, that of its nearest registered ancestor
    make: Callable[[Any], Any]  # from a model runner to a backend


def select(class_or_name: type | str) -> Selection:
    if isinstance(class_or_name, type):
        return Selection(class_or_name.__name__, _registered_name(class_or_name), class_or_name)
    if class_or_name not in ATTENTION_BACKENDS:
        raise CannotRun(unknown("SGLang backend", class_or_name, ATTENTION_BACKENDS))
    return Selection(f"sglang/{class_or_name}", class_or_name, ATTENTION_BACKENDS[class_or_name])


def _registered_name(backend_class: type) -> str | None:
    """Return the registry's name for the nearest of SGLang's own classes among the ancestors."""
    for ancestor in backend_class.__mro__:
        stem = ancestor.__module__.removeprefix("sglang.srt.layers.attention.")
        name = stem.removesuffix("_backend")
        name = _NAMED_OTHERWISE.get(name, name)
        if stem != ancestor.__module__ and name in ATTENTION_BACKENDS:
            return name
    return None
