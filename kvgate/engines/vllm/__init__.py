"""vLLM's backend classes as targets, under vLLM's own `Attention` layers and metadata builders."""

from typing import Any

from kvgate.engines.vllm.startup import start
from kvgate.properties.ops.attention.backend import Backend

__all__ = ["backend", "is_backend", "start"]


def is_backend(candidate: type) -> bool:
    return any(base.__name__ == "AttentionBackend" for base in candidate.__mro__[1:])


def backend(class_or_name: Any, source: str | None) -> Backend:
    from kvgate.engines.vllm.target import VllmTarget

    return VllmTarget(start(source, getattr(class_or_name, "__name__", "")), class_or_name)
