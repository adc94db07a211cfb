"""Count the planted faults that the README's `@given` test catches in Hypothesis's 100 examples.

Faults in offsets past 2^31 are left out. They can crash the test's process, so `cases` draws
such offsets only on request.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import click
import hypothesis
import torch

import kvgate
from kvgate import interpreter
from kvgate.adapters.loading import load
from tests.faults.registry import every_fault


class Caught(BaseException):
    """Ends a test at its first failure. Hypothesis would go on to shrink an ordinary exception."""


def is_caught(target: str, seed: int) -> bool:
    torch.set_num_threads(1)
    interpreter.enable()
    backend = load(target)

    @hypothesis.seed(seed)
    @hypothesis.settings(database=None, phases=["generate", "target"])
    @hypothesis.given(kvgate.strategies.cases(backend, device="cpu"))
    def test(case: kvgate.Case) -> None:
        try:
            kvgate.check_case(backend, case, device="cpu")
        except kvgate.Mismatch:
            raise Caught from None

    try:
        test()
    except Caught:
        return True
    return False


@click.command(help=__doc__)
@click.option("--seeds", default=3, show_default=True)
@click.option("--first-seed", default=0)
@click.argument("names", nargs=-1)
def main(seeds: int, first_seed: int, names: tuple[str, ...]) -> None:
    targets = {
        name: fault.target
        for name, fault in every_fault().items()
        if "huge_pool" not in fault.causes and (not names or name in names)
    }
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for seed in range(first_seed, first_seed + seeds):
            caught = pool.map(is_caught, targets.values(), [seed] * len(targets))
            missed = [name for name, found in zip(targets, caught, strict=True) if not found]
            click.echo(f"seed {seed}: {len(targets) - len(missed)} of {len(targets)} caught")
            click.echo(f"  missed: {', '.join(missed) or 'none'}")


if __name__ == "__main__":
    main()
