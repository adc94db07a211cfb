"""A tiled attention kernel in PyTorch, cut into small methods so that each can be got wrong.

It shares no code with the oracle, and rounds where a real kernel does.
"""

import math
from itertools import pairwise

import torch

import kvgate

EVERYTHING = {
    "attn_types": {"decoder", "encoder", "encoder_only", "encoder_decoder"},
    "dtypes": {"float16", "bfloat16", "float32"},
    "kv_dtypes": {"auto", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"},
    "features": {"window", "softcap", "alibi", "sinks", "non_causal", "lse"},
}
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def words(x):
    return x.view(WORDS[x.element_size()])


def is_paged(b):
    return b.attn_type in ("decoder", "encoder_decoder")


def is_fp8(b):
    return b.key_cache.element_size() == 1


def rounded(x, b):
    return x.to(b.query.dtype).float()


class Model(kvgate.Backend):
    capabilities = kvgate.Capabilities(**EVERYTHING)
    tile = 64
    lowest = -math.inf

    def update_cache(self, b):
        if is_paged(b) and b.key is not None:
            self.write(b, b.key, b.key_cache, b.k_scale)
            self.write(b, b.value, b.value_cache, b.v_scale)

    def write(self, b, rows, cache, scale):
        live = self.live(b.slot_mapping)
        slots, rows = b.slot_mapping[live], self.source(rows)[: len(live)][live]
        codes = self.encode(rows.float(), cache.dtype, scale) if is_fp8(b) else rows
        self.scatter(b, cache, slots // b.page_size, slots % b.page_size, codes)

    def live(self, slots):
        return slots >= 0

    def source(self, rows):
        return rows

    def encode(self, x, dtype, scale):
        return (x / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)

    def scatter(self, b, cache, page, offset, codes):
        words(cache)[page, offset] = words(codes)

    def forward(self, b):
        lse = b.query.new_full(b.query.shape[:2], math.nan, dtype=torch.float32)
        for seq, (start, end, keys) in enumerate(self.sequences(b)):
            if end > start:
                output, lse[start:end] = self.sequence(b, seq, start, end, keys)
                self.store(b, slice(start, end), output, keys)
        return b.output, self.report(b, lse)

    def sequences(self, b):
        bounds = pairwise(b.query_start_loc.tolist())
        return [(*at, keys) for at, keys in zip(bounds, b.seq_lens.tolist(), strict=True)]

    def store(self, b, rows, output, keys):
        b.output[rows] = output

    def report(self, b, lse):
        return lse

    def sequence(self, b, seq, start, end, keys):
        index = torch.arange(self.loaded(b, keys), device=b.query.device)
        pos = self.positions(end - start, keys).to(index.device)[:, None]
        mask = self.visible(b, pos, index, keys)
        k, v = (x[:, self.kv_head(b, x.shape[1])] for x in self.tokens(b, seq, start, index))
        scores = self.biased(b, self.capped(b, self.scores(b, b.query[start:end], k)), pos, index)
        v = self.cleaned(v, mask.any(0), index < keys)
        output, lse = self.softmax(b, self.masked(scores, mask), v.transpose(0, 1))
        return (output * self.scales(b)[1]).transpose(0, 1), lse.T

    def loaded(self, b, keys):
        return keys

    def positions(self, queries, keys):
        return torch.arange(keys - queries, keys)

    def visible(self, b, pos, index, keys):
        mask = (index < keys) & ((index <= pos) | (not b.causal))
        return mask & self.in_window(b, pos - index) if b.window else mask

    def in_window(self, b, distance):
        return distance.abs() < b.window

    def kv_head(self, b, kv_heads):
        return torch.arange(b.query.shape[1]) // (b.query.shape[1] // kv_heads)

    def tokens(self, b, seq, start, index):
        if not is_paged(b):
            rows = (start + index).clamp(max=len(b.key) - 1)
            return b.key[rows].float(), b.value[rows].float()
        page, offset = self.pages(b, seq, index // b.page_size), index % b.page_size
        return [self.decode(self.gather(b, x, page, offset)) for x in (b.key_cache, b.value_cache)]

    def pages(self, b, seq, column):
        return b.block_table[seq, column].long()

    def gather(self, b, cache, page, offset):
        return words(cache)[page, offset].view(cache.dtype)

    def decode(self, codes):
        return codes.float()

    def scales(self, b):
        return (float(b.k_scale), float(b.v_scale)) if is_fp8(b) else (1.0, 1.0)

    def cleaned(self, v, seen, exists):
        return v.where(seen[:, None, None], 0)

    def scores(self, b, q, k):
        """[heads, queries, keys]"""
        return torch.einsum("qhd,khd->hqk", q.float(), k) * (self.scale(b) * self.scales(b)[0])

    def scale(self, b):
        return b.scale

    def capped(self, b, scores):
        return b.softcap * torch.tanh(scores / b.softcap) if b.softcap else scores

    def biased(self, b, scores, pos, index):
        if b.alibi_slopes is None:
            return scores
        return scores - b.alibi_slopes[:, None, None] * (pos - index).abs()

    def masked(self, scores, mask):
        return scores.where(mask, -math.inf)

    def splits(self, b, keys):
        return 1

    def exp(self, x):
        return x.exp()

    def softmax(self, b, scores, v):
        """Online within each split, then merged. Axes: heads, splits, tiles, queries, keys."""
        keys = max(1, scores.shape[-1])
        splits = min(self.splits(b, keys), math.ceil(keys / 16))
        tile = min(self.tile, math.ceil(keys / splits))
        padding = -keys % (splits * tile) + keys - scores.shape[-1]
        scores = torch.nn.functional.pad(scores, (0, padding), value=-math.inf)
        scores = scores.unflatten(2, (splits, -1, tile)).permute(0, 2, 3, 1, 4)
        v = torch.nn.functional.pad(v, (0, 0, 0, padding)).unflatten(1, (splits, -1, tile))

        peaks = scores.amax(-1, keepdim=True).cummax(2).values.clamp(min=self.lowest)
        shifts = peaks.where(peaks > -math.inf, 0)
        weights = self.exp(scores - shifts)
        products, sums = self.weights(b, weights) @ v, self.summed(b, weights)
        decays = self.exp(peaks[:, :, :-1] - shifts[:, :, 1:])
        acc, total = products[:, :, 0], sums[:, :, 0]
        for step in range(1, scores.shape[2]):
            acc = self.accumulate(b, acc * decays[:, :, step - 1], products[:, :, step])
            total = total * decays[:, :, step - 1] + sums[:, :, step]
        return self.merge(b, acc, peaks[:, :, -1], total)

    def weights(self, b, weights):
        return rounded(weights, b)

    def summed(self, b, weights):
        return weights.sum(-1, keepdim=True)

    def accumulate(self, b, acc, product):
        return acc + product

    def sink(self, b, splits):
        return b.query.new_tensor(-math.inf).float() if b.sinks is None else b.sinks[:, None, None]

    def merge(self, b, acc, peaks, totals):
        sink = self.sink(b, acc.shape[1])
        peak = torch.maximum(peaks.amax(1), sink)
        shift = peak.where(peak > -math.inf, 0)
        shares = self.exp(peaks - shift[:, None])
        total = (totals * shares).sum(1) + self.exp(sink - shift)
        return self.divide((acc * shares).sum(1), total), (shift + total.log())[..., 0]

    def divide(self, acc, total):
        return acc / total.where(total != 0, 1)
