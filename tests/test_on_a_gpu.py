"""What only a GPU shows: a race on a busy device, and what compute-sanitizer finds."""

import shutil

import pytest
import torch

from kvgate import Capabilities, Case
from kvgate.adapters.oracle import Reference
from kvgate.properties.checks.evaluate import evaluate
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.spec import casefile
from tests import helpers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class WaitsAFixedTime(Reference):
    """It needs another stream's result, and waits little longer than that takes alone."""

    def __init__(self):
        self.stream, self.memory = torch.cuda.Stream(), torch.zeros(2**27, device="cuda")
        self.done, self.seen = torch.zeros(2, 1, device="cuda")
        torch.cuda._sleep(1)
        self.seen.copy_(self.done.zero_().fill_(1))
        work, sleep = (self.milliseconds(x) for x in (self.work, lambda: torch.cuda._sleep(10**7)))
        self.cycles = int(1.3 * 10**7 * work / sleep)

    def work(self):
        for _ in range(8):
            self.memory.cos_()

    def milliseconds(self, function):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(3):
            start.record()
            function()
            end.record()
            end.synchronize()
        return start.elapsed_time(end)

    def forward(self, batch):
        with torch.cuda.stream(self.stream):
            self.done.zero_()
            self.work()
            self.done.fill_(1)
        torch.cuda._sleep(self.cycles)
        self.seen.copy_(self.done)
        output, lse = super().forward(batch)
        return output.mul_(self.seen), lse


def test_a_race_shows_on_a_busy_device():
    backend, case = WaitsAFixedTime(), Case(seqs=[(1, 40)])
    tested = BackendUnderTest(backend, backend.capabilities, "cuda:0")
    assert evaluate(tested, case).status == "passed"
    (failure,) = evaluate(tested, case.but(property="serving_sizes")).failures
    assert failure.message.startswith("on a busy GPU")


class ReadsPastItsScratch(Reference):
    capabilities = Capabilities(features={"lse"})

    def forward(self, batch):
        from tests.runner.triton_kernels import read_and_discard

        read_and_discard[(1,)](batch.query.new_zeros(16), batch.max_seq_len)
        return super().forward(batch)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")
def test_the_sanitizer_finds_a_read_that_changes_no_output(tmp_path):
    paths = [tmp_path / "inside.json", tmp_path / "outside.json"]
    for path, keys in zip(paths, (9, 40), strict=True):
        path.write_text(casefile.dumps(Case(seqs=[(1, keys)])))
    target = f"{__name__}:ReadsPastItsScratch"
    done = helpers.kvgate("replay", target, *paths, "--sanitize", "memcheck", cwd=tmp_path)
    print(done.stdout, done.stderr)
    result = helpers.result_in(tmp_path)
    (finding,) = result["findings"]
    assert (result["cases"], finding["failure"]["code"]) == (2, "out-of-bounds")
    assert finding["failure"]["location"].startswith("triton_kernels.py:")
    assert "--sanitize memcheck" in done.stdout
