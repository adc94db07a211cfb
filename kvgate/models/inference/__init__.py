"""`kvgate model`, which runs a Hugging Face model with a backend for its attention.

This file holds its input and output. `run.py` does the work, inside a worker.
"""

import msgspec

from kvgate.core.verdict import Failure
from kvgate.properties.ops.attention.case import Case


class Inference(msgspec.Struct, frozen=True):
    """Which model to run, and on which input."""

    name: str
    serving: Case  # only its dtype, kv_dtype and page_size are used
    prompt: str | None
    audio: str | None
    tokens: int  # to generate
    capture: str  # where to save the first call that fails
    context: int | None = None  # the keys of the longest request; by default the model decides


class Departure(msgspec.Struct, frozen=True):
    """The first attention call that failed."""

    where: str  # the module and the lengths, in words
    case: Case
    failure: Failure
    captured: Case | None = None  # the call with its own tensors, if it gave an output


class InferenceResult(msgspec.Struct, frozen=True):
    """What the run found, and how much of the model it judged."""

    calls: dict[str, int]  # how many were judged, by attention type
    refused: dict[str, int]  # how many calls went to the oracle, by reason
    inconclusive: dict[str, int]  # how many calls a plainly wrong answer would have passed
    largest: dict[str, int]  # each size's maximum among the calls that were judged
    left_out: list[str]  # the layers that were not judged
    unchecked: list[str]  # what a pass depends on and was not judged
    margin: float  # the largest share of its limit that any error used
    departure: Departure | None
    errors: tuple[float, float]  # how far the target's and the oracle's logits are from stock's
    allowed: float  # the limit on the target's error
    tokens: tuple[list[int], list[int]]  # stock's and the target's greedy tokens
    text: str  # stock's tokens, decoded
