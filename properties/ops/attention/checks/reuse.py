"""Check that a kernel obeys new lengths in the same buffers, both eagerly and in a CUDA graph."""

import torch

from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive
from kvgate.properties.judge.judgement import Judgement

from ..case import Case
from ..inputs.build import options_of
from ..memory.placed import fields_of_features
from ..memory.placement import metadata
from .graphs import captured
from .step import Step


def obeys_new_lengths(tested: BackendUnderTest, case: Case) -> Judgement:
    # The earlier step has the same sequences in reverse, with less context, and writes nothing.
    seqs = [(q, n - case.context(seq) // 2) for seq, (q, n) in enumerate(case.seqs)]
    earlier = case.but(seqs=tuple(reversed(seqs)))
    if earlier.seqs == case.seqs or tested.refusal(earlier):
        raise Inconclusive("there are no other lengths to start from")
    step = Step(tested, case)
    placed = step.placed
    placed.remember()
    for name, content in metadata(earlier, placed.placement.table[::-1]).items():
        placed.tensors[name][: len(content)] = content
    options = [options_of(earlier, seq) for seq in range(len(seqs))]
    slots = [own[:n] for own, (_, n) in zip(placed.placement.slots, seqs, strict=True)][::-1]
    for name, content in fields_of_features(earlier, options, slots).items():
        if isinstance(content, torch.Tensor):
            placed.tensors[name][..., : content.shape[-1]] = content
    for name in placed.tensors.keys() & {"tree_mask", "prefix_ranges"}:
        placed.tensors[name].fill_(name == "tree_mask")
    placed.tensors["slot_mapping"].fill_(-1)

    batch, takes_graphs = placed.batch, "cuda_graph" in tested.capabilities.features
    pages = batch.kv_indices
    if "exact_page_list" in tested.capabilities.assumes and not takes_graphs:
        batch.kv_indices = pages[: int(placed.tensors["kv_indptr"][-1])]
    step.call(step.update_and_forward)
    batch.kv_indices = pages
    replay = captured(step) if tested.device != "cpu" and takes_graphs else None
    placed.undo_changes()
    return (step.run_fused(replay) if replay else step.run()).judge()
