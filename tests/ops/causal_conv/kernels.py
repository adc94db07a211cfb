"""Sound convolution kernels, and faulty ones that each change one step of a sound one."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from kvgate import causal_conv

EVERYTHING = causal_conv.Capabilities(
    dtypes={"float16", "bfloat16", "float32"},
    features={"bias", "silu", "fp32_weights"},
    pad_slots={"minus_one", "zero"},
)


class WithConv1d(causal_conv.Backend):
    """It computes in fp32 with torch's convolution, and rounds once."""

    capabilities = EVERYTHING

    def conv_prefill(self, b):
        return self.run(b, b.query_start_loc.tolist(), b.has_initial_state.tolist())

    def conv_decode(self, b):
        return self.run(b, range(len(b.x) + 1), [True] * len(b.x))

    def run(self, b, starts, resumes):
        output = torch.full_like(b.x, torch.nan)
        for seq, (start, stop) in enumerate(pairwise(starts)):
            slot = self.slot(b, seq)
            if slot is not None and start < stop:
                state = self.read(b, slot, resumes[seq], start)
                inputs = torch.cat([state, b.x[start:stop].T], 1)
                output[start:stop] = self.activate(b, self.convolve(b, inputs)).T
                self.write(b, slot, inputs, stop - start)
        return output

    def slot(self, b, seq):
        slot = int(b.state_indices[seq])
        return None if slot == b.pad_slot_id else slot

    def read(self, b, slot, resumes, start):
        return b.conv_state[slot] if resumes else torch.zeros_like(b.conv_state[slot])

    def convolve(self, b, inputs):
        return F.conv1d(inputs.float(), b.weight.float()[:, None], groups=len(inputs))

    def activate(self, b, y):
        y = y if b.bias is None else y + b.bias[:, None]
        return F.silu(y) if b.silu else y

    def write(self, b, slot, inputs, new):
        b.conv_state[slot] = inputs[:, new:]


class RoundingEverywhere(causal_conv.Backend):
    """It steps all sequences one token at a time, and rounds wherever the limits allow that."""

    capabilities = EVERYTHING

    def conv_decode(self, b):
        output, live = torch.zeros_like(b.x), b.state_indices != b.pad_slot_id
        output[live] = self.step(b, b.x[live], b.state_indices[live])
        return output

    def conv_prefill(self, b):
        output, lengths = torch.zeros_like(b.x), b.query_start_loc.diff()
        lengths = lengths.where(b.state_indices != b.pad_slot_id, 0)
        b.conv_state[b.state_indices[(lengths > 0) & ~b.has_initial_state]] = -0.0
        for token in range(lengths.max()):
            rows = b.query_start_loc[:-1][lengths > token] + token
            output[rows] = self.step(b, b.x[rows], b.state_indices[lengths > token])
        return output

    def step(self, b, x, slots):
        window = torch.cat([b.conv_state[slots], x[..., None]], -1)
        b.conv_state[slots] = window[..., 1:]
        y = (window * b.weight).float().sum(-1).to(b.weight.dtype)
        y = (y if b.bias is None else y + b.bias).to(x.dtype)
        return y * y.float().sigmoid().to(x.dtype) if b.silu else y


FAULTS = {}  # each faulty kernel, with the cause that the gate must name, or None if it has no name


def fault(cause):
    def register(kernel):
        FAULTS[kernel] = cause
        return kernel

    return register


@fault("stale-state")
class IgnoresTheFlag(WithConv1d):
    def read(self, b, slot, resumes, start):
        return b.conv_state[slot]


@fault("state-ignored")
class NeverResumes(WithConv1d):
    def read(self, b, slot, resumes, start):
        return super().read(b, slot, False, start)


@fault("neighbour-read")
class ReadsAcrossSequences(WithConv1d):
    def read(self, b, slot, resumes, start):
        state = super().read(b, slot, resumes, start)
        return torch.cat([state, b.x[:start].T], 1)[:, start:]


@fault("nan_padding")
class MasksByMultiplying(WithConv1d):
    def read(self, b, slot, resumes, start):
        return b.conv_state[slot] * resumes


