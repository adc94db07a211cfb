"""Judge what a call left in the slots that it was told to write."""

import torch
from torch import Tensor

from kvgate.core.verdict import Failure
from kvgate.core.vocabulary import UNCACHED
from kvgate.properties.formats.codec import Coded, Write
from kvgate.properties.formats.lookup import codec_for
from kvgate.properties.judge.judgement import UNTOUCHED, Judgement, evidence
from kvgate.reference.cache import bits
from kvgate.reference.layouts import PARTS, Part

from ..batch import Batch
from ..inputs.given import cache_in


class Writes:
    """The slots that a batch names. Create this just before each call that writes them."""

    def __init__(self, b: Batch, rotates: bool = False) -> None:
        """With `rotates`, the call applies RoPE to the key in place, and must cache that result."""
        self._batch, self._rotates = b, rotates
        has_rows = b.key is not None and b.attn_type not in UNCACHED
        parts = (PARTS[:1] if b.latent else PARTS) if has_rows else ()
        mapping = b.slot_mapping.to(b.key_cache.device)
        self.rows = ((mapping >= 0) & (not b.shares_cache)).nonzero()[:, 0]
        self.slots, self.caches, self.codecs = mapping[self.rows], {}, {}
        for part in parts:
            channels, scale = getattr(b, part).shape[-1], b.k_scale if part == "key" else b.v_scale
            self.caches[part] = cache_in(b, part, channels)
            self.codecs[part] = codec_for(b.key_cache.dtype, b.row_format, scale, channels)
        self._new, self._previous = self._new_rows(), self._read()
        self.made: dict[Part, Write] = {}
        self.held: dict[Part, Coded] = {}  # the written rows, with any wrong codes corrected

    def lift(self) -> None:
        """Take the written rows out of the cache, so that any remaining change is a stray write."""
        self._take()
        self._put(self._previous)

    def judge(self) -> Judgement:
        """Judge the rows that `lift` took out, and put the corrected rows into the cache."""
        result = self._compare()
        self._put(self.held)
        if self._batch.shares_cache:  # Any change at all is then a stray write.
            one = torch.ones(1, dtype=torch.bool)
            result.include(evidence("writing to another layer's cache", one, ~one, [1]))
            return result
        changed = torch.zeros(len(self.rows), dtype=torch.bool)
        for part, held in self.held.items():
            changed |= (bits(held.codes) != bits(self._previous[part].codes)).flatten(1).any(1)
        result.include(evidence(UNTOUCHED, changed, ~changed, [len(changed)]))
        return result

    def first_fault(self) -> Failure | None:
        """Return the first wrong write of a call that someone else has already made."""
        for part, rows in self._new.items():
            if not rows.isfinite().all():
                raise ValueError(f"{part} holds NaN or infinity, so the step has no right answer")
        self._take()
        return next(iter(self._compare().failures), None)

    def _take(self) -> None:
        new = self._new_rows() if self._rotates else self._new
        for part, stored in self._read().items():
            other = self.codecs.get("key" if part == "value" else "value", self.codecs[part])
            where = self.rows, self.slots, self.caches[part].page_size
            # A rotated key may be quantised straight from fp32, without a rounding to its dtype.
            is_unrounded = self._rotates and stored.codes.element_size() == 1
            slack = torch.finfo(new[part].dtype).eps / 2 if is_unrounded else 0.0
            previous = self._previous[part]
            self.made[part] = Write(part, new[part], stored, previous, *where, other.fixed, slack)

    def _compare(self) -> Judgement:
        result = Judgement()
        for part, write in self.made.items():
            fault, self.held[part] = self.codecs[part].judge(write)
            if fault:
                result.failures.append(Failure("wrong-write", fault))
        return result

    def _new_rows(self) -> dict[Part, Tensor]:
        return {part: getattr(self._batch, part)[self.rows] for part in self.caches}

    def _read(self) -> dict[Part, Coded]:
        found = {}
        for part, cache in self.caches.items():
            codec = self.codecs[part]
            scales = cache.scales(self.slots) if codec.per_token else codec.fixed
            found[part] = Coded(cache.stored(self.slots), scales)
        return found

    def _put(self, rows: dict[Part, Coded]) -> None:
        for part, coded in rows.items():
            self.caches[part].store(self.slots, *coded)
