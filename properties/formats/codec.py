"""What every cache format says: how rows are stored, which bytes are right, and what goes wrong."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvgate.core.rng import Stream
from kvgate.properties.judge.suspects import Suspect

FP32_SLACK = 2.0**-21  # the relative error of dividing by a scale through its reciprocal in fp32


class Coded(NamedTuple):
    codes: Tensor
    scales: Tensor | float


@dataclass(frozen=True)
class Write:
    """Some rows of a step's keys or values, and what a kernel left in their slots."""

    name: str  # "key" or "value"
    rows: Tensor
    stored: Coded
    previous: Coded  # what the slots held before
    indices: Tensor  # of the rows, in the step's tensor
    slots: Tensor
    page_size: int
    other_scale: Tensor | float  # the values' scale if these are keys, and the other way round
    slack: float = 0.0  # a relative error that the rows may have before they are quantised

    def source(self, row: int, *within: int) -> str:
        return f"{self.name}{[int(self.indices[row]), *within]}"

    def place(self, row: int) -> str:
        page, offset = divmod(int(self.slots[row]), self.page_size)
        return f"page {page:,}, offset {offset}"


class Codec(ABC):
    fixed: Tensor | float  # the layer's scale, or one for each head
    per_token = False  # The write chooses a scale for each head of each token.

    @abstractmethod
    def encode(self, rows: Tensor) -> Coded: ...

    @abstractmethod
    def dequantized(self, coded: Coded) -> Tensor:
        """Return the numbers that stored rows stand for, in float64."""

    def through_the_cache(self, rows: Tensor) -> Tensor:
        return self.dequantized(self.encode(rows))

    @abstractmethod
    def poisoned(self, row: Tensor) -> Tensor:
        """Return the codes of a slot that no sequence owns. Any scale of its own is 1."""

    @abstractmethod
    def filler(self, poison: float) -> Tensor:
        """Return one code for the gaps between rows."""

    @abstractmethod
    def edge_rows(self, stream: Stream, shape: tuple[int, int, int], dtype: str) -> np.ndarray:
        """Return rows that test a write's rounding: ties between codes, and both far ends."""

    @abstractmethod
    def judge(self, write: Write) -> tuple[str | None, Coded]:
        """Return a write's first fault, if any, and the stored rows with faults put right."""

    @abstractmethod
    def right_rows(self, got: Coded, rows: Tensor) -> Tensor:
        """Return which rows, [rows, heads], were stored rightly, given their scales."""

    @abstractmethod
    def mistakes(self) -> Sequence[Suspect[list[Write]]]:
        """Return the known mistakes of a write, from the narrowest to those that include it."""


def power_of_two(x: float) -> float:
    """Return the largest power of two that does not exceed x."""
    return math.ldexp(0.5, math.frexp(x)[1])