@fault("state-reversed")
class KeepsTheNewestFirst(WithConv1d):
    def read(self, b, slot, resumes, start):
        return super().read(b, slot, resumes, start).flip(1)

    def write(self, b, slot, inputs, new):
        b.conv_state[slot] = inputs[:, new:].flip(1)


@fault("state-transposed")
class AssumesOneLayout(WithConv1d):
    def run(self, b, starts, resumes):
        strides = b.conv_state.stride(0), b.conv_state.shape[2], 1
        b.conv_state = b.conv_state.as_strided(b.conv_state.shape, strides)
        return super().run(b, starts, resumes)


@fault("state-unwritten")
class ForgetsToWrite(WithConv1d):
    def write(self, b, slot, inputs, new):
        pass


@fault("state-one-token-behind")
class StoresTooEarly(WithConv1d):
    def write(self, b, slot, inputs, new):
        b.conv_state[slot] = inputs[:, new - 1 : -1]


@fault("history-dropped")
class PadsAShortChunkWithZeros(WithConv1d):
    def write(self, b, slot, inputs, new):
        b.conv_state[slot] = F.pad(inputs[:, -new:], (b.conv_state.shape[2] - new, 0))


@fault("state-not-shifted")
class OverwritesTheEnd(WithConv1d):
    def write(self, b, slot, inputs, new):
        new = min(new, b.conv_state.shape[2])
        b.conv_state[slot, :, -new:] = inputs[:, -new:]


@fault("taps-reversed")
class FlipsTheFilter(WithConv1d):
    def convolve(self, b, inputs):
        return super().convolve(b, inputs.flip(1)).flip(1)


@fault("bias-ignored")
class DropsTheBias(WithConv1d):
    def activate(self, b, y):
        return F.silu(y) if b.silu else y


@fault("silu-ignored")
class NeverActivates(WithConv1d):
    def activate(self, b, y):
        return y if b.bias is None else y + b.bias[:, None]


@fault("silu-unasked")
class AlwaysActivates(WithConv1d):
    def activate(self, b, y):
        b.silu = True
        return super().activate(b, y)


@fault("padding-written")
class ClampsThePadSlot(WithConv1d):
    def slot(self, b, seq):
        return max(0, int(b.state_indices[seq]))


@fault("live_slot_zero")
class SkipsSlotZero(WithConv1d):
    def slot(self, b, seq):
        return super().slot(b, seq) or None


@fault("strided_indices")
class AssumesDenseIndices(WithConv1d):
    def slot(self, b, seq):
        b.state_indices = b.state_indices.as_strided(b.state_indices.shape, (1,))
        return super().slot(b, seq)


@fault("strided_rows")
class AssumesDenseRows(WithConv1d):
    def run(self, b, starts, resumes):
        b.x = b.x.as_strided(b.x.shape, (b.x.shape[1], 1))
        return super().run(b, starts, resumes)


@fault("far_rows")
class HasNarrowOffsets(WithConv1d):
    def slot(self, b, seq):
        slot, stride = super().slot(b, seq), b.conv_state.stride(0)
        return slot and slot * stride % 2**31 // stride


@fault("stray-write")
class AlsoClearsTheLastSlot(WithConv1d):
    def write(self, b, slot, inputs, new):
        b.conv_state[-1, -1, -1] = 0
        super().write(b, slot, inputs, new)


@fault(None)
class LosesHistoryBetweenTiles(WithConv1d):
    def convolve(self, b, inputs):
        y, inputs = super().convolve(b, inputs), inputs.clone()
        inputs[:, : 128 + b.conv_state.shape[2]] = 0
        y[:, 128:] = super().convolve(b, inputs)[:, 128:]
        return y


@fault(None)
class StoresThroughFp16(WithConv1d):
    def write(self, b, slot, inputs, new):
        super().write(b, slot, inputs.half() if inputs.dtype == torch.bfloat16 else inputs, new)


@fault(None)
class AddsInTheDtype(WithConv1d):
    def convolve(self, b, inputs):
        products = inputs.unfold(1, b.weight.shape[1], 1) * b.weight[:, None]
        return sum(products.unbind(-1)).float()


@fault(None)
class OverflowsInSilu(WithConv1d):
    def activate(self, b, y):
        y = y if b.bias is None else y + b.bias[:, None]
        return y * y.exp() / (1 + y.exp()) if b.silu else y
