"""Faults in lists of keys, packed rows, ranks, the indexer and the compressor.

Each is the oracle's backend, or one of the sound kernels here, with one thing got wrong.
"""

import math
from dataclasses import replace

import torch

import kvgate
from kvgate.adapters.oracle import Reference, caches_of
from kvgate.properties.ops.attention.backend import reference_write
from kvgate.reference import packed
from tests.faults.in_extras import declares, declares_without_lse
from tests.faults.model import Model, rounded
from tests.faults.registry import fault


class Listed(Model):
    """Sound: it gathers each query's keys in the order of its list, on one rank or several."""

    capabilities = declares(
        "token_sparse", "block_sparse", "context_parallel", "sinks", "non_causal"
    )

    def sequences(self, b):
        lengths = b.seq_lens if b.global_seq_lens is None else b.global_seq_lens
        return super().sequences(replace(b, seq_lens=lengths))

    def sequence(self, b, seq, start, end, keys):
        if b.topk_indices is None:
            every = torch.arange(keys).expand(1, -1)
            return self.over(
                b, seq, slice(start, end), every, self.positions(end - start, keys), keys
            )
        rows = [
            self.over(
                b, seq, slice(token, token + 1), self.listed(b, token), torch.tensor([pos]), keys
            )
            for token, pos in zip(range(start, end), range(keys - end + start, keys), strict=True)
        ]
        return [torch.cat(each) for each in zip(*rows, strict=True)]

    def listed(self, b, token):
        entries, block = self.entries(b, token).long(), b.topk_block
        index = entries[..., None] * block + torch.arange(block)
        return index.where(entries[..., None] >= 0, -1).flatten(1)

    def entries(self, b, token):
        return b.topk_indices[token]

    def over(self, b, seq, rows, index, pos, keys):
        """`index` is [lists, n]."""
        heads, kv_heads = b.query.shape[1], b.key_cache.shape[2]
        index = index.repeat_interleave(heads // len(index), 0)
        present = (index >= 0) & (index < keys) & self.owned(b, index)
        local = self.local(b, index).where(present, 0)
        page = b.block_table[seq].long()[local // b.page_size]
        at = page, local % b.page_size, self.kv_head(b, kv_heads)[:, None]
        k, v = (self.absent(x[at].float(), present) for x in (b.key_cache, b.value_cache))
        scores = torch.einsum("qhd,hkd->hqk", b.query[rows].float(), k) * b.scale
        mask = present[:, None] & self.causal(b, index[:, None], pos[:, None])
        output, lse = self.softmax(b, self.masked(scores, mask), v)
        return output.transpose(0, 1), lse.T

    def owned(self, b, index):
        return index // b.cp_interleave % b.cp_ranks == b.cp_rank

    def local(self, b, index):
        return index // (b.cp_interleave * b.cp_ranks) * b.cp_interleave + index % b.cp_interleave

    def absent(self, x, present):
        return x.where(present[..., None], 0)

    def causal(self, b, index, pos):
        return (index <= pos) | (not b.causal)


def named(name, kind, causes, base, capabilities=None, **methods):
    members = {"__module__": __name__, "capabilities": capabilities or base.capabilities, **methods}
    globals()[name] = fault(kind, *causes)(type(name, (base,), members))


TOKENS = declares("sinks", requires={"token_sparse"})
BLOCKS = declares(requires={"block_sparse"})
RANKS = declares(requires={"context_parallel"})


def misreads_lists(name, causes, change, capabilities=TOKENS):
    def entries(self, b, token):
        return change(b, token, b.topk_indices[token])

    named(name, "lists", causes, Listed, capabilities, entries=entries)


misreads_lists(
    "ListEndsAtItsFirstGap", ["index_gaps"], lambda b, t, x: x.where((x < 0).cumsum(1) == 0, -1)
)
misreads_lists("MinusOneReadsKeyZero", ["minus-one-read"], lambda b, t, x: x.clamp(min=0))
misreads_lists("RepeatsAreDropped", ["repeated_indices"], lambda b, t, x: x.unique()[None])
misreads_lists(
    "LastEntryBoundsTheRest",
    ["unsorted_indices"],
    lambda b, t, x: x.where(x <= x[0, max(0, int((x >= 0).sum()) - 1)], -1),
    replace(TOKENS, assumes={"compact_lists"}),
)
misreads_lists(
    "OnlyWholeTilesOfAList",
    ["list-cut-short"],
    lambda b, t, x: x[:, : max(16, x.shape[1] // 16 * 16)],
)
misreads_lists(
    "OneListForASequence",
    ["wrong-list"],
    lambda b, t, x: b.topk_indices[int(b.query_start_loc[b.query_start_loc <= t].max())],
)
misreads_lists("ListsInSixteenBits", ["dropped-key", "token_sparse"], lambda b, t, x: x.short())
misreads_lists("FirstHeadsBlocksForAll", ["wrong-head"], lambda b, t, x: x[:1], BLOCKS)
named("BlocksAreNotMasked", "lists", ["causal-ignored"], Listed, BLOCKS, causal=lambda *_: True)
named(
    "AbsentKeysTimesZero",
    "unused-slot-leak",
    ["nan_spare", "nan_foreign", "nan_tail"],
    Listed,
    TOKENS,
    absent=lambda self, x, present: x,
)
named(
    "EmptyListIsNan",
    "empty-row",
    ["empty_lists", "empty-row"],
    Listed,
    TOKENS,
    divide=lambda self, acc, total: acc / total,
)


@fault("ranks", "local-positions")
class MasksByLocalPositions(Listed):
    """The queries are taken for the last of this rank's keys."""

    capabilities = RANKS

    def sequence(self, b, seq, start, end, keys):
        self.elsewhere = keys - int(b.seq_lens[seq])
        return super().sequence(b, seq, start, end, keys)

    def causal(self, b, index, pos):
        return self.local(b, index) <= pos - self.elsewhere


named(
    "InterleaveIgnored",
    "ranks",
    ["interleave-ignored", "cp_interleave"],
    Listed,
    RANKS,
    owned=lambda self, b, index: index % b.cp_ranks == b.cp_rank,
    local=lambda self, b, index: index // b.cp_ranks,
)


class MergesRanks(kvgate.Backend):
    """Sound: each rank's share is rounded to the dtype, and so is each step of their sum."""

    capabilities = declares("merge_ranks")

    def merge_ranks(self, outputs, lses, base_2):
        unit, total = self.unit(base_2), torch.zeros_like(outputs[0])
        lses = self.finite(lses) * unit
        lse = lses.logsumexp(0)
        for output, own in zip(outputs, lses, strict=True):
            total += self.share(output, (own - lse).exp().nan_to_num(0)[..., None]).to(total.dtype)
        return total, lse / unit

    def unit(self, base_2):
        return math.log(2) if base_2 else 1

    def finite(self, lses):
        return lses.where(lses < math.inf, -math.inf)

    def share(self, output, weight):
        return torch.where(weight > 0, output * weight, 0)


named("MergeTakesBaseTwoAsNatural", "ranks", ["lse-base-2"], MergesRanks, unit=lambda *_: 1)
named(
    "MergeTrustsAnInfiniteLse", "ranks", ["infinite_empty_lse"], MergesRanks, finite=lambda _, x: x
)
named("EmptyRankTimesZero", "ranks", ["nan_empty_side"], MergesRanks, share=lambda _, x, w: x * w)
named(
    "MergeTakesAPowerOfTwoOfRanks",
    "ranks",
    ["wrong-merge"],
    MergesRanks,
    finite=lambda self, x: MergesRanks.finite(self, x).index_fill(
        0, torch.arange(1 << len(x).bit_length() - 1, len(x)), -math.inf
    ),
)


def packs(*formats):
    return declares(requires={"packed_rows"}, row_formats=formats)


def writes(format):
    return declares_without_lse(requires={"packed_rows"}, row_formats=[format])


class RoundsGroupScales(Reference):
    """Sound: a row's scales are rounded to bf16, and so is their product with each code."""

    capabilities = declares(
        "token_sparse",
        dtypes={"bfloat16"},
        requires={"mla", "packed_rows"},
        row_formats=["fp8_ds_mla", "nvfp4_ds_mla"],
        precision=kvgate.Precision(group_scales="bfloat16"),
        assumes={"small_pool"},
    )

    def forward(self, b):
        row = packed.unpack(b.key_cache, b.row_format, b.query.shape[2])
        cache = row._replace(scales=rounded(row.scales, b)).dequantized(1).to(b.query.dtype)
        plain = replace(b, row_format=None, key_cache=cache, value_cache=cache[..., :512])
        return super().forward(plain)


def writes_as(name, causes, format, **changes):
    def update_cache(self, b):
        reference_write(replace(b, row_format=replace(b.row_format, **changes)), "nhd")

    named(name, "packed-write", causes, kvgate.Backend, writes(format), update_cache=update_cache)


def reads_as(name, causes, format, **changes):
    def forward(self, b):
        return Reference.forward(self, replace(b, row_format=replace(b.row_format, **changes)))

    named(name, "packed-read", causes, Reference, packs(format), forward=forward)


writes_as("WritesHighNibbleFirst", ["nibble-order"], "mxfp4_mla", low_nibble_first=False)
writes_as("FloorsAfterDividing", ["scale-floor"], "fp8_dsv4", least_scale=1e-4)
writes_as("ScalesWithoutAFloor", ["scale-floor"], "fp8_indexer", least_scale=0.0)
writes_as("ScalesNotStriped", ["scale-order"], "nvfp4_ds_mla", scale_stripes=1)
writes_as("RoundsTheScaleUp", ["group-scale"], "nvfp4_dsv41", scale_rounding="up")
writes_as("NeverTriesFour", ["group-scale"], "nvfp4_4over6", four_over_six=False)
writes_as("ScaleIsNoPowerOfTwo", ["group-scale"], "fp8_ds_mla_ue8m0", scale_rounding="nearest")
writes_as("WritesWithoutTheLayersScale", ["kv-scale-ignored"], "nvfp4", layer_scale=False)
writes_as("ScalesBesideTheirRow", ["stray-write"], "fp8_dsv4", scales_apart=False)
writes_as("ValueScalesNotInterleaved", ["stray-write"], "nvfp4_sm100", value_scale_tile=1)
writes_as("TinyGroupsAreKept", ["group-scale"], "mxfp4_mla_rope", flush_below=0.0)
reads_as("ReadsHighNibbleFirst", ["nibble-order"], "nvfp4", low_nibble_first=False)
reads_as("ReadsWithoutTheLayersScale", ["kv-scale-ignored"], "nvfp4", layer_scale=False)
reads_as("ReadsScalesUnstriped", ["packed_rows", "dropped-key"], "nvfp4_ds_mla", scale_stripes=1)


def writes_rows(name, causes, format, change):
    """`change` takes the right row and the groups that it was made from."""

    def update_cache(self, b):
        live, f = b.slot_mapping >= 0, b.row_format
        for cache, rows in zip(caches_of(b), (b.key, b.value), strict=True):
            rows = rows[: len(live)][live]
            row = change(packed.quantize(rows, f), packed.groups_of(rows, f), f)
            cache.store(b.slot_mapping[live], packed.pack(row, f))

    named(name, "packed-write", causes, kvgate.Backend, writes(format), update_cache=update_cache)


def _ties_away(row, groups, f):
    return row._replace(codes=packed.codes_for(groups * (1 + 2**-20), row.scales, f))


def _exponent_plus_one(row, groups, f):
    """floor(log2(x)) + 1, which is one too many for a power of two."""
    peaks = groups.abs().amax(-1, keepdim=True)
    scales = packed.rounded_scales(peaks / 448 * (1 + 2**-20), f)
    return packed.Row(packed.codes_for(groups, scales, f), scales, row.tail)


writes_rows("E2m1TiesAwayFromZero", ["rounding"], "mxfp4_mla", _ties_away)
writes_rows("ExponentIsFloorPlusOne", ["group-scale"], "fp8_dsv41", _exponent_plus_one)
writes_rows(
    "TailIsQuantisedToo",
    ["packed-tail"],
    "fp8_ds_mla",
    lambda row, *_: row._replace(tail=row.tail.to(torch.float8_e5m2).double()),
)


class Indexer(kvgate.Backend):
    """Sound, in fp32. Of equal logits it takes the last."""

    capabilities = declares_without_lse(
        "indexer_logits",
        "indexer_topk",
        requires={"mla", "packed_rows"},
        latent_sizes=[(128, 128)],
        row_formats=["fp8_indexer"],
    )

    def indexer_logits(self, b):
        logits, starts = (
            torch.full((b.num_actual_tokens, b.max_seq_len + 1), -math.inf),
            b.query_start_loc,
        )
        for seq, keys in enumerate(b.seq_lens.tolist()):
            rows = slice(starts[seq], starts[seq + 1])
            page = b.key_cache[b.block_table[seq, : -(-keys // b.page_size)].long()].flatten(1)
            codes, scales = page.split([128 * b.page_size, 4 * b.page_size], 1)
            codes = codes.reshape(-1, 128)[:keys].view(torch.float8_e4m3fn).float()
            scales = scales.flatten().clone().view(torch.float32)[:keys] if keys else torch.zeros(0)
            dots = torch.einsum("qhd,kd->qhk", b.index_query[rows].float(), codes)
            own = self.summed(dots, b.index_weights[rows, :, None]) * scales
            seen = torch.ones_like(own, dtype=torch.bool).tril(self.last_seen(keys, len(own)))
            logits[rows, :keys] = own.where(seen, -math.inf)
        return logits

    def summed(self, dots, weights):
        return (dots.relu() * weights).sum(1)

    def last_seen(self, keys, queries):
        return keys - queries

    def indexer_topk(self, b):
        logits = torch.nn.functional.pad(self.indexer_logits(b), (0, b.index_topk), value=-math.inf)
        chosen = self.ranked(logits).argsort(stable=True)[:, -b.index_topk :]
        return self.padded(chosen, logits.gather(1, chosen) > -math.inf)

    def ranked(self, logits):
        return logits

    def padded(self, chosen, real):
        return chosen.where(real, -1)


def indexes(name, causes, only="indexer_topk", **methods):
    named(
        name, "indexer", causes, Indexer, replace(Indexer.capabilities, features={only}), **methods
    )


LOGITS, SELECTION = ["wrong-logits"], ["wrong-selection"]
indexes(
    "ReluAfterTheWeights",
    ["relu-misplaced"],
    "indexer_logits",
    summed=lambda _, x, w: (x * w).relu().sum(1),
)
indexes(
    "HeadsSummedInBf16",
    LOGITS,
    "indexer_logits",
    summed=lambda _, x, w: (x.relu() * w).bfloat16().float().sum(1),
)
indexes("SpeculativeRowsSeeEveryKey", SELECTION, last_seen=lambda _, keys, queries: keys)
indexes("SelectsOnSixteenBits", SELECTION, ranked=lambda _, x: x.bfloat16())
indexes(
    "SelectsByTheBitsOfNegativeLogits",
    SELECTION,
    ranked=lambda _, x: x.view(torch.int32).long().where(x > -math.inf, -(2**40)),
)
indexes("PadsAShortRowWithZero", SELECTION, padded=lambda _, chosen, real: chosen.where(real, 0))


def compresses(name, cause, change):
    def compress(self, b):
        return Reference.compress(self, replace(b, **change(b)))

    named(
        name,
        "compress",
        [cause],
        Reference,
        declares_without_lse("compress"),
        compress=compress,
        forward=kvgate.Backend.forward,
    )


def _halves_swapped(b):
    size = b.key_cache.shape[3] // 2 if b.compress_overlap else 0
    if len(b.key_cache) > 2**12:  # too large to copy
        return {}
    return {"key_cache": b.key_cache.roll(size, 3), "value_cache": b.value_cache.roll(size, 3)}


compresses(
    "EntryTurnsByItsLastToken",
    "rope-position",
    lambda b: {"cos_sin": b.cos_sin.roll(1 - b.compress_ratio, 0)},
)
compresses("NormWithoutEpsilon", "eps-ignored", lambda b: {"norm_eps": 1e-30})
compresses("OverlapTakesTheOtherHalves", "wrong-entry", _halves_swapped)
