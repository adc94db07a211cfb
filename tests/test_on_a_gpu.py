"""What only a GPU shows: races, graphs, repeated launches, and what compute-sanitizer finds."""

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
    assert "triton_kernels.py:" in finding["failure"]["location"]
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


FP8 = {"cache_dtype": torch.float8_e4m3fn}
DECODES = [(1, 4000), (1, 127), (1, 15), (0, 0)]
MIXED = [(1, 4000), (300, 500), (1, 15), (0, 0)]
# The kernel that each step reaches on Hopper, its layer, its sequences and its `max_query_len`.
PLANNED_STEPS = {
    "portable": ("attend", {"head_size": 128}, DECODES, 1),
    "short-window": ("attend", {"head_size": 64, "window": 100}, DECODES, 1),
    "csr": ("attend", {"head_size": 128, "table": "csr"}, MIXED, 300),
    "prefill": ("attend_hopper", {"head_size": 128}, MIXED, 300),
    "prefill-window": ("attend_hopper", {"head_size": 128, "window": 2000}, MIXED, 300),
    "three-groups": ("attend_hopper", {"head_size": 64}, MIXED, 1024),
    "gathered": ("attend_hopper", {"head_size": 128, "page_size": 7}, MIXED, 300),
    "encoder": ("attend_hopper", {"head_size": 128, "table": None}, MIXED, 300),
    "prefill-fp8": ("attend_hopper", {"head_size": 128, **FP8}, MIXED, 300),
    "decoded-copy": ("decode_pages", {"head_size": 128, "heads": 32, **FP8}, MIXED, 300),
    "narrow": ("attend_narrow", {"head_size": 128, **FP8}, DECODES, 1),
    "narrow-mla": ("attend_narrow", {"head_size": 576, **FP8}, DECODES, 1),
    "mla": ("attend_latent", {"head_size": 576}, DECODES, 1),
    "mla-gathered": ("attend_latent", {"head_size": 576, "heads": 32, **FP8}, DECODES, 1),
}


def planned_step(name):
    from tests.kernels.steps import Layer, Step

    _, layer, seqs, longest = PLANNED_STEPS[name]
    step = Step(Layer(**{"heads": 8} | layer), seqs, "cuda", most_keys=4608)
    return step, step.plan(max_query_len=longest)


@pytest.mark.parametrize("name", PLANNED_STEPS)
@torch.inference_mode()
def test_an_old_plan_is_right_or_nan_eagerly_and_in_a_graph(name):
    kernel, _, seqs, _ = PLANNED_STEPS[name]
    step, plan = planned_step(name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step.attend(plan)
        torch.cuda.synchronize()
    if torch.cuda.get_device_capability() == (9, 0):
        assert kernel in {event.name for event in profile.events()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step.attend(plan)

    def eagerly_without_a_wait():
        torch.cuda.set_sync_debug_mode("error")
        try:
            step.attend(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    second = seqs[1][0]
    for later, changed in (
        ([(queries, keys + 1) for queries, keys in seqs], []),
        ([(1, 4608), (second, 3000), (1, 1), (0, 0)], []),
        ([(1, 130), (second, second), (1, 4000), (0, 0)], []),
        ([*seqs[:3], (1, 9)], [3]),
        ([(0, 0), *seqs[1:]], [0]),
        ([(2, 4000), (second - 1, 500), *seqs[2:]], [0, 1]),
        (seqs, []),
    ):
        step.become(later)
        for run in (eagerly_without_a_wait, graph.replay):
            run()
            step.assert_right(but_nan=changed)


def test_streams_that_run_at_once_can_share_a_plan():
    from tests.kernels.steps import Layer, Step

    step = Step(Layer(heads=32, head_size=128), [(1000, 1000)] * 3, "cuda")
    plan, streams = step.plan(), [torch.cuda.Stream() for _ in range(4)]
    wanted = step.attend(plan)[:3000].clone()
    outputs = torch.zeros(len(streams), *step.output.shape, dtype=wanted.dtype, device="cuda")
    torch.cuda._sleep(10**8)  # so that all the streams start together
    for stream, output in zip(streams, outputs, strict=True):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step.attend(plan, output=output)
    torch.cuda.synchronize()
    assert all(output[:3000].equal(wanted) for output in outputs)


def test_a_repeated_call_is_checked_for_a_partial_overlap():
    step, plan = planned_step("portable")
    tokens = len(step.query)
    memory = torch.cat([step.query] * 3)
    step.query = memory[tokens : 2 * tokens]
    for _ in range(2):
        for start in (0, 2 * tokens):
            step.attend(plan, output=memory[start : start + tokens])
        for start in (1, tokens + 1, 2 * tokens - 1):
            with pytest.raises(ValueError, match="output overlaps query"):
                step.attend(plan, output=memory[start : start + tokens])


NUMPY_CONSTANT = """
import numpy as np, triton, triton.language as tl
from kvgate.adapters.oracle import Reference

@triton.jit
def nothing(x, FLAG: tl.constexpr):
    pass

class Mine(Reference):
    def forward(self, batch):
        nothing[(1,)](batch.output, np.int32(2) > 1)
        return super().forward(batch)
"""


def test_a_kernel_may_take_a_constant_from_numpy(tmp_path):
    (tmp_path / "mine.py").write_text(NUMPY_CONSTANT)
    (tmp_path / "case.json").write_text(casefile.dumps(Case()))
    run = helpers.kvgate("replay", "mine.py:Mine", "case.json", cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
