"""The typical mistakes of convolution kernels, each as a change to the formula."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kvgate.core.precision import Precision
from kvgate.properties.judge.expected import Expected
from kvgate.properties.operation import Mistake
from kvgate.reference.causal_conv import next_state

from .backend import Batch
from .inputs import layout_of
from .oracle import Sequence, expected_output, expected_states, live_sequences

StateOf = Callable[[Sequence], Tensor]
_OTHER_LAYOUT = {"ds": "sd", "sd": "ds"}


def mistakes(b: Batch, precision: Precision) -> Iterator[Mistake]:
    def outcome(
        batch: Batch = b,
        reads: StateOf = lambda seq: seq.state,
        writes: StateOf = Sequence.next_state,
    ) -> Iterator[Expected]:
        """Yield the results of a kernel that starts from `reads`, and then stores `writes`."""
        sequences = [seq._replace(state=reads(seq)) for seq in live_sequences(batch)]
        yield expected_output(batch, precision, sequences)
        yield expected_states(sequences, [writes(seq) for seq in sequences])

    def misread(cause: str, says: str, reads: StateOf) -> Iterator[Mistake]:
        """Yield the mistake twice: the wrong state may or may not reach the new state too."""
        right = {seq.number: seq.next_state() for seq in live_sequences(b)}
        yield Mistake(cause, says, outcome(reads=reads))
        yield Mistake(cause, says, outcome(reads=reads, writes=lambda seq: right[seq.number]))

    if not live_sequences(b):
        return
    yield from misread(
        "stale-state", "a new sequence starts from what its slot held", lambda seq: seq.stored
    )
    yield from misread(
        "state-ignored", "every sequence starts from zeros", lambda seq: torch.zeros_like(seq.state)
    )
    yield from misread(
        "neighbour-read",
        "a sequence reads the rows of x before its own, which are another sequence's",
        lambda seq: next_state(seq.state, b.x[: seq.start]),
    )
    yield Mistake(
        "state-reversed",
        "the state is kept with its newest input first",
        outcome(reads=lambda seq: seq.state.flip(1), writes=lambda seq: seq.next_state().flip(1)),
    )
    yield Mistake(
        "state-transposed",
        "the state is taken to have the other layout",
        outcome(
            reads=lambda seq: _relaid(seq.state, layout_of(b)),
            writes=lambda seq: _relaid(seq.next_state(), _OTHER_LAYOUT[layout_of(b)]),
        ),
    )
    yield Mistake(
        "state-unwritten", "the state is not updated", outcome(writes=lambda seq: seq.stored)
    )
    if b.query_start_loc is not None:  # In a decode, this mistake is the same as the last one.
        yield Mistake(
            "state-one-token-behind",
            "the state leaves out the last token",
            outcome(writes=lambda seq: next_state(seq.state, seq.x[:-1])),
        )
    yield Mistake(
        "history-dropped",
        "a sequence that is shorter than the state clears its older inputs",
        outcome(writes=lambda seq: next_state(torch.zeros_like(seq.state), seq.x)),
    )
    yield Mistake(
        "state-not-shifted",
        "a sequence that is shorter than the state overwrites its end, and does not shift the rest",
        outcome(writes=lambda seq: next_state(seq.stored.roll(len(seq.x), 1), seq.x)),
    )
    yield Mistake(
        "taps-reversed",
        "the first weight multiplies the newest input",
        outcome(replace(b, weight=b.weight.flip(1))),
    )
    if b.bias is not None:
        yield Mistake("bias-ignored", "the bias is left out", outcome(replace(b, bias=None)))
    if b.silu:
        yield Mistake("silu-ignored", "SiLU is left out", outcome(replace(b, silu=False)))
    else:
        yield Mistake("silu-unasked", "SiLU is always applied", outcome(replace(b, silu=True)))


def _relaid(state: Tensor, layout: str) -> Tensor:
    """Return a state that lies in memory in this layout, as it reads in the other layout."""
    if layout == "sd":
        return state.T.reshape(state.shape)
    return state.reshape(state.T.shape).T
