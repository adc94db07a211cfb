"""What goes into a CUDA graph, with a graph that only logs."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import kvgate
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention import backend as interface
from kvgate.properties.ops.attention.checks.graphs import captured
from kvgate.properties.ops.attention.checks.step import Step


@pytest.mark.parametrize(
    ("own_write", "wanted"),
    [
        (True, ["begin", "own write", "forward", "end", "replay"]),
        (False, ["begin", "forward", "end", "oracle's write", "replay"]),
    ],
)
def test_the_oracles_write_stays_outside_the_graph(monkeypatch, own_write, wanted):
    log = []

    @contextmanager
    def capturing(graph):
        log.append("begin")
        yield
        log.append("end")

    class Attends(kvgate.Backend):
        def forward(self, batch):
            log.append("forward")

    class Writes(Attends):
        def update_cache(self, batch):
            log.append("own write")

    backend = Writes() if own_write else Attends()
    step = Step(BackendUnderTest(backend, backend.capabilities), kvgate.Case())
    graph = SimpleNamespace(replay=lambda: log.append("replay"))
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(interface, "reference_write", lambda *_: log.append("oracle's write"))
    captured(step)()
    assert log == wanted
