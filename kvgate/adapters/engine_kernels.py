"""The base class of the targets that call an engine's kernels directly."""

from typing import Any

from kvgate import Backend
from kvgate.engines.engine import Engine


class EngineKernels(Backend):
    """A subclass sets `engine` to VLLM or SGLANG, and calls `find` in its `load`."""

    engine: Engine
    needs_extra = True  # whether the kernels import the engine's layers or its configuration
    slow_to_load = True

    def __init__(self, source: str | None = None) -> None:
        self._source = source
        if self.needs_extra:
            self.engine.start_with_layers(source)
        self.load()
        self.stand_ins = [*self.engine.replaced_parts(), *self.stand_ins]

    def load(self) -> None:
        """Find the functions that the target calls."""
        raise NotImplementedError

    def find(self, module: str, name: str) -> Any:
        """Import `name` from a module of the engine, such as "v1.attention.ops.dcp"."""
        return self.engine.find(self._source, module, name)
