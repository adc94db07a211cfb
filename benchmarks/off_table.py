"""Time kvgate's kernels beside FlashAttention 3 on random serving shapes, to look for cliffs."""

import random
import sys

import click

from kvgate.bench import run
from kvgate.properties.ops.attention.case import Case
from kvgate.reports import bench


def shape(chance: random.Random) -> tuple[str, Case]:
    def context(typical: int) -> int:
        return min(32768, 16 + int(typical * chance.lognormvariate(0, 0.8)))

    def decodes(queries: int) -> list[tuple[int, int]]:
        typical = chance.choice((500, 2000, 6000))
        return [(queries, context(typical)) for _ in range(chance.choice((4, 16, 48, 96)))]

    def prefills() -> list[tuple[int, int]]:
        chunks = [min(4096, context(700)) for _ in range(chance.randint(1, 5))]
        return [(q, q + chance.choice((0, context(2000)))) for q in chunks]

    kind = chance.choice(("decode", "decode", "speculative", "prefill", "mixed"))
    seqs = (
        [] if kind == "prefill" else decodes(chance.randint(2, 6) if kind == "speculative" else 1)
    )
    seqs += prefills() if kind in ("prefill", "mixed") else []
    ratio = chance.randint(1, 16)
    case = Case(
        property="accuracy",
        inputs="randn",
        dtype=chance.choice(("bfloat16", "float16")),
        kv_heads=chance.choice([n for n in (1, 2, 4, 8) if n * ratio <= 64]),
        gqa_ratio=ratio,
        head_size=chance.choice((64, 80, 96, 128, 128, 192, 256)),
        page_size=chance.choice((1, 7, 16, 17, 32, 48, 100, 256, 544)),
        seqs=tuple(seqs),
        hazards=("shuffled_pages",),
    )
    heads = f"{case.heads}:{case.kv_heads}:{case.head_size}"  # a slash would name a group of rows
    return f"{kind} x{len(seqs)} {heads} p{case.page_size}", case


@click.command(help=__doc__)
@click.option("--shapes", default=30, show_default=True)
@click.option("--seed", default=1, show_default=True, help="The kernels were tuned on 0.")
@click.option("--source", help="The folder that holds vllm/.")
def main(shapes: int, seed: int, source: str | None) -> None:
    chance = random.Random(seed)
    drawn = (shape(chance) for _ in range(shapes))
    cases = {f"{number} {name}": case for number, (name, case) in enumerate(drawn, 1)}
    run.compile_ahead(cases, source, [])
    result = run.run("triton", source, cases, lambda name: click.echo(name, err=True), ["fa3"])
    bench.show(result)
    sys.exit(any(row.times["triton"].wrong for row in result.workloads))


if __name__ == "__main__":
    main()
