"""Numbers whose rounding errors are far from independent, as users' own tensors may be.

Each function takes randn queries, keys and values, and returns others.
"""

import math

import torch

import kvgate
from kvgate.properties.ops.attention.inputs.build import assemble
from kvgate.properties.ops.attention.inputs.generated import Numbers
from kvgate.properties.ops.attention.memory.placed import PlacedBatch


def randn(q, k, v):
    return q, k, v


def uniform(q, k, v):
    return [torch.rand_like(x) for x in (q, k, v)]


def constant(q, k, v):
    return torch.full_like(q, 0.3), torch.full_like(k, 0.7), torch.full_like(v, 1.1)


def few_tokens(q, k, v):
    """A text of three words, with no positions in its keys."""
    words = torch.randint(3, (len(k),)).clamp(max=len(k) - 1)
    return 2 * q, k[words], v[words]


def values_are_keys(q, k, v):
    return q, k, k


def low_rank(q, k, v):
    hidden = torch.randn(len(k), 2)
    return [
        torch.einsum("tr,rhd->thd", hidden[-len(x) :], torch.randn(2, *x.shape[1:]))
        for x in (q, k, v)
    ]


def outlier_channels(q, k, v):
    """As trained models have: a few large channels, nearly the same in every key."""
    offset = torch.zeros(k.shape[-1])
    offset[:3] = torch.tensor([40.0, -25.0, 12.0])
    return q + offset / 5, k + offset, v


def halves_cancel(q, k, v):
    sign = 1 - 2.0 * (torch.arange(len(v)) >= len(v) // 2)
    return q / 8, k, v[:1] * sign[:, None, None] + v / 100


def nearly_equal_scores(q, k, v):
    return q[:1].expand_as(q), k[:1] + k / 300, k


def one_value_for_each_token(q, k, v):
    return q[:1, :1].expand_as(q), k, v[..., :1].expand_as(v)


def small_integers(q, k, v):
    return [x.round() for x in (q, k, v)]


def large_scores(q, k, v):
    return 12 * q, 12 * k, v


def first_key_is_a_sink(q, k, v):
    direction = torch.randn(k.shape[-1]).sign()
    k, v = k.clone(), v + 1
    k[0], v[0] = direction * 12 / math.sqrt(k.shape[-1]), 0.01
    return q + direction, k, v


def counting(q, k, v):
    return [torch.arange(x.numel()).view(x.shape) / x.numel() for x in (q, k, v)]


def smooth(q, k, v):
    return [x.cumsum(0) / math.sqrt(len(x)) for x in (4 * q, k, v)]


def tiny_values(q, k, v):
    return q, k, v / 5000


FAMILIES = (
    *(randn, uniform, constant, few_tokens, values_are_keys, low_rank, outlier_channels),
    *(halves_cancel, nearly_equal_scores, one_value_for_each_token, small_integers, large_scores),
    *(first_key_is_a_sink, counting, smooth, tiny_values),
)


def call(backend, case, family=randn):
    """The output, the LSE and the batch's fields, after a step on a family's numbers."""
    torch.manual_seed(case.seed)
    numbers = []
    for queries, keys in case.seqs:
        shapes = (queries, case.heads), (keys, case.kv_heads), (keys, case.kv_heads)
        drawn = family(*(torch.randn(*shape, case.head_size) for shape in shapes))
        numbers.append(Numbers(*(x.to(getattr(torch, case.dtype)) for x in drawn)))
    batch = PlacedBatch(case, assemble(case, numbers), backend.capabilities.layout, "cpu").batch
    backend.update_cache(batch)
    output, lse = backend.forward(batch)
    return output, lse, vars(batch)


def step(**fields):
    usual = {"kv_heads": 2, "gqa_ratio": 2, "seqs": [(1, 700), (9, 90)], "dtype": "bfloat16"}
    return kvgate.Case(
        property="accuracy", inputs="randn", hazards=["shuffled_pages"], **usual | fields
    )
