"""Faults in the opt-in features: layouts, scales, MLA, masks, other operations and serving.

Each is the oracle's backend, or the tiled model, with one thing got wrong.
"""

from dataclasses import replace

import torch

import kvgate
from kvgate.adapters.oracle import Reference, caches_of
from kvgate.reference import fp8
from tests.faults.model import Model, words
from tests.faults.registry import fault

FP8 = {"auto", "float8_e4m3fn"}


def declares(*features, **others):
    return kvgate.Capabilities(features={"lse", *features}, **others)


def declares_without_lse(*features, **others):
    """For a backend that neither attends nor merges, and so returns no LSE."""
    return kvgate.Capabilities(features=features, **others)


def misread(name, kind, causes, capabilities, change):
    """A backend that attends as if `change` had been made to the batch."""

    def forward(self, b):
        return Reference.forward(self, replace(b, **change(b)))

    members = {"__module__": __name__, "capabilities": capabilities, "forward": forward}
    globals()[name] = fault(kind, *causes)(type(name, (Reference,), members))


def maybe(x, change):
    return None if x is None else change(x)


class Vectorized(Model):
    capabilities = declares("csr_table", layout="vectorized")

    def pages(self, b, seq, column):
        return b.kv_indices[b.kv_indptr[seq] + column].long()

    def gather(self, b, cache, page, offset):
        if cache is b.key_cache:
            return cache[page, :, :, offset].flatten(2)
        return cache[page, :, offset // cache.shape[4], :, offset % cache.shape[4]]

    def scatter(self, b, cache, page, offset, codes):
        if cache is b.key_cache:
            cache[page, :, :, offset] = codes.unflatten(2, (-1, cache.shape[4]))
        else:
            cache[page, :, offset // cache.shape[4], :, offset % cache.shape[4]] = codes


SLOT = ("wrong-slot", "dropped-key", "foreign-slot", "shuffled_pages")


@fault("page-geometry", *SLOT, "doubled-key")
class PageIdByShifting(Vectorized):
    """token >> log2(page_size), which is right for powers of two."""

    def tokens(self, b, seq, start, index):
        last = int(b.kv_indptr[seq + 1] - b.kv_indptr[seq]) - 1
        page = self.pages(b, seq, (index >> (b.page_size.bit_length() - 1)).clamp(max=last))
        caches = b.key_cache, b.value_cache
        return [self.gather(b, x, page, index % b.page_size).float() for x in caches]


@fault("page-geometry", *SLOT)
class ValueTileRunsAcrossThePageEdge(Vectorized):
    """A tile of 32 values is loaded from where its first one is."""

    def tokens(self, b, seq, start, index):
        first = index // 32 * 32
        slots = self.pages(b, seq, first // b.page_size) * b.page_size + first % b.page_size
        slots = (slots + index % 32) % (len(b.value_cache) * b.page_size)
        value = self.gather(b, b.value_cache, slots // b.page_size, slots % b.page_size)
        return super().tokens(b, seq, start, index)[0], value.float()


@fault("block-table", "dropped-key")
class FullLastPageTakenAsEmpty(Vectorized):
    def sequences(self, b):
        pages, rest = (b.kv_indptr.diff() - 1).clamp(min=0), b.kv_last_page_lens % b.page_size
        lengths = pages * b.page_size + rest
        return [(*at[:2], int(n)) for at, n in zip(super().sequences(b), lengths, strict=True)]


misread(
    "FirstHeadsScaleForAll",
    "fp8-scale",
    ["wrong-head"],
    declares("per_head_scales", kv_dtypes=FP8),
    lambda b: {"k_scale": b.k_scale.flatten()[0], "v_scale": b.v_scale.flatten()[0]},
)
misread(
    "TokenScaleOfThePagesFirstSlot",
    "fp8-scale",
    ["per_token_head_scales"],
    declares("per_token_head_scales", kv_dtypes={"int8"}),
    lambda b: {"v_scale": b.v_scale[:, :1].expand_as(b.v_scale)} if b.v_scale.ndim else {},
)
misread(
    "QueryScaleIgnored",
    "fp8-scale",
    ["q-scale-ignored"],
    declares("fp8_query", kv_dtypes=FP8),
    lambda b: {"q_scale": maybe(b.q_scale, torch.ones_like)},
)
misread(
    "OutputScaleSixPercentOff",
    "fp8-scale",
    ["fp8_output", "output-factor"],
    declares("fp8_output"),
    lambda b: {"output_scale": maybe(b.output_scale, lambda x: x * 1.06)},
)
misread(
    "ScaleFromTheValueSize",
    "head-geometry",
    ["scale-wrong"],
    declares("uneven_heads"),
    lambda b: {"scale": b.scale * (b.query.shape[2] / b.output.shape[2]) ** 0.5},
)
misread(
    "RotaryChannelsLeftOutOfTheScore",
    "head-geometry",
    ["channels-dropped"],
    declares(requires={"mla"}, max_query_len=1),
    lambda b: {"query": b.query * (torch.arange(576, device=b.query.device) < 512)},
)
misread(
    "LatentValueFromTheLastChannels",
    "head-geometry",
    ["mla", "dropped-key"],
    declares("mla", kv_dtypes=FP8),
    lambda b: {"value_cache": b.key_cache[..., 64:]} if b.latent else {},
)
misread(
    "TreeTakenAsAChain",
    "mask",
    ["mask-ignored"],
    declares("tree_mask"),
    lambda b: {"tree_mask": None},
)
misread(
    "ChunkSlides",
    "mask",
    ["chunk-as-window"],
    declares("chunked_local"),
    lambda b: {"chunk": None, "window": b.chunk},
)
misread(
    "RangeIncludesItsEnd",
    "mask",
    ["range-off-by-one"],
    declares("prefix_ranges"),
    lambda b: {"prefix_ranges": maybe(b.prefix_ranges, lambda x: x + x.new_tensor([0, 1]))},
)
misread(
    "RangesReachPastTheWindow",
    "mask",
    ["ranges-unclamped"],
    declares("clamped_ranges"),
    lambda b: {"clamped_ranges": False},
)
misread(
    "FirstSequencesFlagForAll",
    "mask",
    ["first-flag"],
    declares("causal_flags"),
    lambda b: {"causal_flags": maybe(b.causal_flags, lambda x: x[:1].expand_as(x))},
)
misread(
    "LookbackCountsTheOwnChunk",
    "mask",
    ["lookback-off-by-one"],
    declares("chunk_lookback"),
    lambda b: {"chunk_lookback": max(0, b.chunk_lookback - 1)},
)


@fault("fp8-encoding", "rounding")
class Int8Truncates(Reference):
    capabilities = declares(kv_dtypes={"int8"})

    def update_cache(self, b):
        def cut(x, scale):
            return (x.double() / scale).trunc() * scale

        super().update_cache(replace(b, key=cut(b.key, b.k_scale), value=cut(b.value, b.v_scale)))


@fault("fp8-scale", "token-scale")
class OneScaleForAllOfATokensHeads(Reference):
    capabilities = declares(requires={"per_token_head_scales"}, kv_dtypes={"float8_e4m3fn"})

    def update_cache(self, b):
        live = b.slot_mapping >= 0
        for cache, rows in zip(caches_of(b), (b.key, b.value), strict=True):
            rows, dtype = rows[: len(live)][live], cache.cells.dtype
            scales = fp8.token_scales(rows, dtype).amax(1, keepdim=True)
            cache.store(b.slot_mapping[live], fp8.quantize(rows, dtype, scales), scales)


@fault("cache-write", "shared-cache")
class SharingLayerWritesToo(Reference):
    capabilities = declares("kv_sharing")

    def update_cache(self, b):
        super().update_cache(replace(b, shares_cache=False))


@fault("cache-write", "fused-step", "unwritten-slot")
class FusedStepAttendsBeforeItWrites(Reference):
    capabilities = declares("fused_step")

    def fused_step(self, b):
        result = self.forward(b)
        self.update_cache(b)
        return result


class Rope(kvgate.Backend):
    """Sound, in the arithmetic of the query's dtype, and with no attention."""

    capabilities = declares_without_lse("rope_write", kv_dtypes=FP8)

    def halves(self, b):
        size = b.cos_sin.shape[1]
        if b.rope_style == "neox":
            return slice(size // 2), slice(size // 2, size)
        return slice(0, size, 2), slice(1, size, 2)

    def rotate(self, b, x):
        cos, sin = b.cos_sin[b.positions[: b.num_actual_tokens], None].chunk(2, -1)
        one, two = (x[: b.num_actual_tokens, :, half] for half in self.halves(b))
        turned = one * cos - two * sin, two * cos + one * sin
        one[:], two[:] = turned

    def rope_and_update_cache(self, b):
        self.rotate(b, b.query)
        self.rotate(b, b.key)
        self.update_cache(b)


@fault("rope", "rope-style")
class RopeAlwaysNeox(Rope):
    def halves(self, b):
        return super().halves(replace(b, rope_style="neox"))


@fault("rope", "wrong-rotation")
class PartnerHalfAHeadAway(Rope):
    def halves(self, b):
        half, middle = b.cos_sin.shape[1] // 2, b.query.shape[2] // 2
        neox = slice(half), slice(middle, middle + half)
        return neox if b.rope_style == "neox" else super().halves(b)


@fault("rope", "rope_write")
class CachesTheKeyBeforeItTurns(Rope):
    def rope_and_update_cache(self, b):
        self.update_cache(b)
        self.rotate(b, b.query)
        self.rotate(b, b.key)


class Copy(kvgate.Backend):
    capabilities = declares_without_lse("page_copy", kv_dtypes=FP8)

    def copy_pages(self, b, pairs):
        for cache in (b.key_cache, b.value_cache):
            words(cache)[pairs[:, 1]] = words(cache)[pairs[:, 0]]


@fault("page-copy", "wrong-copy")
class CopyLeavesTheScalesBehind(Copy):
    capabilities = declares_without_lse("page_copy", "per_token_head_scales", kv_dtypes=FP8)


class Merge(kvgate.Backend):
    capabilities = declares("merge_states")

    def merge_states(self, a, lse_a, b, lse_b):
        lse = torch.logaddexp(lse_a, lse_b)
        return (self.share(a, lse_a, lse) + self.share(b, lse_b, lse)).to(a.dtype), lse

    def share(self, x, own, lse):
        weight = (own - lse).exp().nan_to_num(0)[..., None].to(x.dtype)
        return torch.where(own[..., None] > -torch.inf, x * weight, 0)


@fault("unused-slot-leak", "nan_empty_side")
class MergeMultipliesAnEmptySideByZero(Merge):
    def share(self, x, own, lse):
        return x * (own - lse).exp().nan_to_num(0)[..., None]


@fault("extreme-logits", "wrong-merge", "high_scores", "low_scores")
class MergeExponentiatesTheLses(Merge):
    def share(self, x, own, lse):
        return torch.where(own[..., None] > -torch.inf, x * (own.exp() / lse.exp())[..., None], 0)


@fault("life-cycle", "stale-state")
class RemembersFullPages(Model):
    """Keeps each full page's keys for as long as the cache lives, though pages are used again."""

    capabilities = declares()

    def tokens(self, b, seq, start, index):
        key, value = super().tokens(b, seq, start, index)
        kept = b.key_cache.untyped_storage().__dict__.setdefault("kept", {})
        for column in range(len(index) // b.page_size):
            rows = slice(column * b.page_size, (column + 1) * b.page_size)
            page = int(b.block_table[seq, column])
            if b.slot_mapping.max() >= 0:
                key[rows] = kept.setdefault(page, key[rows].clone())
        return key, value


@fault("life-cycle", "unwritten-slot", "stale-state")
class NeverRewritesASlot(Model):
    """So a token that follows a rejected speculative token is lost."""

    capabilities = declares()

    def update_cache(self, b):
        done = b.key_cache.untyped_storage().__dict__.setdefault("done", set())
        slots = [-1 if slot in done else slot for slot in b.slot_mapping.tolist()]
        done.update(slots)
        super().update_cache(replace(b, slot_mapping=b.slot_mapping.new_tensor(slots)))
