"""A server's step in buffers that outlive it, for tests that change the lengths under a plan."""

from itertools import accumulate
from typing import NamedTuple

import torch

from kvgate.kernels.addressing import Csr
from kvgate.kernels.attention import paged_attention
from kvgate.kernels.plan import plan_attention

UNTOUCHED = 7.0


class Layer(NamedTuple):
    heads: int = 2
    head_size: int = 16
    cache_dtype: torch.dtype = torch.float16
    page_size: int = 16
    window: int | None = None
    table: str | None = "dense"  # or "csr", or None for an encoder


class Step:
    """`seqs` are (queries, keys). Table entries past a sequence's end name a page of NaN."""

    def __init__(self, layer, seqs, device, most_keys=1024):
        def ints(*shape):
            return torch.zeros(shape, dtype=torch.int32, device=device)

        torch.manual_seed(0)
        self.layer, count, columns = layer, len(seqs), -(-most_keys // layer.page_size)
        tokens = sum(queries for queries, _ in seqs) + 2  # two rows of padding
        self.query = torch.randn(tokens, layer.heads, layer.head_size, device=device).half()
        slots = (1 + count * columns, layer.page_size) if layer.table else (tokens,)
        caches = torch.randn(2, *slots, 1, layer.head_size, device=device)
        if layer.table:
            caches[:, 0] = torch.nan
        self.keys, self.values = caches.to(layer.cache_dtype)
        if layer.head_size == 576:
            self.values = self.keys[..., :512]
        self.pages = 1 + torch.randperm(count * columns).view(count, columns)
        self.starts, self.lens, self.table = ints(count + 1), ints(count), ints(count, columns)
        self.csr = Csr(ints(count + 1), ints(count * columns), ints(count))
        self.output = self.query.new_empty(tokens, layer.heads, self.values.shape[-1])
        self.lse = torch.empty(tokens, layer.heads, device=device)
        self.become(seqs)

    def become(self, seqs):
        """Write another step's lengths through `.data`, which torch's version counters miss."""
        queries, keys = map(torch.tensor, zip(*seqs, strict=True))
        pages = -(-keys // self.layer.page_size)
        used = torch.arange(self.pages.shape[1]) < pages[:, None]
        for buffer, values in (
            (self.starts, torch.tensor([0, *accumulate(queries.tolist())])),
            (self.lens, keys),
            (self.table, self.pages * used),
            (self.csr.indptr, torch.tensor([0, *accumulate(pages.tolist())])),
            (self.csr.indices[: used.sum()], self.pages[used]),
            (self.csr.last_page_lens, (keys - 1) % self.layer.page_size + 1),
        ):
            buffer.data.copy_(values)

    def _table_and_lengths(self):
        kinds = {"dense": (self.table, self.lens), "csr": (self.csr, None), None: (None, None)}
        return kinds[self.layer.table]

    def _mask(self):
        return {"window": self.layer.window, "causal": self.layer.table is not None}

    def plan(self, **options):
        table, lens = self._table_and_lengths()
        given = self.query, self.keys, self.starts, table if lens is None else lens
        return plan_attention(*given, value_size=self.values.shape[-1], **self._mask(), **options)

    def attend(self, plan=None, **options):
        table, lens = self._table_and_lengths()
        given = self.query, self.keys, self.values, table, self.starts, lens
        results = {"output": self.output.fill_(UNTOUCHED), "lse": self.lse.fill_(UNTOUCHED)}
        return paged_attention(*given, plan=plan, **self._mask(), **results | options)

    def assert_right(self, but_nan=()):
        """Compare the last results with those of a fresh plan. The sequences `but_nan` are NaN."""
        output, lse = self.output.clone(), self.lse.clone()
        self.attend()
        assert self.output.isfinite().all()
        for seq in but_nan:
            rows = slice(*self.starts[seq : seq + 2].tolist())
            self.output[rows], self.lse[rows] = torch.nan, torch.nan
        torch.testing.assert_close(output, self.output, atol=2e-3, rtol=2e-3, equal_nan=True)
        torch.testing.assert_close(lse, self.lse, atol=1e-4, rtol=1e-5, equal_nan=True)
