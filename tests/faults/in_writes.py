"""Faults of the cache write."""

import kvgate
from tests.faults.in_memory import OVERFLOW
from tests.faults.model import EVERYTHING, Model, words
from tests.faults.registry import fault


@fault("padding-slot", "negative-slot")
class MinusOneWrapsAround(Model):
    def live(self, slots):
        return slots >= -1


@fault("padding-slot", "skipped_slots", "unwritten-slot")
class StopsAtTheFirstMinusOne(Model):
    def live(self, slots):
        return (slots >= 0).cummin(0).values


@fault("padding-slot", "unwritten-slot")
class SlotZeroTakenForPadding(Model):
    def live(self, slots):
        return slots > 0


@fault("padding-slot", "short_slot_mapping")
class SlotsCountedFromKey(Model):
    def write(self, b, rows, cache, scale):
        slots = b.slot_mapping.as_strided((len(rows),), (1,))
        super().write(type(b)(**vars(b) | {"slot_mapping": slots}), rows, cache, scale)


@fault("fp8-encoding", "kv-scale-inverted")
class MultipliesByTheScale(Model):
    def encode(self, x, dtype, scale):
        return super().encode(x, dtype, 1 / scale)


@fault("fp8-encoding", "fp8-saturation")
class NoClamp(Model):
    def encode(self, x, dtype, scale):
        return (x / scale).to(dtype)


@fault("fp8-encoding", "fp8-underflow")
class NegativeUnderflowBecomesNan(Model):
    def encode(self, x, dtype, scale):
        codes = words(super().encode(x, dtype, scale))
        return codes.masked_fill((codes == 0) & (x < 0), 0x80).view(dtype)


@fault("fp8-encoding", "rounding")
class TiesAwayFromZero(Model):
    def encode(self, x, dtype, scale):
        return super().encode(x * (1 + 2**-22), dtype, scale)


@fault("fp8-encoding", "rounding")
class RoundsThroughBfloat16(Model):
    def encode(self, x, dtype, scale):
        return super().encode((x / scale).bfloat16().float(), dtype, 1.0)


@fault("fp8-scale", "kv-scales-swapped")
class ValuesWrittenWithTheKeyScale(Model):
    def write(self, b, rows, cache, scale):
        super().write(b, rows, cache, b.k_scale)


@fault("index-overflow", *OVERFLOW)
class WriteOffsetIn32Bits(Model):
    def scatter(self, b, cache, page, offset, codes):
        wrapped = (page * cache.stride(0)) % 2**31 // cache.stride(0)
        super().scatter(b, cache, wrapped, offset, codes)


@fault("strides", "head_gaps", "head_major_rows")
class SourceHeadsAssumedAdjacent(Model):
    def source(self, rows):
        return rows.as_strided(rows.shape, (rows.stride(0), rows.shape[2], 1))


@fault("strides", "head_major_cache", "padded_cache", "uneven_kv")
class CacheRowsAssumedDense(Model):
    def scatter(self, b, cache, page, offset, codes):
        _, _, heads, size = cache.shape
        dense = cache.as_strided(cache.shape, (cache.stride(0), heads * size, size, 1))
        super().scatter(b, dense, page, offset, codes)


@fault("page-geometry", "unwritten-slot")
class OddLargePagesNotWritten(Model):
    def scatter(self, b, cache, page, offset, codes):
        if b.page_size <= 1024 or cache is b.key_cache:
            super().scatter(b, cache, page, offset, codes)


@fault("head-geometry", "unwritten-slot")
class OnlyTheFirstTileOfARow(Model):
    def scatter(self, b, cache, page, offset, codes):
        heads = 2048 // cache.shape[3]
        super().scatter(b, cache[:, :, :heads], page, offset, codes[:, :heads])


@fault("cache-write", "stray-write")
class ClearsEachNewPage(Model):
    def scatter(self, b, cache, page, offset, codes):
        words(cache)[page[offset == 0]] = 0
        super().scatter(b, cache, page, offset, codes)


@fault("cache-write", "raised")
class NoEncoderGuard(Model):
    def update_cache(self, b):
        if b.key is not None:
            self.write(b, b.key, b.key_cache, b.k_scale)
            self.write(b, b.value, b.value_cache, b.v_scale)


@fault("cache-write", "modified-input")
class ScalesTheKeyInPlace(Model):
    def write(self, b, rows, cache, scale):
        super().write(b, rows, cache, scale)
        if cache.element_size() == 1:
            rows.div_(scale)


@fault("cache-write", "unwritten-slot")
class FusedStepForgetsToWrite(Model):
    capabilities = kvgate.Capabilities(**EVERYTHING, forward_writes_cache=True)
    update_cache = kvgate.Backend.update_cache

    def forward(self, b):
        if b.max_query_len > 1:
            Model.update_cache(self, b)
        return super().forward(b)
