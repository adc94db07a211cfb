"""Time `assert_close` on a server's step: 8,192 queries on 32,768 keys, in a pool of many GiB."""

import time

import click
import torch

import kvgate
from kvgate.kernels.attention import paged_attention

_QUERIES, _KEYS, _PAGE, _HEADS, _KV_HEADS, _SIZE = 8192, 32768, 16, 32, 8, 128


@click.command(help=__doc__)
@click.option("--gibibytes", default=32, show_default=True, help="Of both caches together.")
def main(gibibytes: int) -> None:
    pages = (gibibytes << 30) // (4 * _PAGE * _KV_HEADS * _SIZE)
    with torch.device("cuda"):
        keys, values = torch.randn(2, pages, _PAGE, _KV_HEADS, _SIZE, dtype=torch.bfloat16)
        step = {
            "query": torch.randn(_QUERIES, _HEADS, _SIZE, dtype=torch.bfloat16),
            "key_cache": keys,
            "value_cache": values,
            "block_table": torch.randperm(pages, dtype=torch.int32)[None, : _KEYS // _PAGE],
            "query_start_loc": torch.tensor([0, _QUERIES], dtype=torch.int32),
            "seq_lens": torch.tensor([_KEYS], dtype=torch.int32),
        }
    # With this window the last query misses as many as 256 keys.
    for name, window in (("right", None), ("a tile dropped", _KEYS - 256)):
        output = paged_attention(**step, max_query_len=_QUERIES, window=window)
        torch.cuda.reset_peak_memory_stats()
        before, start, report = torch.cuda.memory_allocated(), time.monotonic(), "passed"
        try:
            kvgate.assert_close(output, **step)
        except kvgate.Mismatch as mismatch:
            report = str(mismatch)
        extra = (torch.cuda.max_memory_allocated() - before) / 2**30
        click.echo(f"{name}: {time.monotonic() - start:.1f} s, {extra:.2f} GiB more; {report}")


if __name__ == "__main__":
    main()
