"""Lists of keys, ranks, the indexer and the compressor, on numbers small enough to check by eye."""

import math

import pytest
import torch

from kvgate.reference import compress, selection
from kvgate.reference.attention import Options, attend
from kvgate.reference.merge import merge_ranks
from kvgate.reference.parallel import held_positions


def weights(position, **options):
    """That one query gives each of eight equal keys."""
    keys = torch.eye(8)[:, None]
    result = attend(
        torch.zeros(1, 1, 8), keys, keys, torch.tensor([position]), Options(1.0, **options)
    )
    return result.output.flatten().tolist(), float(result.lse)


def test_a_list_alone_decides_and_a_repeat_counts_twice():
    found, lse = weights(2, topk_indices=torch.tensor([[[6, -1, 1, 6, 99, 0]]]))
    assert found == pytest.approx([0.25, 0.25, 0, 0, 0, 0, 0.5, 0])
    assert lse == pytest.approx(math.log(4))


def test_an_empty_list_gives_zeros():
    assert weights(2, topk_indices=torch.full((1, 1, 3), -1)) == ([0] * 8, -math.inf)


def test_blocks_are_masked_causally():
    found, _ = weights(6, topk_indices=torch.tensor([[[3, 0]]]), topk_block=2)
    assert found == pytest.approx([1 / 3, 1 / 3, 0, 0, 0, 0, 1 / 3, 0])


def test_a_rank_sees_its_own_keys_up_to_the_query():
    assert held_positions(5, 3, 2, 1).tolist() == [2, 3, 8, 9, 14]
    found, _ = weights(6, cp_ranks=2, cp_rank=1, cp_interleave=2)
    assert found == pytest.approx([0, 0, 1 / 3, 1 / 3, 0, 0, 1 / 3, 0])


def test_the_ranks_merged_are_the_whole():
    query, key, value = torch.randn(3, 9, 2, 4).unbind()
    whole = attend(query, key, value, torch.arange(9), Options(0.5))
    ranks = (Options(0.5, cp_ranks=4, cp_rank=rank, cp_interleave=2) for rank in range(4))
    outputs, lses, _ = map(
        torch.stack,
        zip(*(attend(query, key, value, torch.arange(9), x) for x in ranks), strict=True),
    )
    assert lses[3, :6].isinf().all()
    for given in (lses, lses.abs().where(lses.isinf(), lses)):
        torch.testing.assert_close(merge_ranks(outputs, given), whole[:2])


def test_the_indexer_clamps_each_head_before_its_weight():
    query, key = torch.tensor([[[1.0], [-1.0]]]), torch.tensor([[2.0], [-3.0], [0.5]])
    logits = selection.indexer_logits(query, torch.tensor([[10.0, -1.0]]), key)
    assert logits.tolist() == [[20, -3, 5]]
    assert selection.top_k(logits, 4).tolist() == [[0, 2, 1, -1]]


def test_an_overlapping_entry_pools_the_halves_of_two_groups():
    states = torch.arange(24.0).view(6, 4)
    assert compress.pooled_tokens(states, 0, 2, True).tolist() == [[2, 3], [6, 7]]
    assert compress.pooled_tokens(states, 2, 2, True).tolist() == [
        [8, 9],
        [12, 13],
        [18, 19],
        [22, 23],
    ]


def test_an_entry_is_pooled_normalised_and_turned_by_its_first_token():
    values = torch.tensor([[0.0] * 4] * 2 + [[4.0, 0, 8, 0], [0, 4, 0, 0]])
    scores = torch.tensor([[0.0] * 4] * 3 + [[0, math.log(3), 0, 0]])
    quarter_turn = torch.tensor([[1.0, 0], [1, 0], [0, 1], [1, 0]])
    entry = compress.entry(values, scores, 1, 2, False, torch.full((4,), 3.0), 1.75, quarter_turn)
    assert entry.tolist() == pytest.approx([2, 3, 0, 4])
