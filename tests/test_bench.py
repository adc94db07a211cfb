"""The parts of the benchmark that need no GPU."""

import pytest

from kvgate import Precision
from kvgate.adapters.oracle import Reference
from kvgate.bench import verify, workloads
from kvgate.core.errors import CannotRun
from kvgate.core.timings import Benchmark, Time, Workload
from kvgate.models import table
from kvgate.reports import bench
from tests.helpers import kvgate


def small(name):
    case = workloads.named([name])[name].but(seqs=((150, 150),), kv_heads=1, gqa_ratio=2)
    return case, workloads.build(case, "cpu")


@pytest.mark.parametrize(
    "name", ["decode-fp8", "window", "encoder", "sparse/16", "tuned/gpt-oss-120b-decode"]
)
@pytest.mark.parametrize("spoil", [lambda out: out[1, 0].neg_(), lambda out: out.mul_(1.02)])
def test_a_wrong_output_is_never_timed_as_right(name, spoil):
    case, batch = small(name)
    check = verify.AttentionCheck(case, batch)
    Reference().forward(batch)
    assert check.problem(Precision()) is None
    spoil(batch.output)
    assert check.problem(Precision())


@pytest.mark.parametrize("operation", ["write", "rope_write"])
def test_a_wrong_write_is_never_timed_as_right(operation):
    class Idle(Reference):
        update_cache = rope_and_update_cache = staticmethod(lambda batch: None)

    class Stray(Reference):
        def update_cache(self, batch):
            super().update_cache(batch)
            batch.value_cache[batch.block_table[0, -1]] = 1

    name = next(name for name, x in workloads.WRITES.items() if x.property == operation)
    assert verify.write_problem(operation, Reference(), small(name)[1]) is None
    for wrong in (Idle(), Stray()):
        assert verify.write_problem(operation, wrong, small(name)[1])


def test_the_floor_counts_only_visible_keys():
    assert (
        workloads.least_work(workloads.ATTENTION["prefill"])[1] == 4 * 32 * 128 * 8192 * 8193 // 2
    )
    assert workloads.least_work(workloads.ATTENTION["window"])[0] == 4 * 128 * (128 * 8 + 64) * 64


def test_the_mean_leaves_out_wrong_rows_and_says_so(capsys):
    rows = [
        Workload(name, True, 1.0, {"triton": Time(2.0, "", wrong), "fa3": Time(theirs, "", None)})
        for name, theirs, wrong in (("a", 2.0, None), ("b", 8.0, None), ("c", 99.0, "a row is off"))
    ]
    limits = dict.fromkeys(("read", "copy", "matmul"), 1e12)
    bench.show(Benchmark(target="triton", device="GPU", limits=limits, workloads=rows, missing={}))
    printed = capsys.readouterr().out
    assert "over 2 attention workloads: 2.00x fa3" in printed
    assert "WRONG  triton on c: a row is off" in printed


def test_each_group_has_its_own_mean_and_worst_row_against_the_fastest_peer(capsys):
    def row(name, **times):
        return Workload(name, True, 1.0, {who: Time(x, "", None) for who, x in times.items()})

    rows = [
        row("decode", triton=1.0, fa3=9.0),
        row("mla/a", triton=2.0, fa3=8.0, flashmla=16.0),
        row("mla/b", triton=2.0, fa3=32.0, flashmla=2.0),
    ]
    limits = dict.fromkeys(("read", "copy", "matmul"), 1e12)
    bench.show(Benchmark(target="triton", device="GPU", limits=limits, workloads=rows, missing={}))
    printed = capsys.readouterr().out
    assert "over 1 attention workloads: 9.00x fa3" in printed
    assert "over 2 mla workloads: 2.00x the fastest peer; worst mla/b, 1.00x" in printed


def test_the_two_halves_share_no_layer_and_hold_every_one_that_fa3_runs():
    def layers(cases):
        names = "heads", "kv_heads", "head_size", "value_size", "window", "softcap", "attn_type"
        return {tuple(getattr(case, name) for name in names) for case in cases}

    tuned, held_out = (layers(workloads.named([half]).values()) for half in ("tuned", "held-out"))
    assert not tuned & held_out
    left_out = layers(each.layer for each in table.layers()) - tuned - held_out
    bloom, gemma_4 = (16, 16, 64), (16, 2, 512)
    assert {layer[:3] for layer in left_out} == {bloom, gemma_4}


def test_an_unknown_workload_is_refused_with_the_nearest():
    with pytest.raises(CannotRun, match="held-out"):
        workloads.named(["heldout"])


def test_the_interpreter_is_never_timed(tmp_path):
    run = kvgate("bench", "--device", "cpu", cwd=tmp_path)
    assert (run.returncode, "needs a GPU" in run.stderr) == (2, True)
