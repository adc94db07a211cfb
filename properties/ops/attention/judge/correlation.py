"""Compute the standard deviation of one output row whose rounding errors may be correlated.

Real activations break the independence that `bounds` assumes. One rounding of the query moves every
score at once, equal numbers round alike, and neighbouring values add up within a split.
"""

import torch
from torch import Tensor

from ..problem import Sequence
from .bounds import PER_KEY_IN_TILES, Roundoff, score_noise, underflowing

_FP32_ADDITION = 2.0**-24


def correlated_sigma(row: Sequence, channels: Tensor, r: Roundoff) -> Tensor:
    """Return the deviation of these channels, for a sequence that has one query and one head."""
    row = row.without_unseen_keys()
    truth, options = row.attend(), row.options
    logits, o = truth.logits[0, 0], truth.output[0, 0, channels]
    q, k, v = row.query[0, 0].double(), row.key[:, 0].double(), row.value[:, 0].double()
    v, p = v[:, channels], (logits - truth.lse[0, 0]).exp()
    slope = None if options.alibi_slopes is None else options.alibi_slopes.double()
    noise = score_noise(q[None], k, logits[None], slope, row, r)

    # These are the effects on the output of a relative error in a key's value, weight and score.
    terms, pulls = p[:, None] * v, p[:, None] * (v - o)
    by_score = pulls
    if options.softcap:
        by_score = pulls / torch.cosh(options.scale * (k @ q) / options.softcap)[:, None] ** 2
    query_error = r.query * q * options.scale + r.query_underflow * q.sign()

    # Logits that are closer than their rounding error share that error.
    alike = (logits / max(r.weights, float(noise.own.max()))).floor()[:, None]
    variance = (
        _in_groups(query_error[:, None] * (k.T @ by_score), _mantissa(q)[:, None])
        + r.weights**2 * torch.maximum(_in_groups(terms, alike), _in_groups(pulls, alike))
        + _in_groups(underflowing(p, r)[0][:, None] * v, alike)
        + _in_groups(pulls * noise.own.T, alike)
        + r.output**2 * _in_splits(terms)
        + _in_a_sum(terms)
        + _in_a_sum(p[:, None]) * o**2
    )
    if r.cache:
        of_keys = _of_rounded_keys(k, q * options.scale, by_score)
        variance += r.cache**2 * (of_keys + _in_groups(terms, _mantissa(v)))
    # The terms above are linear in the scores' errors. The exponential enlarges large errors.
    curvature = (4 * (noise.squared.max() / 3).sqrt()).clamp(max=100).exp()
    return (variance / 3).sqrt() * curvature


def _mantissa(x: Tensor) -> Tensor:
    """Return the mantissas. Numbers with equal mantissas have the same relative rounding error."""
    return torch.frexp(x.abs()).mantissa


def _in_groups(effects: Tensor, groups: Tensor) -> Tensor:
    """Return each column's sum of squares, the larger of that for shared and separate errors.

    Two effects may share one rounding error if their entries in `groups` are equal.
    """
    labels, order = groups.sort(0)
    index = (labels.diff(dim=0, prepend=labels[:1]) != 0).cumsum(0).expand_as(effects)
    in_order = effects.gather(0, order.expand_as(effects))
    sums = torch.zeros_like(effects).scatter_add_(0, index, in_order)
    return torch.maximum(sums.square().sum(0), effects.square().sum(0))


def _of_rounded_keys(k: Tensor, q: Tensor, by_score: Tensor) -> Tensor:
    """Return what `_in_groups` does, for all the keys' elements, grouped by their mantissas."""
    products = k * q
    labels, group = _mantissa(k).unique(return_inverse=True)
    key = torch.arange(len(k), device=k.device)[:, None].expand_as(group)
    by_group = torch.sparse_coo_tensor(
        torch.stack([group.flatten(), key.flatten()]),
        products.flatten(),
        (len(labels), len(k)),
        check_invariants=False,
    )
    apart = products.square().sum(1) @ by_score.square()
    return torch.maximum((by_group @ by_score).square().sum(0), apart)


def _in_splits(terms: Tensor) -> Tensor:
    """Return the largest sum of squared partial results, over splits of 1, 2, 4 and more keys."""
    largest = terms.square().sum(0)
    while len(terms) > 1:
        terms = torch.nn.functional.pad(terms, (0, 0, 0, len(terms) % 2))
        terms = terms[0::2] + terms[1::2]
        largest = torch.maximum(largest, terms.square().sum(0))
    return largest


def _in_a_sum(terms: Tensor) -> Tensor:
    """Return the squared error of adding up each column in fp32.

    Each addition errs by a share of the sum so far. Tensor cores truncate, so their errors all
    have one sign. A scalar loop rounds to nearest, and errs alike only on terms that are equal.
    """
    running = terms.cumsum(0)
    largest_sum = running.amax(0).clamp(min=0) - running.amin(0).clamp(max=0)
    rounding = (_FP32_ADDITION * largest_sum).clamp(min=1e-300)
    one_by_one = _in_groups(rounding.expand_as(terms), (terms / rounding).round())
    # Truncation's error is a worst case. It is divided by 4, since a limit allows several sigma.
    return one_by_one + (len(terms) * PER_KEY_IN_TILES * largest_sum / 4) ** 2
