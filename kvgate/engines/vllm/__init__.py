"""vLLM's backend classes as targets, under vLLM's own `Attention` layers and metadata builders."""

from kvgate.engines.vllm.startup import VLLM, default_gpu
from kvgate.properties.ops.attention.backend import Backend


def start(source: str | None, hint: str) -> None:
    """Start vLLM and import its attention layers. `hint` holds names that suggest a GPU."""
    VLLM.start_with_layers(source, default_gpu(hint))


def backend(class_or_name: type | str) -> Backend:
    from kvgate.engines.vllm.target import VllmTarget

    return VllmTarget(class_or_name)
