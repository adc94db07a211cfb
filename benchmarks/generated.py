"""The planted faults as solutions of FlashInfer-Bench: what the gate and a tolerance each catch.

Each fault is narrowed to two of that project's definitions, gqa_paged_prefill_causal_h16_kv2_d128
with pages of 1 and of 64. Its check is reconstructed: randn inputs, and an element of the output or
the LSE fails if it is not finite, or off by more than 0.01 both absolutely and relatively.
"""

import copy
import math
from collections import Counter
from functools import cache

import click
import torch
from rich.table import Table
from torch import Tensor

from kvgate import Backend, Batch, Capabilities, Case, interpreter
from kvgate.adapters.loading import load
from kvgate.adapters.oracle import attend
from kvgate.bench.workloads import build
from kvgate.reports.terminal import console
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.faults.registry import every_fault

PAGES = 1, 64
LAYER = Case(dtype="bfloat16", kv_heads=2, gqa_ratio=8, head_size=128, hazards=("shuffled_pages",))
DECLARED = Capabilities(
    dtypes={LAYER.dtype},
    page_sizes=PAGES,
    kv_heads=[LAYER.kv_heads],
    gqa_ratios=[LAYER.gqa_ratio],
    head_sizes=[LAYER.head_size],
    features={"lse"},
    assumes={"dense_strides"},
)
LENGTHS = (
    ((34, 34),),
    ((1, 523), (1, 37), (1, 2011)),
    ((1, 1328), (5, 18), (129, 463)),
    ((300, 300), (700, 700)),
    tuple((1, 100 + 37 * seq) for seq in range(16)),
)
# These kinds need a write, a window or an fp8 cache, and the definitions have none.
NO_SUCH_INPUTS = ("cache-write", "padding-slot", "window", "fp8-encoding", "fp8-scale")


class Narrowed(Backend):
    capabilities = DECLARED

    def __init__(self, target: str) -> None:
        self.kernel = load(target)

    def forward(self, batch: Batch) -> object:
        return self.kernel.forward(batch)


def __getattr__(name: str) -> Backend:
    """Makes `benchmarks.generated:FAULT` a target."""
    if name.startswith("_") or name not in every_fault():
        raise AttributeError(name)
    return Narrowed(every_fault()[name].target)


@cache
def _prepared(case: Case) -> tuple[Batch, tuple[Tensor, Tensor]]:
    batch = build(case, "cpu")
    return batch, attend(batch)


def tolerance_fails(backend: Backend) -> bool:
    for case in (LAYER.but(page_size=size, seqs=seqs) for size in PAGES for seqs in LENGTHS):
        pristine, truth = _prepared(case)
        batch = copy.deepcopy(pristine)
        batch.output.zero_()
        try:
            results = backend.forward(batch)
        except Exception:
            return True
        for got, wanted, unit in zip(results, truth, (1, math.log(2)), strict=True):
            error = (got.double() - wanted).abs()
            beyond = (error > 0.01 * unit) & (error > 0.01 * wanted.abs())
            if beyond.any() or not torch.isfinite(got).all():
                return True
    return False


@click.command(help=__doc__)
@click.option("-n", "--workers", type=int)
def main(workers: int | None) -> None:
    faults = every_fault()
    faults = {name: f for name, f in faults.items() if not (f.opt_in or f.kind in NO_SUCH_INPUTS)}
    counts: dict[str, Counter[str]] = {}
    with Pool("cpu", workers) as pool:
        interpreter.enable()
        assert not tolerance_fails(Narrowed("tests.faults.sound:Online"))
        settings = Settings(fail_fast=True, effort=Effort(findings=0))
        for name, fault in faults.items():
            result = check(pool, Target(f"benchmarks.generated:{name}"), settings)
            assert result.findings or result.passed, result.error
            caught = {"kvgate": bool(result.findings)}
            caught["tolerance"] = tolerance_fails(Narrowed(fault.target))
            click.echo(f"{name} ({fault.kind}): {caught}, {result.seconds} s", err=True)
            counts.setdefault(fault.kind, Counter()).update(caught | {"faults": True})
    table = Table("kind", "faults", "kvgate", "tolerance", box=None)
    for kind, count in (*sorted(counts.items()), ("all", sum(counts.values(), Counter()))):
        table.add_row(kind, *(str(int(count[x])) for x in ("faults", "kvgate", "tolerance")))
    console().print(table)


if __name__ == "__main__":
    main()
