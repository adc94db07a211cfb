"""What each request's tokens were, and which key and value each slot of a cache was last given."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.watch.messages import Step, Tensors

UNKNOWN_HISTORY = 0
# In a ledger, these stand for the number of an entry that it does not have.
NEVER_WRITTEN, MISSED, EVICTED = -1, -2, -3


class Request:
    """A request's histories. The history at a position is a hash of all its tokens up to there."""

    def __init__(self, prompt: list[int]) -> None:
        self._prompt_length = len(prompt)
        self.histories = [*accumulate(prompt, _extended, initial=1)][1:]
        self.cached: int | None = None  # how many tokens a prefix hit gave it

    def advance(self, first: int, tokens: list[int]) -> bool:
        """Note the tokens of a step. Return False if some token before them is not known."""
        if not 0 <= first <= len(self.histories):
            return False
        if self.cached is None:
            self.cached = first
        known = max(first, self._prompt_length)
        del self.histories[known:]  # Those were drafts, and were rejected.
        for token in tokens[known - first :]:
            self.histories.append(_extended(self.histories[-1], token))
        return True


def _extended(history: int, token: int) -> int:
    return hash((history, token))


class Chunk(NamedTuple):
    """The tokens of one request in one step."""

    name: str
    request: Request | None  # None if some of its earlier steps were not recorded
    rows: range
    first: int  # the position of its first token

    @property
    def end(self) -> int:
        return self.first + len(self.rows)

    def histories(self) -> list[int]:
        if self.request is None:
            return [UNKNOWN_HISTORY] * len(self.rows)
        return self.request.histories[self.first : self.end]


class Requests:
    """The requests that one worker is serving."""

    def __init__(self) -> None:
        self._running: dict[str, Request] = {}
        self._last_step = 0

    def chunks_of(self, step: Step, tensors: Tensors) -> list[Chunk]:
        if step.number != self._last_step + 1:
            self._running.clear()
        self._last_step = step.number
        for name in step.ended:
            self._running.pop(name, None)
        self._running |= {name: Request(prompt) for name, prompt in step.prompts.items()}
        starts, tokens, positions = (tensors[x].tolist() for x in ("starts", "tokens", "positions"))
        chunks = []
        for name, start, stop in zip(step.requests, starts, starts[1:], strict=False):
            first, request = positions[start] if stop > start else 0, self._running.get(name)
            if request and stop > start and not request.advance(first, tokens[start:stop]):
                del self._running[name]
            chunks.append(Chunk(name, self._running.get(name), range(start, stop), first))
        return chunks


class Entries(NamedTuple):
    """Each field has one row for each token that a layer was given."""

    key: Tensor
    value: Tensor
    history: Tensor
    position: Tensor
    step: Tensor

    def at(self, index: Tensor | slice) -> "Entries":
        return Entries(*(field[index] for field in self))


class Ledger:
    """A copy of one layer's cache as it ought to be, made from what the layer was given.

    Two runs of one prompt round differently, so a token's key is found by its slot. The entry's
    history then shows whether that is the right key. The oldest entries make room for new ones.
    """

    def __init__(self, slots: int, like: Entries, most_bytes: int) -> None:
        self._capacity = max(1, most_bytes // sum(field[0].nbytes for field in like))
        self._ring = Entries(*(x.new_empty(self._capacity, *x.shape[1:]) for x in like))
        self._entry_in = torch.full((slots,), NEVER_WRITTEN)
        self._count = 0  # of all entries so far; entry n is in the ring at n % capacity

    def miss(self, slots: Tensor) -> None:
        """Note that these slots were written while nothing was recorded."""
        self._entry_in[slots] = MISSED

    def write(self, slots: Tensor, entries: Entries) -> None:
        numbers = self._count + torch.arange(len(slots))
        self._count += len(slots)
        is_in_pool = self._is_in_pool(slots)
        self._entry_in[slots[is_in_pool]] = numbers[is_in_pool]
        kept = slice(-self._capacity, None)
        for field, rows in zip(self._ring, entries.at(kept), strict=True):
            field.index_copy_(0, numbers[kept] % self._capacity, rows)

    def read(self, slots: Tensor) -> tuple[Tensor, Entries]:
        """Return the number of each slot's entry, or why it has none, and the entries.

        Old entries that are read become new ones, so that a popular prefix is never forgotten.
        """
        is_in_pool = self._is_in_pool(slots)
        numbers = self._entry_in[slots.where(is_in_pool, 0)].where(is_in_pool, NEVER_WRITTEN)
        age = self._count - numbers
        numbers[(numbers >= 0) & (age > self._capacity)] = EVICTED
        entries = self._ring.at(numbers % self._capacity)
        is_old = (numbers >= 0) & (age > self._capacity // 2)
        if is_old.any() and len(slots) <= self._capacity // 4:
            self.write(slots[is_old], entries.at(is_old))
        return numbers, entries

    def _is_in_pool(self, slots: Tensor) -> Tensor:
        return (slots >= 0) & (slots < len(self._entry_in))
