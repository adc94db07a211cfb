"""A case of the causal convolution."""

import math
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from kvgate.core import vocabulary
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.hazards import COMMON_HAZARDS, Hazard

PREFILL, DECODE = "conv_prefill", "conv_decode"
PAD_SLOT_IDS = {"minus_one": -1, "zero": 0}
SPARE_SLOTS = 3  # A pool has this many slots that belong to no sequence of the step.
_CHANNELS_PER_PROGRAM = 256  # as in the engines' kernels


class Case(BaseCase):
    """One call of the convolution.

    Each of `seqs` is (new tokens, all tokens). So (5, 5) is a new sequence, whose slot holds
    garbage, and (5, 12) resumes from its slot. (5, 0) is five rows of padding, which have no slot.
    """

    PROPERTIES = {
        PREFILL: "each sequence is convolved from its own state, and leaves its last inputs there",
        DECODE: "each token is convolved with its own state, which then moves on by that token",
    }
    VALUES = {
        "dtype": vocabulary.DTYPES,
        "dim": (64, 8, 100, 256, 257, 520, 1536, 8192),
        "width": (4, 2, 3, 5, 6, 7, 8),
        "state_layout": ("ds", "sd"),
        "pad_slot": tuple(PAD_SLOT_IDS),
    }
    INPUTS = ("randn", "wide_range")
    EXTREME_INPUTS = {"wide_range": "very large and very small inputs"}
    HAZARDS = {
        "shuffled_slots": Hazard("table", "the sequences' slots are in no order"),
        "live_slot_zero": Hazard(
            "other",
            "a sequence has slot 0",
            applies=lambda case: case.pad_slot != "zero",
            waived_by=("unused_slot_zero",),
        ),
        "strided_indices": Hazard(
            "strides",
            "state_indices is one column of a table",
            applies=lambda case: len(case.seqs) > 1,
            waived_by=("dense_strides", "dense_indices"),
        ),
        **COMMON_HAZARDS,
        "nan_padding": COMMON_HAZARDS["nan_padding"]._replace(
            means="padding rows, and slots that hold no state, are not finite"
        ),
    }
    ROW_COUNTS = ("dim",)

    dim: Annotated[int, Meta(ge=1, le=2**17)] = 64  # the number of channels
    width: Annotated[int, Meta(ge=2, le=64)] = 4  # the number of inputs that an output reads
    state_layout: str = "ds"  # In memory a slot is [dim, state], or with "sd" [state, dim].
    pad_slot: str = "minus_one"  # the entry of `state_indices` that marks padding
    bias: bool = False
    silu: bool = False
    fp32_weights: bool = False  # The weight and the bias are fp32, whatever the dtype is.

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.property == DECODE and self.max_query_len > 1:
            yield "seqs: a decode has one token a sequence, as speculative steps are not supported"
        if self.property == DECODE and (self.padding or self.tokens < len(self.seqs)):
            yield "a decode has one row for each of seqs, so give a padding row as (1, 0)"
        if self.pad_slot == "zero" and "live_slot_zero" in self.hazards:
            yield "hazards: live_slot_zero cannot apply where slot 0 marks padding"

    @property
    def elements(self) -> int:
        return (self.tokens + self.padding + len(self.seqs) + SPARE_SLOTS) * self.dim * self.width

    @property
    def effort(self) -> int:
        return (self.tokens + 4 * len(self.seqs)) * math.ceil(self.dim / _CHANNELS_PER_PROGRAM)
