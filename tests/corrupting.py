"""The oracle as a backend, with one row of one operation's result spoilt in a general way.

Nothing here knows how the judge works. A corruption counts if it moves its row by a third.
"""

import random

import torch

from kvgate.adapters.oracle import Reference
from kvgate.properties.ops.attention.inputs.given import caches_of
from kvgate.reference.cache import bits

# Each takes the right row, another row of the same result, and what an earlier call left there.
CORRUPTIONS = {
    "zeroed": lambda row, other, earlier: torch.zeros_like(row),
    "scaled": lambda row, other, earlier: row * 1.5,
    "swapped": lambda row, other, earlier: other,
    "stale": lambda row, other, earlier: earlier,  # in a cache, that is a lost write
}
# The property that calls each method.
OPERATIONS = {
    "forward": "accuracy",
    "fused_step": "fused_step",
    "update_cache": "write",
    "rope_and_update_cache": "rope_write",
    "copy_pages": "page_copy",
    "merge_states": "merge_states",
    "merge_ranks": "merge_ranks",
    "indexer_logits": "indexer_logits",
    "indexer_topk": "indexer_topk",
    "compress": "compress",
}


class Corrupting(Reference):
    """`spoilt` says whether any call so far gave a result that is really wrong."""

    def __init__(self, method, corruption, seed=0):
        self.method, self.corruption, self.seed, self.spoilt = method, corruption, seed, False

    def pick(self, count):
        return random.Random(self.seed).randrange(count)

    def changed(self, row, other):
        earlier = torch.randn(row.shape, generator=torch.Generator().manual_seed(self.seed))
        earlier = earlier.to(row.device) * row.square().mean().sqrt()
        return CORRUPTIONS[self.corruption](row, other, earlier)

    def spoil(self, method, result, places):
        """Corrupt one of these rows of a tensor. Each place is an index into it."""
        if method != self.method or not places:
            return
        at = self.pick(len(places))
        row, other = result[places[at]].double(), result[places[at - 1]].double()
        if other.shape != row.shape:
            other = row.flip(0)
        limit = torch.finfo(result.dtype)
        wrong = self.changed(row, other).clamp(limit.min, limit.max).float().to(result.dtype)
        if (wrong.double() - row).norm() > row.norm() / 3 > limit.tiny:
            result[places[at]], self.spoilt = wrong, True

    def spoil_heads(self, method, returned, tokens):
        heads = range(returned[0].shape[1])
        self.spoil(method, returned[0], [(t, h) for t in range(tokens) for h in heads])
        return returned

    def spoil_cache(self, method, batch, slots, write):
        """Run a write, and then corrupt one of the slots that it filled."""
        cache = caches_of(batch)[0 if batch.latent else self.seed % 2]
        if method != self.method or not len(slots):
            return write()
        at = self.pick(len(slots))
        slot, other = slots[at][None], slots[at - 1][None]
        before = cache.stored(slot), cache.scales(slot)
        write()
        right = cache.read(slot)
        if self.corruption == "stale":
            cache.store(slot, *before)
        else:
            wrong = self.changed(right, cache.read(other)).nan_to_num(0)
            cache.write(slot, wrong.float())
        self.spoilt |= bool((cache.read(slot) - right).norm() > right.norm() / 3)

    def forward(self, batch):
        return self.spoil_heads("forward", super().forward(batch), batch.num_actual_tokens)

    def fused_step(self, batch):
        return self.spoil_heads("fused_step", super().fused_step(batch), batch.num_actual_tokens)

    def update_cache(self, batch):
        if batch.key is None or batch.shares_cache or not batch.key_cache.numel():
            return
        slots, write = batch.slot_mapping[batch.slot_mapping >= 0], super().update_cache
        self.spoil_cache("update_cache", batch, slots, lambda: write(batch))

    def rope_and_update_cache(self, batch):
        super().rope_and_update_cache(batch)
        self.spoil_heads("rope_and_update_cache", [batch.query], batch.num_actual_tokens)

    def copy_pages(self, batch, pairs):
        offsets, copy = torch.arange(batch.page_size), super().copy_pages
        slots = (pairs[:, 1:] * batch.page_size + offsets).flatten()
        self.spoil_cache("copy_pages", batch, slots, lambda: copy(batch, pairs))

    # A merge is not told which rows are padding, so only its first token is spoilt.
    def merge_states(self, *states):
        return self.spoil_heads("merge_states", super().merge_states(*states), 1)

    def merge_ranks(self, *states):
        return self.spoil_heads("merge_ranks", super().merge_ranks(*states), 1)

    def indexer_logits(self, batch):
        logits = super().indexer_logits(batch)
        seen = [(t, slice(int(row.isfinite().sum()))) for t, row in enumerate(logits)]
        self.spoil("indexer_logits", logits, seen)
        return logits

    def indexer_topk(self, batch):
        """The keys are chosen rightly, but from a row of logits that was spoilt."""
        logits, chosen = self.indexer_logits(batch), super().indexer_topk(batch)
        if self.method != "indexer_topk":
            return chosen
        k, seen = batch.index_topk, logits.isfinite().sum(1)
        with_a_choice = (seen > k).nonzero()[:, 0]
        token = with_a_choice[self.pick(len(with_a_choice))]
        row = logits[token, : seen[token]].double()
        if self.corruption == "scaled":  # which changes no choice, so the positions are scaled
            wrong = (chosen[token] * 1.5).long().clamp(max=len(row) - 1)
        else:
            wrong = self.changed(row, row.flip(0)).argsort(descending=True, stable=True)[:k]
        if row[chosen[token].long()].sum() - row[wrong].sum() > 0.01 * row.abs().max():
            chosen[token], self.spoilt = wrong.to(chosen.dtype), True
        return chosen

    def compress(self, batch):
        entries = super().compress(batch)
        self.spoil("compress", entries, bits(entries).any(1).nonzero()[:, 0].tolist())
        return entries
