"""The peak memory of judging one large case, over the size of its cache."""

import resource

import click
import torch

import kvgate
from kvgate.properties.checks.evaluate import evaluate
from kvgate.properties.checks.tested import BackendUnderTest


class OneHeadAtATime(kvgate.Backend):
    """Decodes, in so little memory that what is measured is the gate's."""

    capabilities = kvgate.Capabilities(kv_dtypes={"auto", "float8_e4m3fn"}, max_query_len=1)

    def forward(self, batch: kvgate.Batch) -> torch.Tensor:
        pages, keys = batch.block_table[0].long(), int(batch.seq_lens[0])
        for head in range(batch.query.shape[1]):
            key, value = (
                cache[:, :, head].float()[pages].flatten(0, 1)[:keys]
                for cache in (batch.key_cache, batch.value_cache)
            )
            scores = key @ batch.query[0, head].float() * batch.scale
            batch.output[0, head] = scores.softmax(0) @ value
        return batch.output


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@click.command(help=__doc__)
@click.option("--kv-dtype", default="auto", show_default=True)
@click.option("--inputs", default="randn", show_default=True)
def main(kv_dtype: str, inputs: str) -> None:
    tested = BackendUnderTest(OneHeadAtATime(), OneHeadAtATime.capabilities)
    case = kvgate.Case(
        property="accuracy", inputs=inputs, kv_dtype=kv_dtype, kv_heads=8, head_size=128
    )
    evaluate(tested, case)  # so that the libraries are loaded
    before, case = _peak(), case.but(seqs=[(1, 100_000)])
    status = evaluate(tested, case).status
    cache = 2 * case.elements * (1 if case.quantized else 2)
    click.echo(f"{status}: {(_peak() - before) / cache:.1f} times a cache of {cache >> 20} MiB")


if __name__ == "__main__":
    main()
