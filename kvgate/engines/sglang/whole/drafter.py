"""Draft a chain of tokens from n-grams, in place of SGLang's compiled corpus of trees."""

from itertools import pairwise
from typing import Any

import numpy as np


class Drafter:
    """Has the methods that SGLang's n-gram worker calls on its corpus."""

    def __init__(self, draft_token_num: int, **_: Any) -> None:
        self._length = draft_token_num  # It counts the request's own last token.
        self._successors: dict[int, int] = {}  # the token that last came after each token

    def batch_put(self, texts: list[list[int]]) -> None:
        for text in texts:
            self._successors.update(pairwise(text))

    def batch_get(self, names: list[str], texts: list[list[int]], lengths: list[int]) -> Any:
        """Return each text's last token with its drafts, and the masks of those chains."""
        chains = [[text[-1]] for text in texts]
        for chain in chains:
            while len(chain) < self._length:
                chain.append(self._successors.get(chain[-1], 0))
        mask = np.tri(self._length, dtype=np.int64)
        return np.array(chains).flatten(), np.tile(mask.flatten(), len(texts))

    def synchronize(self) -> None:
        """Do nothing, as no thread works in the background."""

    def erase_match_state(self, names: list[str]) -> None:
        """Do nothing, as nothing is kept for a request."""
