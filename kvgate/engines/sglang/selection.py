"""Find how SGLang makes the backend that has a given name or class."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

from kvgate.core.errors import CannotRun, unknown

# A backend called NAME is in the module NAME_backend, except for these.
_NAMED_OTHERWISE = {
    "torch_flex": "flex_attention",
    "flashattention": "fa3",
    "flashinfer_mla": "flashinfer",
    "qwen_sparse_attn": "qsa",
}


class Selection(NamedTuple):
    label: str  # names the backend in messages
    name: str | None  # the name in SGLang's registry, of the class or of its nearest ancestor
    make: Callable[[Any], Any]  # makes the backend from a model runner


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
