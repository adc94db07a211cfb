"""Count the false alarms of `assert_close`: sound kernels, on numbers that round in step."""

import itertools
import random
import sys
import warnings
from collections import Counter

import click
import torch

from kvgate import Case, Precision
from kvgate.properties.ops.attention.inputs.arguments import batch_from
from kvgate.properties.ops.attention.inputs.given import case_of, problem_of
from kvgate.properties.ops.attention.judge.judge import judge
from tests.faults.correlated import FAMILIES, call, step
from tests.faults.sound import SOUND, FusedStep


def _drawn(seed: int) -> Case:
    pick = random.Random(seed).choice
    keys = pick([3, 17, 64, 300, 2000, 8000])
    fp8 = {"kv_dtype": "fp8_e4m3", "k_scale": pick([0.3, 1.0]), "v_scale": pick([0.037, 1.7])}
    return step(
        dtype=pick(["float16", "bfloat16", "bfloat16", "float32"]),
        head_size=pick([8, 32, 64, 80, 128]),
        seqs=[(min(keys, pick([1, 1, 3, 24])), keys)],
        seed=seed,
        **pick([{}, {}, fp8]),
        **pick([{}, {}, {}, {"softcap": 30.0}, {"window": 100}, {"alibi": True}, {"sinks": True}]),
    )


@click.command(help=__doc__)
@click.option("--rounds", default=20, show_default=True, help="Of each kernel on each family.")
@click.option("--first-seed", default=0, show_default=True)
def main(rounds: int, first_seed: int) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    kernels = [kernel for kernel in SOUND if kernel is not FusedStep]  # it reads unquantised keys
    steps = [*itertools.product(range(rounds), kernels, FAMILIES)]
    counts, margins = Counter[str](), Counter[str]()
    for seed, (_, kernel, family) in enumerate(steps, first_seed):
        case = _drawn(seed)
        case = case.without(case.features - {*kernel.capabilities.features})
        output, lse, fields = call(kernel(), case, family)
        batch = batch_from(output, fields)
        result = judge(problem_of(batch, case_of(batch)), output, Precision(), lse)
        counts["alarms"] += bool(result.failures)
        counts["inconclusive"] += not result.conclusive
        margins |= Counter(result.margins)
        for failure in result.failures:
            click.echo(f"ALARM {kernel.__name__}, {family.__name__}, {case}: {failure.message}")
    click.echo(f"{len(steps):,} steps: {dict(counts)}. Worst error over limit, by test:")
    click.echo(", ".join(f"{name} {margin:.2f}" for name, margin in sorted(margins.items())))
    sys.exit(counts["alarms"] > 0)


if __name__ == "__main__":
    main()
