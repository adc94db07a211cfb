"""Faults that need a server's sizes, a kernel's own boundary, or a plan that is used again."""

import math

import torch

import kvgate
from tests.faults.model import EVERYTHING, Model, is_paged
from tests.faults.registry import fault


@fault("window", "dropped-key")
class PartitionsFromTheLongestSequence(Model):
    """Partitions of 256 keys, as many as the longest sequence's window has pages for."""

    def visible(self, b, pos, index, keys):
        mask = super().visible(b, pos, index, keys)
        if not (is_paged(b) and b.causal and b.window == 256 and b.page_size == 16):
            return mask
        if b.max_query_len > 1:
            return mask

        def first_page(length):
            return max(0, length - b.window) // b.page_size

        pages = math.ceil(b.max_seq_len / b.page_size) - first_page(b.max_seq_len)
        partitions = math.ceil(pages * b.page_size / 256)
        return mask & (index < first_page(keys) * b.page_size + 256 * partitions)


@fault("window", "masked-key")
class MaskedTilesCountFromKeyZero(Model):
    """Tiles of keys begin at the window's start, but those that need a mask are counted from 0."""

    def visible(self, b, pos, index, keys):
        mask = super().visible(b, pos, index, keys)
        if not b.window or not len(index):
            return mask
        tokens, ratio = pos - pos[0], b.query.shape[1] // b.key.shape[1]
        first = pos[0] + tokens * ratio // 128 * 128 // ratio
        after, back = first + -(-128 // ratio), b.window - 1
        ahead, start = 0 if b.causal else back, (first - back).clamp(min=0)
        tile, last = (index - start) // 128, ((after + ahead).clamp(max=keys) - start - 1) // 128
        inner = (tile >= -((back - after) // 128)) & (tile < (first + ahead) // 128) & (tile < last)
        return mask | (inner & (index >= start) & (start > 0))


@fault("window", "masked-key")
class DecodeNeverMasksTileZero(Model):
    """In a decode of several tiles of 16 keys, the window's edge is masked from tile 1 on."""

    def visible(self, b, pos, index, keys):
        mask = super().visible(b, pos, index, keys)
        if not (b.window and b.causal and b.max_query_len == 1 and keys > 128):
            return mask
        return mask | ((index <= pos) & (pos - b.window + 1 < 16))


@fault("cache-write", "unwritten-slot")
class CoreKeepsItsFirstHead(Model):
    """Blocks of 32 tokens are dealt to 110 cores, head by head. None moves on to the next head."""

    def scatter(self, b, cache, page, offset, codes):
        blocks, heads = math.ceil(len(codes) / 32), codes.shape[1]
        each = math.ceil(blocks * heads / 110)
        for job in range(blocks * heads):
            head, block = divmod(job, blocks)
            if (job - job % each) // blocks == head:
                rows, own = slice(32 * block, 32 * block + 32), slice(head, head + 1)
                super().scatter(b, cache[:, :, own], page[rows], offset[rows], codes[rows, own])


class ScaledFp8Weights(Model):
    """Sound: with an fp8 query, the weights are scaled up and then rounded to e4m3."""

    capabilities = kvgate.Capabilities(
        **EVERYTHING | {"features": {"window", "lse", "fp8_query"}},
        precision=kvgate.Precision(fp8_query_weights="float8_e4m3fn"),
    )
    gain = 256

    def scale(self, b):
        return b.scale * (1 if b.q_scale is None else float(b.q_scale))

    def sink(self, b, splits):
        return torch.tensor(-math.inf)

    def weights(self, b, weights):
        if b.q_scale is None:
            return weights.to(b.query.dtype).float()
        return (weights * self.gain).to(torch.float8_e4m3fn).float() / self.gain


@fault("fp8-encoding", "heavy_key", "precision")
class UnscaledFp8Weights(ScaledFp8Weights):
    gain = 1


@fault("index-overflow", "many-rows")
class RowsOnACappedGridAxis(Model):
    """The launch fails, and nothing says so."""

    def forward(self, b):
        if b.max_query_len == 1 and b.num_actual_tokens > 65_535:
            return b.output, b.query.new_zeros(b.query.shape[:2], dtype=torch.float32)
        return super().forward(b)


@fault("graph-replay", "stale-state")
class GraphsByTokenCount(Model):
    """A graph is looked up by its padded number of tokens, and has its longest length frozen."""

    def __init__(self):
        self.longest = {}

    def loaded(self, b, keys):
        padded = 1 << (b.num_actual_tokens - 1).bit_length()
        return min(keys, self.longest.setdefault(padded, max(1, b.max_seq_len)))


class Planned(Model):
    """Sound: the plan is a queue of the sequences, and a counter that each call puts back."""

    capabilities = kvgate.Capabilities(
        **EVERYTHING | {"features": {*EVERYTHING["features"], "plan"}}
    )

    def plan(self, b):
        return {"queue": super().sequences(b), "taken": 0}

    def sequences(self, b):
        plan = b.plan or self.plan(b)
        taken, plan["taken"] = plan["taken"], self.counter_after(plan)
        return [(0, 0, 0)] * taken + plan["queue"][taken:]

    def counter_after(self, plan):
        return 0


@fault("graph-replay", "reused-plan")
class CounterStaysInThePlan(Planned):
    def counter_after(self, plan):
        return len(plan["queue"]) - 1


@fault("graph-replay", "reused-plan")
class CounterStaysWhenWorkIsHandedOut(Planned):
    """Each of 132 multiprocessors has its first sequence without asking the counter."""

    def counter_after(self, plan):
        return max(0, len(plan["queue"]) - 132)


@fault("unused-slot-leak", "reused-plan")
class PlanKeepsTheFirstLayersQuery(Planned):
    def plan(self, b):
        return super().plan(b) | {"query": b.query}

    def sequence(self, b, seq, start, end, keys):
        own, b.query = b.query, b.plan["query"] if b.plan else b.query
        try:
            return super().sequence(b, seq, start, end, keys)
        finally:
            b.query = own
