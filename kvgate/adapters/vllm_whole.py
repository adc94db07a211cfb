"""A base for targets that call kernels whose files import much of vLLM."""

from typing import Any

from kvgate import Backend
from kvgate.core.errors import CannotRun, located
from kvgate.engines import peer
from kvgate.engines.vllm import startup


class WholeVllm(Backend):
    slow_to_load = True
    stand_ins: list[str]

    def __init__(self, source: str | None = None) -> None:
        self.vllm = startup.start(source, "")
        self.stand_ins = [x for x in self.vllm.stand_ins() if not x.startswith("vLLM's")]
        self.load()

    def load(self) -> None:
        """Find what the target calls."""

    def find(self, module: str, name: str) -> Any:
        """A name that has moved is no kernel's fault."""
        if module.startswith("models."):  # a model's initialiser imports all its processors
            peer.empty_package(".".join(["vllm", *module.split(".")[:2]]), self.vllm.root.parent)
        try:
            return getattr(self.vllm.module(module), name)
        except (ImportError, AttributeError) as error:
            known = "this adapter was written for vLLM 0.35"
            raise CannotRun(
                f"cannot load {name} from vllm.{module}: {located(error)}; {known}"
            ) from None
