"""Faults in the arithmetic."""

import math

import torch

import kvgate
from tests.faults.model import EVERYTHING, Model, is_fp8, rounded
from tests.faults.registry import fault


@fault("fp8-scale", "kv-scale-ignored")
class PrefillIgnoresCacheScales(Model):
    def scales(self, b):
        return super().scales(b) if b.max_query_len == 1 else (1.0, 1.0)


@fault("fp8-scale", "kv-scales-swapped")
class CacheScalesSwapped(Model):
    def scales(self, b):
        return super().scales(b)[::-1]


@fault("fp8-scale", "idle_scales")
class ScalesAnUnquantisedCache(Model):
    def scales(self, b):
        return float(b.k_scale), float(b.v_scale)


@fault("fp8-scale", "output-factor")
class ValueScaleTwoPercentOff(Model):
    def scales(self, b):
        k, v = super().scales(b)
        return k, v * (1.02 if is_fp8(b) else 1)


@fault("fp8-encoding", "fp8-format")
class FnuzReadAsFn(Model):
    def decode(self, codes):
        return codes.float() * (2 if codes.dtype == torch.float8_e4m3fnuz else 1)


@fault("fp8-encoding", "small_values", "precision")
class SubnormalsFlushedOnLoad(Model):
    def decode(self, codes):
        x = codes.float()
        return x * ~(x.abs() < torch.finfo(codes.dtype).tiny) if codes.element_size() == 1 else x


@fault("option-dropped", "scale-ignored")
class ScaleFromHeadSize(Model):
    def scale(self, b):
        return b.query.shape[2] ** -0.5


@fault("option-dropped", "scale-wrong")
class ScaleOnePercentOff(Model):
    def scale(self, b):
        return b.scale * (1.01 if b.query.dtype == torch.bfloat16 else 1)


@fault("option-dropped", "softcap-ignored")
class LargeSoftcapDropped(Model):
    def capped(self, b, scores):
        return scores if (b.softcap or 0) >= 30 else super().capped(b, scores)


@fault("option-dropped", "alibi-ignored")
class DecodeDropsAlibi(Model):
    def biased(self, b, scores, pos, index):
        return scores if b.max_query_len == 1 else super().biased(b, scores, pos, index)


@fault("option-dropped", "alibi-sign")
class AlibiWithoutAbsoluteValue(Model):
    def biased(self, b, scores, pos, index):
        if b.alibi_slopes is None:
            return scores
        return scores - b.alibi_slopes[:, None, None] * (pos - index)


@fault("option-dropped", "sinks-ignored")
class SinksDropped(Model):
    def sink(self, b, splits):
        return torch.tensor(-math.inf)


@fault("option-dropped", "sink-repeated")
class SinkAddedInEverySplit(Model):
    def splits(self, b, keys):
        return 4 if keys > 512 else 1

    def sink(self, b, splits):
        return super().sink(b, splits) + math.log(splits)


@fault("lse", "lse-base-2")
class LseInBaseTwo(Model):
    def report(self, b, lse):
        return lse / math.log(2)


@fault("lse", "lse-layout")
class DecodeLseTransposed(Model):
    def report(self, b, lse):
        return lse.T.reshape(lse.shape) if b.max_query_len == 1 < b.max_seq_len // 256 else lse


@fault("lse", "lse-without-sink")
class LseLeavesOutTheSink(Model):
    def merge(self, b, acc, peaks, totals):
        return super().merge(b, acc, peaks, totals)[0], (peaks + totals.log())[:, 0, :, 0]


@fault("empty-row", "empty-row")
class DividesByAnEmptySum(Model):
    def divide(self, acc, total):
        return acc / total


@fault("empty-row", "empty-row")
class EmptyLseIsPlusInfinity(Model):
    def report(self, b, lse):
        return lse.where(lse != -math.inf, math.inf)


@fault("extreme-logits", "high_scores", "highest_scores", "low_scores", "lowest_scores")
class TanhFromTwoExponentials(Model):
    def capped(self, b, scores):
        if not b.softcap or b.softcap < 30:
            return super().capped(b, scores)
        up, down = (scores / b.softcap).exp(), (-scores / b.softcap).exp()
        return b.softcap * (up - down) / (up + down)


@fault("extreme-logits", "low_scores", "lowest_scores")
class MaximumStartsAtZero(Model):
    lowest = 0.0

    def weights(self, b, weights):
        return weights


@fault("extreme-logits", "lowest_scores")
class MinusABillionAsInfinity(Model):
    def masked(self, scores, mask):
        return scores.where(mask, -1e9)


@fault("extreme-logits", "loud_sinks", "low_scores", "lowest_scores")
class SinkLeftOutOfTheMaximum(Model):
    def merge(self, b, acc, peaks, totals):
        shift = peaks[:, 0].where(peaks[:, 0] > -math.inf, 0)
        total = totals[:, 0] + (self.sink(b, 1) - shift).exp()
        return self.divide(acc[:, 0], total), (shift + total.log())[..., 0]


@fault("extreme-logits", "large_values")
class UnnormalisedSumsInHalf(Model):
    def merge(self, b, acc, peaks, totals):
        return super().merge(b, rounded(acc, b), peaks, totals)


@fault("extreme-logits", "small_values")
class Bfloat16ValuesThroughFloat16(Model):
    def cleaned(self, v, seen, exists):
        return super().cleaned(v.half().float() if self.narrow else v, seen, exists)

    def forward(self, b):
        self.narrow = b.query.dtype == torch.bfloat16
        return super().forward(b)


@fault("accumulation", "precision")
class SixteenBitAccumulator(Model):
    def accumulate(self, b, acc, product):
        return rounded(acc + product, b) if b.query.dtype == torch.bfloat16 else acc + product


@fault("accumulation", "precision", "output-factor")
class Fp8AccumulatorLosesBits(Model):
    """Fourteen bits of mantissa, truncated, as Hopper's fp8 tensor cores keep."""

    tile = 32

    def accumulate(self, b, acc, product):
        total = acc + product
        return (total.view(torch.int32) & ~0x3FF).view(torch.float32) if is_fp8(b) else total


@fault("accumulation", "precision")
class OutputTruncated(Model):
    def store(self, b, rows, output, keys):
        if b.query.dtype == torch.bfloat16:
            output = (output.contiguous().view(torch.int32) & ~0xFFFF).view(torch.float32)
        super().store(b, rows, output, keys)


@fault("accumulation", "precision")
class ScoresRoundedToSixteenBits(Model):
    def scores(self, b, q, k):
        scores = super().scores(b, q, k)
        return rounded(scores, b).where(scores.abs() < 1000, scores)


@fault("accumulation", "split-merge")
class SplitsMergedWithoutRescaling(Model):
    def splits(self, b, keys):
        return 4 if keys > 1024 else 1

    def merge(self, b, acc, peaks, totals):
        return super().merge(b, acc, peaks.amax(1, keepdim=True).expand_as(peaks), totals)


@fault("nondeterminism", "not-bitwise")
class SplitsDependOnTheBatch(Model):
    capabilities = kvgate.Capabilities(**EVERYTHING, bitwise={"neighbours"})

    def splits(self, b, keys):
        return max(1, 8 // len(b.seq_lens)) if keys > 256 else 1


@fault("nondeterminism", "not-bitwise")
class OrderOfSumsVaries(Model):
    capabilities = kvgate.Capabilities(**EVERYTHING, bitwise={"repeat"})
    calls = 0

    def forward(self, b):
        self.calls += 1
        self.tile = 16 << self.calls % 2
        return super().forward(b)
