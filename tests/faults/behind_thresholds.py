"""Faults that only a sweep, or a case aimed at the kernel's own comparisons, is likely to meet.

No case is written for any of them, and their thresholds are in no list of usual sizes.
"""

import dataclasses
import math

import torch

import kvgate
from tests.faults.in_sparse import Indexer
from tests.faults.model import Model, is_fp8

_DECODER = {"kv_dtypes": {"auto", "float8_e4m3fn"}, "features": {"window"}}


class Decoder(Model):
    capabilities = kvgate.Capabilities(**_DECODER)

    def forward(self, b):
        self.is_wrong = self.takes_the_rare_path(b)
        return super().forward(b)[0]

    def takes_the_rare_path(self, b):
        return False

    def loaded(self, b, keys):
        return max(1, keys - 1) if self.is_wrong else keys


class Sound(Decoder):
    def takes_the_rare_path(self, b):
        return b.max_seq_len > 3_000_000


class OneAlignmentOfTheWindow(Decoder):
    """A tile on the window's edge is left unmasked, for one first query's position in 128."""

    def visible(self, b, pos, index, keys):
        mask = super().visible(b, pos, index, keys)
        if not b.window or len(pos) < 16:
            return mask
        first_key = pos[:1] - b.window + 1
        is_aligned = torch.eq(first_key.remainder(128), 93)  # No comparison in Python shows this.
        return mask | (is_aligned & (index >= first_key) & (index <= pos))


class OneLengthOfAnEncoder(Model):
    """Under a window, an encoder's last key is lost for one length in 128."""

    capabilities = kvgate.Capabilities(attn_types={"decoder", "encoder_only"}, features={"window"})

    def visible(self, b, pos, index, keys):
        mask = super().visible(b, pos, index, keys)
        if b.attn_type == "decoder" or not b.window:
            return mask
        is_aligned = torch.eq(pos[-1].remainder(128), 108)  # No comparison in Python shows this.
        return mask & ~(is_aligned & (index == pos[-1]))


class OneLongFp8Prompt(Decoder):
    """The path for one long fp8 prompt drops a last page that holds one key."""

    def takes_the_rare_path(self, b):
        return is_fp8(b) and len(b.seq_lens) == 1 and b.max_query_len >= 1400

    def loaded(self, b, keys):
        return keys - (self.is_wrong and math.fmod(keys, b.page_size) == 1.0)


class SeveralExactSizes(Decoder):
    def takes_the_rare_path(self, b):
        heads, kv_heads, size = b.query.shape[1], b.key.shape[1], b.query.shape[2]
        return (heads // kv_heads, size) == (6, 112) and b.page_size == 24 and kv_heads in (5, 11)


class WorkOfTheWholeBatch(Decoder):
    def takes_the_rare_path(self, b):
        work = int(b.seq_lens.sum()) * b.key.shape[1]
        return b.max_query_len == 1 and 23_000 <= work < 23_040


class CrowdedAndLong(Decoder):
    """With more programs than processors, only a long context is split, and its last part lost."""

    def takes_the_rare_path(self, b):
        return len(b.seq_lens) * b.key.shape[1] > 264 and b.max_seq_len >= 4096

    def loaded(self, b, keys):
        return keys // 256 * 256 if self.is_wrong and keys > 256 else keys


class EqualAndLongOnOneLayer(Decoder):
    """Only equal decodes on one shape of heads, and without a window, take the path."""

    def takes_the_rare_path(self, b):
        lengths = b.seq_lens.tolist()
        if (b.query.shape[1] // b.key.shape[1], b.query.shape[2]) != (10, 48) or b.window:
            return False
        return not any(keys - lengths[0] for keys in lengths) and lengths[0] >= 6000 and lengths[1:]


class PastAGapInTheDeclaredSizes(Decoder):
    """The size that just passes the threshold is not declared."""

    capabilities = kvgate.Capabilities(head_sizes=[32, 64, 400])

    def takes_the_rare_path(self, b):
        return b.query.shape[2] > 256 and 3000 < b.max_seq_len < 3010


class SplitsOnlyWhileTheGpuHasRoom(Model):
    """It promises the same bits in any batch, but a crowded batch is summed in another order."""

    capabilities = kvgate.Capabilities(bitwise={"neighbours"})

    def forward(self, b):
        self.tile = 64 if len(b.seq_lens) > 132 else 32
        return super().forward(b)[0]


class StaleAcrossASize(Decoder):
    """A batch of the same shape reuses the last step's cap on the keys, which holds up to 750."""

    last = None

    def takes_the_rare_path(self, b):
        lengths, last = b.seq_lens.tolist(), self.last
        is_short = b.max_seq_len <= 750
        self.last = [keys + 1 for keys in lengths], is_short
        return last is not None and last[0] == lengths and last[1] and not is_short


class KeysEndWithTheQuerysTile(Model):
    """A custom mask replaces the causal one, but the loop over keys ends as it did before."""

    capabilities = kvgate.Capabilities(features={"custom_mask"})
    tile_of_queries = 128

    def sequence(self, b, seq, start, end, keys):
        self.rows = slice(start, end)
        return super().sequence(b, seq, start, end, keys)

    def visible(self, b, pos, index, keys):
        if b.custom_mask is None:
            return super().visible(b, pos, index, keys)
        tile = (pos - pos[0]).div(self.tile_of_queries, rounding_mode="floor")
        end = pos[0] + (tile + 1) * self.tile_of_queries
        return b.custom_mask[self.rows, :keys] & (index < end)


class ObeysTheMask(KeysEndWithTheQuerysTile):
    tile_of_queries = 2**20


class BinOverflows(Indexer):
    """Top-k sorts keys into coarse bins, and keeps only 3,072 candidates of the deciding bin."""

    capabilities = dataclasses.replace(Indexer.capabilities, features={"indexer_topk"})

    def indexer_topk(self, b):
        self.k = b.index_topk
        return super().indexer_topk(b)

    def ranked(self, logits):
        bins = logits.half().view(torch.int16).bitwise_right_shift(5)
        deciding = bins == bins.gather(1, logits.topk(self.k).indices[:, -1:])
        dropped = deciding & logits.isfinite() & (deciding.cumsum(1) > 3072)
        return logits.masked_fill(dropped, -3e38)
