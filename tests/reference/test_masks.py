"""The oracle's rarer masks against torch's attention, under masks that are built another way."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from kvgate.reference.attention import Options, attend
from kvgate.reference.masks import positions
from tests.reference.test_attention import batched, shapes, tensors


def sdpa(q, k, v, **options):
    output = scaled_dot_product_attention(*batched(q, k, v), scale=0.3, enable_gqa=True, **options)
    return output[0].transpose(0, 1)


def oracle(q, k, v, **options):
    return attend(q, k, v, positions(len(q), len(k)), Options(0.3, **options)).output


@given(shapes, st.data())
def test_a_tree_token_is_a_decode_of_the_path_that_leads_to_it(shape, data):
    q, k, v = tensors(shape)
    context, paths = len(k) - len(q), []
    for token in range(len(q)):
        parent = data.draw(st.integers(-1, token - 1))
        paths.append([*(paths[parent] if parent >= 0 else []), token])
    tree = torch.tensor([[other in path for other in range(len(q))] for path in paths])
    ours = oracle(q, k, v, tree=tree)
    for token, path in enumerate(paths):
        keys = [*range(context), *(context + other for other in path)]
        torch.testing.assert_close(ours[[token]], sdpa(q[[token]], k[keys], v[keys]))


@given(shapes, st.integers(1, 12))
def test_each_chunk_is_a_causal_prefill_of_its_own(shape, chunk):
    q, k, v = tensors(shape)
    every_query = torch.cat([q.new_zeros(len(k) - len(q), *q.shape[1:]), q])
    chunks = zip(every_query.split(chunk), k.split(chunk), v.split(chunk), strict=True)
    theirs = torch.cat([sdpa(*each, is_causal=True) for each in chunks])
    torch.testing.assert_close(oracle(q, k, v, chunk=chunk), theirs[-len(q) :])


@given(shapes, st.sampled_from([None, 2, 5]), st.data())
def test_tokens_of_one_range_see_each_other_whatever_the_window(shape, window, data):
    q, k, v = tensors(shape)
    edges = sorted(data.draw(st.lists(st.integers(0, len(k)), min_size=4, max_size=4)))
    mask = torch.ones(len(k), len(k), dtype=torch.bool).tril().triu(1 - (window or len(k)))
    for start, end in (edges[:2], edges[2:]):
        mask[start:end, start:end] = True
    ours = oracle(q, k, v, window=window, ranges=torch.tensor(edges).view(2, 2))
    torch.testing.assert_close(ours, sdpa(q, k, v, attn_mask=mask[-len(q) :]))


@given(shapes, st.data())
def test_keys_at_given_positions_are_the_whole_sequence_with_the_rest_masked(shape, data):
    q, k, v = tensors(shape)
    kept = torch.tensor(sorted(data.draw(st.sets(st.integers(0, len(k) - 1))) | {0}))
    pos, slopes = positions(len(q), len(k)), torch.linspace(0.1, 1, q.shape[1])
    distance = pos[:, None] - torch.arange(len(k))
    seen = torch.isin(torch.arange(len(k)), kept) & (distance >= 0)
    bias = (-slopes.double()[:, None, None] * distance).masked_fill(~seen, -torch.inf)
    ours = attend(q, k[kept], v[kept], pos, Options(0.3, alibi_slopes=slopes), key_pos=kept)
    torch.testing.assert_close(ours.output, sdpa(q, k, v, attn_mask=bias))
