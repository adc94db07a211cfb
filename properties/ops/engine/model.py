"""An ideal language model, and the requests that an engine serves with it.

In a real model, a token's query, key and value depend on every token before it. Here they are
random numbers whose seed is that history, so the right answer for any token is known exactly.
The model's next token is not computed: each request lists its answer beforehand.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

VOCABULARY = 128
STOP = 125  # This token ends an answer.
FILLER = 126  # The model predicts this after the end of an answer.
NONSENSE = 127  # The model predicts this after a token that is not the request's, such as a draft.
_SPARE_TOKENS = 8


class Request(NamedTuple):
    prompt: list[int]
    answer: list[int]
    arrives: int = 0  # before this step
    aborted: int | None = None  # before this step
    salt: int = 0
    priority: int = 0
    resumes: bool = False  # It is the next turn of the request before it, in one session.

    def text(self, length: int) -> list[int]:
        """Return the request's first tokens."""
        return (self.prompt + self.answer + [FILLER] * length)[:length]

    def token_limit(self, model_length: int) -> int:
        """Return the limit on the answer's length that a client sends to the engine.

        If a stop token or the model's length must end the answer, the limit is too high to do so.
        """
        ends_anyway = self.answer[-1] == STOP or len(self.prompt + self.answer) == model_length
        return len(self.answer) + (_SPARE_TOKENS if ends_anyway else 0)


class Chunk(NamedTuple):
    """The tokens of one request that the engine gave the model in one step."""

    request: int
    rows: slice  # of the step's tensors
    tokens: list[int]
    positions: list[int]


class LayerCall(NamedTuple):
    output: Tensor  # [rows, heads, head_size]
    # The engine's own addresses. They serve only to explain a wrong output.
    slots: list[int]  # where each row's key was to be written
    tables: list[list[int]]  # each chunk's pages
    page_size: int
    free_pages: list[int]  # No request held these, so they were blank while the model ran.


class Step(NamedTuple):
    chunks: list[Chunk]  # There are none if the model did not run.
    layers: list[LayerCall]
    preempted: list[int]  # the requests that lost their pages
    answers: dict[int, list[int]]  # the whole answer so far, of each request that got more of it
    padding: int = 0  # the rows that were added to fit a CUDA graph


class IdealModel:
    """Each of `layers` has the fields of a `Layer`, and `owner`: the layer whose keys it reads."""

    def __init__(
        self, layers: list[dict[str, Any]], requests: list[Request], dtype: str, seed: int
    ) -> None:
        self.layers, self.requests, self.seed = layers, requests, seed
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._numbers: dict[tuple[int, int], Tensor] = {}

    def histories(self, chunk: Chunk) -> list[int]:
        """Return a number for each prefix of the request, up to the end of the chunk."""
        request = self.requests[chunk.request]
        history, histories = hash((self.seed, request.salt)), []
        for token in request.text(chunk.positions[0]) + chunk.tokens:
            history = hash((history, token))
            histories.append(history)
        return histories

    def project(self, layer: int, histories: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, the keys and the values of the tokens that have these histories."""
        owner, kv_heads = self.layers[layer]["owner"], self.layers[layer]["kv_heads"]
        own = torch.stack([self._numbers_of(layer, each) for each in histories])
        cached = torch.stack([self._numbers_of(owner, each) for each in histories])
        return own[:, 2 * kv_heads :], cached[:, :kv_heads], cached[:, kv_heads : 2 * kv_heads]

    def _numbers_of(self, layer: int, history: int) -> Tensor:
        if (layer, history) not in self._numbers:
            sizes = self.layers[layer]
            shape = (2 + sizes["gqa_ratio"]) * sizes["kv_heads"], sizes["head_size"]
            generator = torch.Generator().manual_seed(hash((layer, history)) % 2**32)
            numbers = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            # Every cache holds these numbers exactly, even one in fp8.
            self._numbers[layer, history] = numbers.to(torch.float8_e4m3fn).to(self.dtype)
        return self._numbers[layer, history]

    def next_tokens(self, chunk: Chunk) -> list[int]:
        """Return the token that the model predicts after each token of the chunk."""
        first = chunk.positions[0]
        text = self.requests[chunk.request].text(first + len(chunk.tokens) + 1)[first:]
        return [
            text[row + 1] if chunk.tokens[: row + 1] == text[: row + 1] else NONSENSE
            for row in range(len(chunk.tokens))
        ]

    def by_head(self, layer: int, feature: str) -> Tensor | None:
        """Return a layer's weights for "alibi" or for "sinks", or None if it lacks the feature."""
        sizes = self.layers[layer]
        turns = torch.arange(sizes["kv_heads"] * sizes["gqa_ratio"]) % 4
        weights = 2.0 ** -(3.0 + turns) if feature == "alibi" else 1.0 + turns
        return weights if sizes[feature] else None
