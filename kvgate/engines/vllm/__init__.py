"""vLLM's backend classes as targets, under vLLM's own `Attention` layers and metadata builders."""

from kvgate.core.errors import CannotRun
from kvgate.engines.vllm.startup import VLLM, default_gpu
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.spec.backend import BaseBackend


def start(source: str | None, hint: str) -> None:
    """Start vLLM and import its attention layers. `hint` holds names that suggest a GPU."""
    VLLM.start_with_layers(source, default_gpu(hint))


def whole_engine(flags: list[str]) -> BaseBackend:
    from kvgate.engines.vllm.whole.target import VllmEngine

    return VllmEngine(flags)


def backend(class_or_name: type | str) -> Backend:
    from kvgate.engines.vllm.target import VllmTarget

    if isinstance(class_or_name, type) and VLLM.is_guess and VLLM.posed == "sm90":
        gpu = default_gpu(" ".join(base.__name__ for base in class_or_name.__mro__))
        if gpu != VLLM.posed:
            raise CannotRun(f"{class_or_name.__name__} seems to be for AMD GPUs: add --arch {gpu}")
    return VllmTarget(class_or_name)
