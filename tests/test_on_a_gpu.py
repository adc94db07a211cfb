"""What only a GPU shows: a race on a busy device, and what compute-sanitizer finds."""

import shutil
import subprocess

import pytest
import torch

from kvgate import Capabilities, Case
from kvgate.adapters.loading import load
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


class OnAnotherStream(Reference):
    """It has no sync with the host, which would hide the order of the streams."""

    waits_before = waits_after = True

    def __init__(self):
        self.stream = torch.cuda.Stream()

    def update_cache(self, batch):
        slots = batch.slot_mapping
        for rows, cache in ((batch.key, batch.key_cache), (batch.value, batch.value_cache)):
            cache.flatten(0, 1).index_copy_(0, slots, rows)
        self.written = torch.cuda.current_stream().record_event()

    def forward(self, batch):
        if self.waits_before:
            self.stream.wait_event(self.written)
        with torch.cuda.stream(self.stream):
            k, v = (
                x.index_select(0, batch.block_table[0]).flatten(0, 1)[: batch.max_seq_len, 0]
                for x in (batch.key_cache, batch.value_cache)
            )
            scores = (batch.query.float() * k.float()).sum(-1) * batch.scale
            output = (scores.softmax(-1)[..., None] * v.float()).sum(1)
            if self.waits_before:
                torch.cuda._sleep(10**6)
            batch.output.copy_(output[:, None])
            lse = scores.logsumexp(-1, keepdim=True)
        if self.waits_after:
            torch.cuda.current_stream().wait_stream(self.stream)
        return batch.output, lse


@pytest.mark.parametrize("skipped", [None, "waits_before", "waits_after"])
def test_work_on_another_stream_must_be_waited_for_at_both_ends(skipped):
    backend = OnAnotherStream()
    case = Case(property="new_values", inputs="randn", seqs=[(1, 40)])
    tested = BackendUnderTest(backend, backend.capabilities, "cuda:0")
    assert evaluate(tested, case).status == "passed"
    if skipped:
        setattr(backend, skipped, False)
        assert evaluate(tested, case).status == "failed"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_a_cuda_library_is_gated_through_the_header(tmp_path):
    flags = ["-arch=native", "-shared", "-Xcompiler", "-fPIC", f"-I{helpers.ROOT / 'kvgate'}"]
    case = Case(dtype="bfloat16", head_size=64, seqs=[(2, 40), (1, 3)])
    huge = case.but(property="addressing", hazards=["huge_pool"])
    statuses = []
    for name in ("SOUND", "BUGGY"):
        source, library = helpers.ROOT / "examples/port.cu", tmp_path / f"{name}.so"
        subprocess.run(["nvcc", *flags, f"-D{name}", source, "-o", library], check=True)
        backend = load(str(library))
        tested = BackendUnderTest(backend, backend.capabilities, "cuda:0")
        statuses += [evaluate(tested, x).status for x in (case, case.but(property="reuse"), huge)]
    assert statuses == ["passed"] * 5 + ["failed"]


def test_jax_gets_its_arrays_on_the_gpu(tmp_path):
    pytest.importorskip("jax")
    case = Case(dtype="bfloat16", inputs="randn", seqs=[(1, 40), (1, 3)], padding=1)
    fp8 = case.but(kv_dtype="float8_e4m3fn", k_scale=0.3, v_scale=0.037)
    paths = [tmp_path / f"{number}.json" for number in range(3)]
    for path, each in zip(paths, (case, fp8, case.but(property="new_values")), strict=True):
        path.write_text(casefile.dumps(each))
    target = f"{helpers.ROOT}/examples/jax_kernel.py:Paged"
    done = helpers.kvgate("replay", target, *paths, "--device", "cuda", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
