"""Copy what the layers are given and what they return, into buffers that never move.

A CUDA graph captures these copies with the rest of the model, so its replays fill the buffers too.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from kvgate.core.errors import CannotRun
from kvgate.watch.in_server.guard import Guard


class Taps:
    def __init__(self, layers: dict[str, Any], most_rows: int, device: Any, guard: Guard) -> None:
        self._names, self._most_rows, self._guard = list(layers), most_rows, guard
        self.buffers: dict[str, Tensor] = {}  # under names such as "LAYER.query"
        self.sums = torch.zeros(len(layers), most_rows, dtype=torch.float32, device=device)
        self._calls = Counter[tuple[str, int]]()  # since the step began, by layer and rows
        self._are_on = True
        self.seconds = 0.0  # that the host has spent in them since the step began

    def install(self, name: str, layer: Any, parts: Collection[str]) -> None:
        """Sum the rows of a layer's output, and copy those of its tensors that `parts` names."""
        forward, sums = layer.impl.forward, self.sums[self._names.index(name)]

        def before(query: Tensor, key: Tensor, value: Tensor) -> None:
            self._calls[name, len(query)] += 1
            for part, x in (("query", query), ("key", key), ("value", value)):
                if part in parts:
                    self._copy(f"{name}.{part}", x)

        def after(output: Tensor, output_scale: Tensor | None = None, **_: Any) -> None:
            if output_scale is not None:
                raise CannotRun("the server fuses attention with the quantising of its output")
            torch.sum(output.flatten(1), 1, dtype=torch.float32, out=sums[: len(output)])
            if "output" in parts:
                self._copy(f"{name}.output", output)

        def tapped(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._are_on:
                return forward(layer, *args, **kwargs)
            self._run(before, *args[:3])  # A backend may change its inputs in place.
            result = forward(layer, *args, **kwargs)
            self._run(after, **kwargs)
            return result

        layer.impl.forward = tapped

    def _run(self, tap: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        began = time.perf_counter()
        self._guard.run(tap, *args, **kwargs)
        self.seconds += time.perf_counter() - began

    def _copy(self, name: str, x: Tensor) -> None:
        if name not in self.buffers:  # The first call is a warm-up, so no graph owns this memory.
            self.buffers[name] = x.new_empty(self._most_rows, *x.shape[1:])
        self.buffers[name][: len(x)].copy_(x)

    def begin_step(self, is_recorded: bool) -> None:
        self._calls.clear()
        self._are_on, self.seconds = is_recorded, 0.0

    def end_step(self) -> None:
        self._are_on = True  # Any graph that is captured between steps must have the taps.

    def were_in_a_graph(self, rows: int) -> bool:
        """Return whether a recorded step was the replay of a graph, in which no Python runs."""
        if not self._calls:
            return True
        for name in self._names:
            if self._calls[name, rows] != 1:
                raise CannotRun(f"the model did not call {name} once with all of a step's tokens")
        return False
