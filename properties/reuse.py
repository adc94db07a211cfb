"""New lengths in the same buffers are obeyed, eagerly and by a captured graph."""

from typing import Any

import torch

from kvgate.core.case import Case
from kvgate.properties.attention import judge_step
from kvgate.properties.judges import Judgement
from kvgate.properties.placement import metadata
from kvgate.properties.step import Step
from kvgate.properties.subject import Inconclusive, Subject


def obeys_new_lengths(subject: Subject, case: Case) -> Judgement:
    # The earlier step has the same sequences in reverse, with less context, and writes nothing.
    seqs = [(q, n - case.context(seq) // 2) for seq, (q, n) in enumerate(case.seqs)]
    earlier = case.but(seqs=tuple(reversed(seqs)))
    if earlier.seqs == case.seqs or subject.refusal(earlier):
        raise Inconclusive("there are no other lengths to start from")
    step = Step(subject, case)
    fixture = step.fixture
    for buffer in fixture.buffers:
        buffer.remember()
    for name, content in metadata(earlier, fixture.placement.table[::-1]).items():
        fixture.tensors[name][: len(content)] = content
    for name in fixture.tensors.keys() & {"tree_mask", "prefix_ranges"}:
        fixture.tensors[name].fill_(name == "tree_mask")
    fixture.tensors["slot_mapping"].fill_(-1)

    step.call(step.update_and_forward)
    graph, returned = None, None
    if subject.device != "cpu" and "cuda_graph" in subject.capabilities.features:
        graph = torch.cuda.CUDAGraph()
        returned = step.call(lambda: capture(graph, step))
    for buffer in fixture.buffers:
        buffer.undo_change()

    if graph is None:
        return judge_step(step.run())

    def replay() -> Any:
        graph.replay()
        return returned

    return judge_step(step.run_fused(replay))


def capture(graph: torch.cuda.CUDAGraph, step: Step) -> Any:
    with torch.cuda.graph(graph):
        return step.update_and_forward()
