"""The deviation of one output element, where rounding errors may be correlated.

Real activations break the independence that `bounds` assumes. One rounding of the query moves
every score at once, equal numbers round alike, and neighbouring values add up within a split.
"""

import torch
from torch import Tensor

from kvgate.properties.judge.bounds import Roundoff, score_noise, underflowing
from kvgate.properties.problem import Sequence


def correlated_sigma(row: Sequence, channel: int, r: Roundoff) -> float:
    """For a sequence that has one query and one head."""
    row = row.without_unseen_keys()
    truth, options = row.attend(), row.options
    logits, o = truth.logits[0, 0], truth.output[0, 0, channel]
    q, k, v = row.query[0, 0].double(), row.key[:, 0].double(), row.value[:, 0, channel].double()
    p = (logits - truth.lse[0, 0]).exp()
    slope = None if options.alibi_slopes is None else options.alibi_slopes.double()
    noise = score_noise(q[None], k, logits[None], slope, row, r)

    # What a relative error in each of these does to the output.
    terms, pulls = p * v, p * (v - o)
    gain = 1 - torch.tanh(options.scale * (k @ q) / options.softcap) ** 2 if options.softcap else 1
    by_key_element = (pulls * gain)[:, None] * k
    query_error = r.query * q * options.scale + r.query_underflow * q.sign()

    # Logits that are closer than their rounding error share that error.
    alike = (logits / max(r.weights, float(noise.own.max()))).floor()
    variance = (
        _in_groups(query_error * by_key_element.sum(0), _mantissa(q))
        + r.weights**2 * max(_in_groups(terms, alike), _in_groups(pulls, alike))
        + _in_groups(underflowing(p, r)[0] * v, alike)
        + _in_groups(pulls * noise.own[0], alike)
        + r.output**2 * _in_splits(terms)
    )
    if r.cache:
        of_keys = _in_groups((by_key_element * q * options.scale).flatten(), _mantissa(k).flatten())
        variance += r.cache**2 * (of_keys + _in_groups(terms, _mantissa(v)))
    # All of that is linear in the scores' errors, and exp is not.
    curvature = (4 * (noise.squared.max() / 3).sqrt()).clamp(max=100).exp()
    return float((variance / 3) ** 0.5 * curvature)


def _mantissa(x: Tensor) -> Tensor:
    """Numbers with one mantissa have one relative rounding error."""
    return torch.frexp(x.abs()).mantissa


def _in_groups(effects: Tensor, groups: Tensor) -> float:
    """The sum of squares, if each group has one error or if each effect has its own."""
    labels, index = groups.unique(return_inverse=True)
    sums = effects.new_zeros(len(labels)).index_add_(0, index, effects)
    return float(torch.maximum(sums.square().sum(), effects.square().sum()))


def _in_splits(terms: Tensor) -> float:
    """The largest sum of squared partial results, over splits of 1, 2, 4 and more keys."""
    largest = terms.square().sum()
    while len(terms) > 1:
        terms = torch.nn.functional.pad(terms, (0, len(terms) % 2)).view(-1, 2).sum(1)
        largest = torch.maximum(largest, terms.square().sum())
    return float(largest)
