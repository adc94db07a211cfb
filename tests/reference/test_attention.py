"""The oracle against torch's own attention."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from kvgate.reference import attention
from kvgate.reference.attention import Options, attend, paged_attention, unpaged_attention
from kvgate.reference.cache import Cache, slots_of
from kvgate.reference.masks import positions
from tests.helpers import python

shapes = st.tuples(*(st.integers(1, most) for most in (9, 30, 3, 5, 24)))


def tensors(shape):
    queries, context, kv_heads, ratio, size = shape
    generator = torch.Generator().manual_seed(sum(shape))
    sizes = [(queries, kv_heads * ratio), *[(queries + context - 1, kv_heads)] * 2]
    return [torch.randn(*each, size, dtype=torch.float64, generator=generator) for each in sizes]


def batched(*xs):
    return [x.transpose(0, 1)[None] for x in xs]


@given(shapes, st.booleans())
def test_agrees_with_sdpa(shape, causal):
    q, k, v = tensors(shape)
    ours = attend(q, k, v, positions(len(q), len(k)), Options(0.3, causal)).output
    mask = causal_lower_right(len(q), len(k)) if causal else None
    theirs = scaled_dot_product_attention(*batched(q, k, v), mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(ours, theirs[0].transpose(0, 1))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(("causal", "window"), [(True, 4), (False, 3), (False, 1), (True, 99)])
def test_every_feature_at_once_agrees_with_flex_attention(causal, window):
    q, k, v = tensors((5, 9, 2, 3, 16))
    slopes, sinks, context, keys = torch.rand(6), torch.randn(6), len(k) - len(q), len(k)
    options = Options(0.7, causal, window, 2.0, slopes, sinks)
    ours = attend(q, k, v, positions(len(q), keys), options)

    def modify(score, batch, head, query, key):
        distance = query + context - key
        seen = (distance.abs() < window) & ((distance >= 0) | (not causal))
        score = 2.0 * torch.tanh(score / 2.0) - slopes[head].double() * distance.abs()
        return torch.where(key == keys, sinks[head].double(), torch.where(seen, score, -torch.inf))

    k, v = (torch.cat([x, torch.zeros_like(x[:1])]) for x in (k, v))  # the sink, as a key
    with torch.compiler.set_stance("force_eager"):
        output, lse = flex_attention(
            *batched(q, k, v), modify, scale=0.7, enable_gqa=True, return_lse=True
        )
    torch.testing.assert_close(ours.output, output[0].transpose(0, 1))
    torch.testing.assert_close(ours.lse, lse[0].T)


@pytest.mark.parametrize("sinks", [None, torch.tensor([1.5])])
def test_a_row_without_keys_gives_zero_and_its_sink(sinks):
    nothing = torch.empty(0, 1, 4)
    result = attend(torch.ones(1, 1, 4), nothing, nothing, positions(1, 0), Options(1, sinks=sinks))
    assert result.output.tolist() == [[[0, 0, 0, 0]]]
    assert result.lse.item() == (-torch.inf if sinks is None else 1.5)


@given(shapes, st.integers(1, 20), st.sampled_from([None, 2]))
def test_paging_chunking_and_padding_change_nothing(shape, page_size, window):
    q, k, v = tensors(shape)
    options = Options(0.3, window=window, sinks=torch.arange(q.shape[1]).float())
    table = torch.randperm(40)[None].int()
    caches = [Cache.of(x.new_full((40, page_size, *x.shape[1:]), torch.nan), "key") for x in (k, v)]
    for cache, rows in zip(caches, (k, v), strict=True):
        cache.write(slots_of(table[0], len(k), page_size), rows)
    lengths = torch.tensor([0, len(q)]), torch.tensor([len(k)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "SCORES_AT_ONCE", 50)
        output, lse = paged_attention(torch.cat([q, q]), *caches, table, *lengths, options)
    whole = attend(q, k, v, positions(len(q), len(k)), options)
    torch.testing.assert_close((output[: len(q)], lse[: len(q)]), whole[:2])
    assert not output[len(q) :].any()


def test_encoder_sequences_read_only_their_own_rows():
    q, k, v = tensors((7, 1, 2, 2, 8))
    output, _ = unpaged_attention(q, k, v, torch.tensor([0, 3, 7]), Options(0.5, causal=False))
    for rows in (slice(0, 3), slice(3, 7)):
        alone = scaled_dot_product_attention(
            *batched(q[rows], k[rows], v[rows]), scale=0.5, enable_gqa=True
        )
        torch.testing.assert_close(output[rows], alone[0].transpose(0, 1))


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
@pytest.mark.sweep
def test_128k_keys_and_2048_queries_fit_in_2_gb(tmp_path):
    script = """
import resource, torch
from kvgate.reference.attention import Cache, Options, paged_attention
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
cache = Cache.of(torch.randn(8192, 16, 1, 8), "key")
table, lengths = torch.arange(8192)[None], (torch.tensor([0, 2048]), torch.tensor([2**17]))
output, _ = paged_attention(torch.randn(2048, 1, 8), cache, cache, table, *lengths, Options(1))
assert output.isfinite().all()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(python("-c", script, cwd=tmp_path).stdout) < 2**20  # the scores alone are 2 GiB
