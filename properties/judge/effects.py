"""What one call returned, and what it left in the tensors that it may change."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kvgate.properties.judge.expected import Expected
from kvgate.properties.judge.judgement import Judgement
from kvgate.reference.cache import bits

_MOST_KEPT = 2**24  # A tensor with more elements is not copied whole, and so fits no mistake.


class Effects:
    """Make one of these just before the call, and call `take` just after it."""

    def __init__(self, batch: Any, expected: Sequence[Expected], results: Collection[str]) -> None:
        self._expected = {each.name: each for each in expected}
        self._changed = {x: getattr(batch, x) for x in self._expected if x not in results}
        self._before, self._whole_before = self._parts(self._changed), self._wholes()

    def take(self, results: Mapping[str, Tensor]) -> None:
        """Keep what the call gave, and undo its allowed changes. Any that are left are stray."""
        self._got = self._parts({**results, **self._changed})
        self._whole_after = {**results, **self._wholes()}
        for name, x in self._changed.items():
            bits(x)[self._expected[name].index] = bits(self._before[name])

    def judge(self) -> Judgement:
        result = Judgement()
        for name, each in self._expected.items():
            result.include(each.judge(self._got[name], self._before.get(name)))
            if result.failures:  # A second failure would only echo the first.
                break
        return result

    def are_explained_by(self, mistaken: Iterable[Expected]) -> bool:
        """Return whether the call did just this. A tensor that is not named must be right."""
        own = {each.name: each for each in mistaken if each.name in self._expected}
        for name, each in (self._expected | own).items():
            after, before = self._whole_after.get(name), self._whole_before.get(name)
            if after is None or each.judge(_part(after, each)).failures:
                return False
            if before is not None:
                others = bits(after).clone()
                others[each.index] = bits(before)[each.index]
                if not torch.equal(others, bits(before)):
                    return False
        return True

    def _parts(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: _part(x, self._expected[name]) for name, x in tensors.items()}

    def _wholes(self) -> dict[str, Tensor]:
        return {name: x.clone() for name, x in self._changed.items() if x.numel() <= _MOST_KEPT}


def _part(whole: Tensor, expected: Expected) -> Tensor:
    return bits(whole)[expected.index].clone().view(whole.dtype)
