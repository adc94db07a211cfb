"""The requests that share a batch and a pool with the prompt of `kvgate model`.

The stock model reads each of them once, beforehand. The queries, keys and values of its attention
calls are kept, and are dealt out over the first steps of the prompt's own run.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgate.core.errors import CannotRun
from kvgate.models.inference.pretrained import Pretrained
from kvgate.properties.ops.attention.inputs.generated import Numbers

_LONGEST_WINDOW = 4096  # the long request passes no longer window, unless --context asks for it
_LONG = 2100  # the keys of the long request
_LONG_IN_AN_ENCODER = 600  # fewer, because every token is a query
_PAST_THE_WINDOW = 100
# The new tokens at each step. The first step mixes a whole prompt with the end of a long one, the
# second has only decodes, and the third mixes a decode with a chunk of a prefill.
_SHORT_STEPS, _LONG_STEPS = (7, 1, 3), (4, 1)


class Site(NamedTuple):
    """An attention call of a step. Some models call one module several times."""

    module: Any
    repeat: int


def rows_of(*heads_first: Tensor) -> Numbers:
    """Return Q, K and V, given as [1, heads, tokens, size], as [tokens, heads, size]."""
    return Numbers(*(x[0].transpose(0, 1) for x in heads_first))


class Recorded:
    """One request, as the stock model's attention layers saw it."""

    def __init__(self, model: Pretrained, length: int, steps: tuple[int, ...], dtype: str) -> None:
        self.length, self._steps = length, steps
        self._calls: dict[Site, Numbers] = {}
        repeats = Counter[Any]()

        def record(module: Any, *given: Tensor) -> None:
            rows = (x.to(getattr(torch, dtype), copy=True) for x in rows_of(*given))
            self._calls[Site(module, repeats[module])] = Numbers(*rows)
            repeats[module] += 1

        model.watch(length, len(steps), record)

    def whole(self, site: Site) -> Numbers:
        return self._calls[site]

    def at(self, site: Site, step: int, causal: bool) -> Numbers | None:
        """Return a step's queries with the keys and values so far, or None after the last."""
        if step >= len(self._steps):
            return None
        query, key, value = self._calls[site]
        later = sum(self._steps[step + 1 :])
        end, keys = len(query) - later, len(key) - later if causal else len(key)
        return Numbers(query[end - self._steps[step] : end], key[:keys], value[:keys])


class Others(NamedTuple):
    short: Recorded
    long: Recorded


def usual_length(model: Pretrained) -> int:
    """Return the length of the long request, where no window or option asks for another."""
    return min(_LONG_IN_AN_ENCODER if model.kind == "encoder" else _LONG, model.most_tokens)


def others_for(model: Pretrained, windows: set[int], context: int | None, dtype: str) -> Others:
    """Record a short request, and a long one of `context` tokens or else past the `windows`."""
    if context and context > model.most_tokens:
        raise CannotRun(f"--context {context}: {model.name} has room for {model.most_tokens:,}")
    past = [window + _PAST_THE_WINDOW for window in windows if window <= _LONGEST_WINDOW]
    length = context or min(max([usual_length(model), *past]), model.most_tokens)
    short = Recorded(model, sum(_SHORT_STEPS), _SHORT_STEPS, dtype)
    return Others(short, Recorded(model, length, _LONG_STEPS, dtype))
