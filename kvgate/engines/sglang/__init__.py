"""SGLang's attention backend classes as targets.

The other modules here import SGLang, so they are imported only once it has been started.
"""

from kvgate.engines.sglang import boot
from kvgate.properties.ops.attention.backend import Backend


def start(source: str | None, hint: str = "") -> None:
    """Make SGLang importable. All its backends get one default GPU, so `hint` is not used."""
    boot.start(source)


def is_backend(candidate: object) -> bool:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

    return isinstance(candidate, type) and issubclass(candidate, AttentionBackend)


def backend(class_or_name: type | str, source: str | None) -> Backend:
    """The gate's backend for a name in SGLang's registry, or for one of its backend classes."""
    stand_ins = boot.start(source)
    from kvgate.engines.sglang.selection import select
    from kvgate.engines.sglang.target import SglangBackend

    return SglangBackend(select(class_or_name), stand_ins)
