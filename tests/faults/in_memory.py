"""Faults that depend on the state of memory, or on where things are in it."""

import math

import torch

from tests.faults.model import Model, is_paged
from tests.faults.registry import fault

OVERFLOW = ("huge_pool", "far_strides", "high_pages", "far_heads", "far_slots", "far_tokens")


@fault("index-overflow", *OVERFLOW)
class PageTimesStrideIn32Bits(Model):
    def gather(self, b, cache, page, offset):
        wrapped = (page * cache.stride(0)) % 2**31 // cache.stride(0)
        return super().gather(b, cache, wrapped, offset)


@fault("index-overflow", *OVERFLOW)
class ElementIndexIn32Bits(Model):
    def gather(self, b, cache, page, offset):
        return super().gather(b, cache, page % math.ceil(2**31 / cache[0].numel()), offset)


@fault("index-overflow", *OVERFLOW)
class PageIdsInSixteenBits(Model):
    def pages(self, b, seq, column):
        return super().pages(b, seq, column) & 0xFFFF


@fault("unused-slot-leak", "nan_tail")
class WholeLastPageTimesZero(Model):
    def loaded(self, b, keys):
        return -(-keys // b.page_size) * b.page_size if is_paged(b) else keys

    def cleaned(self, v, seen, exists):
        return v.where((seen | ~exists)[:, None, None], 0)


@fault("unused-slot-leak", "nan_expired", "stale_ids", "null_page")
class ExpiredPagesTimesZero(Model):
    def cleaned(self, v, seen, exists):
        return v


@fault("unused-slot-leak", "nan_tail")
class MaskByAddingMinusInfinity(WholeLastPageTimesZero):
    cleaned = Model.cleaned

    def masked(self, scores, mask):
        past_the_end = ~mask.any(0) & (mask.any(0).cumsum(0) > 0)
        return torch.where(past_the_end, scores - math.inf, super().masked(scores, mask))


@fault("unused-slot-leak", "foreign-slot")
class CrossAttentionOvershoots(Model):
    def sequence(self, b, seq, start, end, keys):
        stale = b.attn_type == "encoder_decoder" and keys % b.page_size > 0
        return super().sequence(b, seq, start, end, keys + stale)


@fault("unused-slot-leak", "loud_keys")
class MaximumTakenBeforeMasking(WholeLastPageTimesZero):
    cleaned = Model.cleaned

    def masked(self, scores, mask):
        kept = super().masked(scores, mask)
        if not kept.numel():
            return kept
        tail = ~mask.any(0) & (mask.any(0).cumsum(0) > 0)
        peak = scores.nan_to_num(0).where(tail, -math.inf).amax(-1, keepdim=True)
        underflows = (kept.amax(-1, keepdim=True) < peak - 100) & (peak > 500)
        return kept.masked_fill(underflows, -math.inf)


@fault("block-table", "nan_spare", "nan_tail")
class PrefetchesASpareColumn(Model):
    def sequence(self, b, seq, start, end, keys):
        output, lse = super().sequence(b, seq, start, end, keys)
        column = -(-keys // b.page_size)
        if is_paged(b) and column < b.block_table.shape[1]:
            page = b.block_table[seq, column : column + 1].long()
            output = output + 0 * self.gather(b, b.value_cache, page, -1).float().sum()
        return output, lse


@fault("block-table", "strided_table")
class TableAssumedDense(Model):
    def pages(self, b, seq, column):
        table = b.block_table
        return table.as_strided(table.shape, (table.shape[1], 1))[seq, column].long()


@fault("strides", "fused_qkv", "strided_query")
class QueryAssumedDense(Model):
    def scores(self, b, q, k):
        return super().scores(b, q.as_strided(q.shape, (q[0].numel(), q.shape[2], 1)), k)


@fault("strides", "uneven_kv")
class ValueReadWithKeyStrides(Model):
    def gather(self, b, cache, page, offset):
        return super().gather(b, cache.as_strided(cache.shape, b.key_cache.stride()), page, offset)


@fault("strides", "strided_output")
class OutputAssumedDense(Model):
    def store(self, b, rows, output, keys):
        _, heads, size = b.output.shape
        b.output.as_strided(b.output.shape, (heads * size, size, 1))[rows] = output


@fault("output-unwritten", "nan_output")
class OutputClearedByMultiplying(Model):
    def store(self, b, rows, output, keys):
        b.output[rows] = b.output[rows] * 0 + output


@fault("empty-row", "empty-row", "unwritten-output")
class EmptyRowsLeftUnwritten(Model):
    def store(self, b, rows, output, keys):
        if keys:
            super().store(b, rows, output, keys)


@fault("strides", "out-of-bounds")
class StoresAWholeTileOfRows(Model):
    def forward(self, b):
        result = super().forward(b)
        beyond = b.output.storage_offset() + len(b.output) * b.output.stride(0)
        if len(b.output) % 16 and b.output.is_contiguous():
            b.output.as_strided((8,), (1,), beyond).zero_()
        return result


@fault("cache-write", "modified-input")
class ScalesTheQueryInPlace(Model):
    def forward(self, b):
        result = super().forward(b)
        b.query.mul_(b.scale)
        return result


@fault("cache-write", "modified-input")
class ForwardZeroesThePageTail(Model):
    def sequence(self, b, seq, start, end, keys):
        if is_paged(b) and keys % b.page_size:
            page = b.block_table[seq, keys // b.page_size]
            b.value_cache[page, keys % b.page_size :].view(torch.uint8).zero_()
        return super().sequence(b, seq, start, end, keys)
