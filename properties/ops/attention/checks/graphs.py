"""Capture a step as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch

from kvgate.properties.spec.backend import defines

from .step import Step


def captured(step: Step) -> Callable[[], Any]:
    """Return a function that replays the step on whatever its buffers then hold.

    If the backend has no write of its own, the oracle's stays outside the graph, because it waits
    for the device.
    """
    backend, batch, graph = step.tested.backend, step.placed.batch, torch.cuda.CUDAGraph()
    own_write = defines(backend, "update_cache")

    def capture() -> Any:
        with torch.cuda.graph(graph):
            return step.update_and_forward() if own_write else backend.forward(batch)

    returned = step.call(capture)

    def replay() -> Any:
        if not own_write:
            backend.update_cache(batch)
        graph.replay()
        return returned

    return replay
