"""Faults in which keys a query reads."""

import torch

from tests.faults.model import Model, is_paged
from tests.faults.registry import fault


@fault("window", "window-off-by-one")
class WindowRadiusAsCount(Model):
    def in_window(self, b, distance):
        return distance.abs() < max(1, b.window - 1)


@fault("window", "window-off-by-one")
class WindowInclusive(Model):
    def in_window(self, b, distance):
        return distance.abs() <= b.window


@fault("window", "window-ignored")
class WindowOnlyWhenCausal(Model):
    def in_window(self, b, distance):
        return super().in_window(b, distance) | (not b.causal)


@fault("window", "window-one-sided")
class WindowOnlyOnTheLeft(Model):
    def in_window(self, b, distance):
        return distance < b.window


@fault("window", "dropped-key")
class WindowStartsOnNextTile(Model):
    def visible(self, b, pos, index, keys):
        first = max(0, int(pos[0]) - b.window + 1) if b.window else 0
        return super().visible(b, pos, index, keys) & (index >= (first + 1) // 32 * 32)


@fault("window", "window-off-by-one", "dropped-key")
class LargeWindowLosesAKey(Model):
    def in_window(self, b, distance):
        return distance.abs() < b.window - (b.window >= 1024)


@fault("mask", "top-left-causal")
class TopLeftCausal(Model):
    def visible(self, b, pos, index, keys):
        return super().visible(b, pos - pos[0] * b.causal, index, keys)


@fault("mask", "causal-off-by-one")
class SeesTheNextToken(Model):
    def visible(self, b, pos, index, keys):
        return super().visible(b, pos, index, keys) | (index == pos + 1) & b.causal


@fault("mask", "causal-ignored")
class DraftTokensSeeEachOther(Model):
    def visible(self, b, pos, index, keys):
        mask = super().visible(b, pos, index, keys)
        return mask | (index > pos) if b.causal and len(pos) <= 8 < keys else mask


@fault("mask", "causal-forced")
class SmallBatchesAlwaysCausal(Model):
    def visible(self, b, pos, index, keys):
        mask = super().visible(b, pos, index, keys)
        return mask & (index <= pos) if b.attn_type == "decoder" and len(pos) <= 32 else mask


@fault("mask", "dropped-key")
class LastKeyOfAFullTileDropped(Model):
    def visible(self, b, pos, index, keys):
        return super().visible(b, pos, index, keys - (keys % 128 == 0))


@fault("mask", "doubled-key")
class SplitsOverlapByAKey(Model):
    def masked(self, scores, mask):
        twice = torch.arange(scores.shape[-1]) == 512
        return super().masked(scores + twice * 0.6931472, mask)


@fault("index-overflow", "dropped-key")
class LengthsInSixteenBits(Model):
    def visible(self, b, pos, index, keys):
        return super().visible(b, pos, index, keys) & (index < 2**16)


@fault("index-overflow", "unwritten-output")
class AtMost256Sequences(Model):
    def sequences(self, b):
        return super().sequences(b)[:256]


@fault("page-geometry", "wrong-slot", "dropped-key", "foreign-slot")
class TileNeverLeavesItsPage(Model):
    """With head size 256, V's second half-tile stays on the first one's page."""

    def tokens(self, b, seq, start, index):
        k, v = super().tokens(b, seq, start, index)
        if is_paged(b) and b.query.shape[2] == 256 and b.page_size in (16, 32):
            page = self.pages(b, seq, index // 64 * 64 // b.page_size)
            v = self.decode(self.gather(b, b.value_cache, page, index % b.page_size))
        return k, v


@fault("page-geometry", "wrong-slot", "dropped-key", "doubled-key")
class PageOffsetByBitMask(Model):
    def gather(self, b, cache, page, offset):
        return super().gather(b, cache, page, offset & (b.page_size - 1))


@fault("page-geometry", "wrong-slot", "dropped-key")
class OnePageIdPerTile(Model):
    """Right for small pages and for powers of two. Page 544 ends in the middle of a tile."""

    def tokens(self, b, seq, start, index):
        self.tile_starts = index // 64 * 64
        return super().tokens(b, seq, start, index)

    def pages(self, b, seq, column):
        return super().pages(
            b, seq, self.tile_starts // b.page_size if b.page_size > 64 else column
        )


@fault("block-table", "shuffled_pages", "wrong-slot", "dropped-key")
class WindowAssumesPagesInOrder(Model):
    def pages(self, b, seq, column):
        if b.window and len(column):
            return (b.block_table[seq, column[-1]] - column[-1] + column).clamp(min=0)
        return super().pages(b, seq, column)


@fault("block-table", "dropped-key")
class PageZeroTakenForPadding(Model):
    def tokens(self, b, seq, start, index):
        k, v = super().tokens(b, seq, start, index)
        if is_paged(b):
            v = v * (self.pages(b, seq, index // b.page_size) > 0)[:, None, None]
        return k, v


@fault("block-table", "shared_prefix")
class SharedPagesReadOnce(Model):
    def visible(self, b, pos, index, keys):
        mask = super().visible(b, pos, index, keys)
        if (
            is_paged(b)
            and self.seq
            and keys >= b.page_size
            and b.seq_lens[0] >= b.page_size
            and not b.window
        ):
            mask &= (index >= b.page_size) | (b.block_table[0, 0] != b.block_table[self.seq, 0])
        return mask

    def sequence(self, b, seq, start, end, keys):
        self.seq = seq
        return super().sequence(b, seq, start, end, keys)


@fault("head-geometry", "wrong-kv-head")
class KvHeadByRemainder(Model):
    def kv_head(self, b, kv_heads):
        return torch.arange(b.query.shape[1]) % kv_heads


@fault("head-geometry", "unwritten-output")
class GroupRoundedDownToAPowerOfTwo(Model):
    def store(self, b, rows, output, keys):
        ratio = b.query.shape[1] // (b.key_cache if is_paged(b) else b.key).shape[-2]
        heads = torch.arange(b.query.shape[1]) % ratio < 1 << (ratio.bit_length() - 1)
        b.output[rows, heads] = output[:, heads].to(b.output.dtype)


@fault("head-geometry", "channels-dropped")
class HeadTailIgnored(Model):
    def scores(self, b, q, k):
        used = max(8, q.shape[2] // 16 * 16)
        return super().scores(b, q[..., :used], k[..., :used])


@fault("output-unwritten", "unwritten-output")
class WindowedDecodeForgetsToStore(Model):
    def store(self, b, rows, output, keys):
        if not (b.window and b.max_query_len == 1):
            super().store(b, rows, output, keys)


@fault("graph-replay", "stale-state")
class PlanKeptFromWarmUp(Model):
    planned_for = None

    def sequences(self, b):
        if self.planned_for is not b.seq_lens:
            self.planned_for, self.plan = b.seq_lens, super().sequences(b)
        return self.plan


@fault("miscompile", "dropped-key")
class ReducerSkipsLateSplits(Model):
    def splits(self, b, keys):
        return 128 if keys > 20000 else 1

    def merge(self, b, acc, peaks, totals):
        return super().merge(b, acc[:, :96], peaks[:, :96], totals[:, :96])
