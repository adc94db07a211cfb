"""Kernels that are right, each rounding or splitting in its own way. None may ever fail."""

import math

import torch

import kvgate
from tests.faults.at_serving_sizes import Planned, ScaledFp8Weights
from tests.faults.in_sparse import Indexer, Listed, MergesRanks, RoundsGroupScales
from tests.faults.model import EVERYTHING, Model, is_fp8, is_paged, rounded, words


class Online(Model):
    """The textbook kernel."""


class BaseTwo(Model):
    """exp2, large tiles, and a finite starting maximum that no score reaches."""

    tile, lowest = 128, -1e30

    def exp(self, x):
        return torch.exp2(x * math.log2(math.e))


class SumsRoundedWeights(Model):
    tile = 16

    def summed(self, b, weights):
        return rounded(weights, b).sum(-1, keepdim=True)


class SixteenSplits(Model):
    def splits(self, b, keys):
        return 16


class RoundedPartials(Model):
    """Each split is normalised, stored in the query's dtype, and merged by its LSE."""

    def splits(self, b, keys):
        return 4

    def merge(self, b, acc, peaks, totals):
        partials, lses = rounded(self.divide(acc, totals), b), peaks + totals.log()
        lse = torch.logaddexp(lses.logsumexp(1), self.sink(b, acc.shape[1]))
        shares = (lses - lse.where(lse > -math.inf, 0)[:, None]).exp()
        return (partials * shares).sum(1), lse[..., 0]


class ManyRoundedPartials(RoundedPartials):
    def splits(self, b, keys):
        return 128


class FoldedQuery(Model):
    """The scales go into the query before it is rounded, and ALiBi is slope * key position."""

    def scores(self, b, q, k):
        folded = rounded(q.float() * (b.scale * self.scales(b)[0]), b)
        return torch.einsum("qhd,khd->hqk", folded, k)

    def biased(self, b, scores, pos, index):
        if b.alibi_slopes is None or not b.causal:
            return super().biased(b, scores, pos, index)
        slopes = b.alibi_slopes[:, None, None]
        return scores + slopes * index - slopes * pos


class DequantisesFirst(Model):
    """fp8 is scaled, then rounded to the query's dtype. The write multiplies by a reciprocal."""

    def tokens(self, b, seq, start, index):
        pairs = zip(super().tokens(b, seq, start, index), Model.scales(self, b), strict=True)
        return [rounded(x * scale, b) for x, scale in pairs]

    def scales(self, b):
        return 1.0, 1.0

    def encode(self, x, dtype, scale):
        return super().encode(x * (1 / scale), dtype, 1.0)


class TruncatingAdder(Model):
    """fp32 sums lean toward zero, as those of tensor cores do, and tanh is approximate."""

    tile = 32

    def accumulate(self, b, acc, product):
        exact = acc.double() + product
        return torch.where(
            exact.float().abs() > exact.abs(), exact.float().nextafter(acc * 0), exact.float()
        )

    def capped(self, b, scores):
        if not b.softcap or b.query.dtype == torch.float32:
            return super().capped(b, scores)
        return b.softcap * torch.tanh(scores / b.softcap).half().float()


class KeyByKey(Model):
    """A scalar loop in fp32, as a first port to C is. Equal terms then round the same way."""

    capabilities = kvgate.Capabilities(dtypes={"float32"}, features={"window", "lse"})

    def softmax(self, b, scores, v):
        peak = scores.amax(-1, keepdim=True).nan_to_num(neginf=0)
        weights = (scores - peak).exp()
        acc, total = 0, 0
        for key in range(v.shape[1]):
            weight = weights[..., key, None]
            acc, total = acc + weight * v[:, None, key], total + weight
        return self.divide(acc, total), (peak + total.log())[..., 0]


class NormalisesFirst(Model):
    """No tiles: the softmax, rounded, and then one product."""

    def softmax(self, b, scores, v):
        lse = torch.logaddexp(scores.logsumexp(-1, keepdim=True), self.sink(b, 1))
        weights = (scores - lse.where(lse > -math.inf, 0)).exp()
        return rounded(weights, b) @ v, lse[..., 0]


class AllAtOnce(DequantisesFirst, RoundedPartials, BaseTwo):
    """Every liberty together, with the scale itself rounded too."""

    def scores(self, b, q, k):
        return torch.einsum("qhd,khd->hqk", (q * q.new_tensor(b.scale)).float(), k)


class FusedStep(Model):
    """One call writes the cache and attends, taking this step's tokens unquantised."""

    capabilities = kvgate.Capabilities(**EVERYTHING, forward_writes_cache=True, reads_new_kv=True)
    update_cache = kvgate.Backend.update_cache

    def forward(self, b):
        Model.update_cache(self, b)
        return super().forward(b)

    def tokens(self, b, seq, start, index):
        pairs = zip(super().tokens(b, seq, start, index), Model.scales(self, b), strict=True)
        cached = [x * scale for x, scale in pairs]
        if is_fp8(b) and b.key is not None and len(index):
            first, count = start, int(b.query_start_loc[seq + 1]) - start
            if b.attn_type == "encoder_decoder":
                first, count = int(b.seq_lens[:seq].sum()), len(index)
            for x, rows in zip(cached, (b.key, b.value), strict=True):
                x[-count:] = rows[first : first + count]
        return cached

    def scales(self, b):
        return 1.0, 1.0


class HeadMajorCsr(Model):
    """Another layout, found through the other form of the table."""

    capabilities = kvgate.Capabilities(**EVERYTHING, layout="hnd")

    def sequences(self, b):
        if not is_paged(b):
            return super().sequences(b)
        lengths = (b.kv_indptr.diff() - 1).clamp(min=0) * b.page_size + b.kv_last_page_lens
        return [(*at[:2], int(n)) for at, n in zip(super().sequences(b), lengths, strict=True)]

    def pages(self, b, seq, column):
        return b.kv_indices[b.kv_indptr[seq] + column].long()

    def gather(self, b, cache, page, offset):
        return words(cache)[page, :, offset].view(cache.dtype)

    def scatter(self, b, cache, page, offset, codes):
        words(cache)[page, :, offset] = words(codes)


SOUND = (
    Online,
    BaseTwo,
    SumsRoundedWeights,
    SixteenSplits,
    RoundedPartials,
    ManyRoundedPartials,
    FoldedQuery,
    DequantisesFirst,
    TruncatingAdder,
    NormalisesFirst,
    AllAtOnce,
    FusedStep,
    HeadMajorCsr,
    ScaledFp8Weights,
    Planned,
)
SOUND_SPARSE = Listed, MergesRanks, RoundsGroupScales, Indexer
