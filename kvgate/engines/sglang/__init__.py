"""SGLang's attention backend classes as targets.

Every module here but `startup` imports SGLang, so it can be imported only after `start`.
"""

from kvgate.core.errors import CannotRun
from kvgate.engines.sglang.startup import SGLANG
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.spec.backend import BaseBackend


def start(source: str | None, hint: str) -> None:
    """Start SGLang and import its attention layers. `hint` is not needed to choose a GPU."""
    SGLANG.start_with_layers(source)
    if SGLANG.posed and SGLANG.posed.startswith("gfx"):
        raise CannotRun(f"SGLang's classes cannot pose as {SGLANG.posed} without a ROCm build")


def whole_engine(flags: list[str]) -> BaseBackend:
    with SGLANG.importing():
        from kvgate.engines.sglang.whole.target import SglangEngine

    return SglangEngine(flags)


def backend(class_or_name: type | str) -> Backend:
    with SGLANG.importing():
        from kvgate.engines.sglang.target import SglangTarget

    return SglangTarget(class_or_name)
