"""Blank the pages that no request holds, for as long as the model runs.

In a busy server such a page may have just gone to another request, so no token may depend on it.
"""

import torch
from torch import Tensor


class Blanking:
    def __init__(self) -> None:
        # Each cache as bytes, with its free pages and what they held.
        self._hidden: list[tuple[Tensor, list[int], Tensor]] = []

    def hide(self, cache: Tensor, free: list[int]) -> None:
        """Blank these pages of a cache whose first axis counts its pages."""
        cache = cache.view(torch.uint8)
        self._hidden.append((cache, free, cache[free]))
        cache[free] = 0

    def restore(self) -> None:
        while self._hidden:
            cache, free, before = self._hidden.pop()
            now = cache[free]
            cache[free] = now.where(now != 0, before)  # A stray write into a free page stays.
