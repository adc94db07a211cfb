"""Saving a call, replaying it, and cutting it down."""

import resource
import signal

import pytest
import torch
from hypothesis import given
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kvgate
from kvgate.adapters.oracle import Reference
from kvgate.core.errors import CannotRun
from kvgate.properties import captures, operations, tensor_files
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.checks.given_call import recorded_fault
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.inputs import captured
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.memory.placed import PlacedBatch
from kvgate.runner.search.replay import replay
from kvgate.runner.workers.protocol import Target
from tests import helpers
from tests.faults import in_memory
from tests.faults.correlated import call, step
from tests.faults.sound import Online

TARGET = f"{__name__}:ClampsValues"


class ClampsValues(Online):
    """Right, unless a value is as large as only a few activations are."""

    def cleaned(self, v, seen, exists):
        return super().cleaned(v, seen, exists).clamp(-100, 100)


def one_large_value(q, k, v):
    if len(v) == 300:
        v[123, 1, 5] = 3000
    return q, k, v


@pytest.fixture
def bad_step():
    case = step(seqs=[(1, 70), (20, 300), (0, 0), (3, 40)], kv_heads=3, dtype="float16")
    output, _, batch = call(ClampsValues(), case, one_large_value)
    return output, batch


@pytest.mark.sweep
def test_a_value_dependent_fault_is_shrunk_to_its_token(bad_step, tmp_path):
    output, batch = bad_step
    assert kvgate.capture(tmp_path / "step.safetensors", output, only_if_wrong=True, **batch)
    run = helpers.kvgate("replay", TARGET, "step.safetensors", "--device=cpu", cwd=tmp_path)
    assert run.returncode == 1, run.stderr
    (finding,) = helpers.result_in(tmp_path)["findings"]
    case = finding["case"]
    assert (case["kv_heads"], case["gqa_ratio"], case["seqs"]) == (1, 1, [[1, 2]])
    assert "sequence 1: queries" in run.stdout and "keys 123, " in run.stdout
    assert "KV heads [1]" in run.stdout and "on plainer inputs" in run.stdout

    (tmp_path / "step.safetensors").unlink()  # the shrunk step stands alone
    assert finding["file"].endswith(".safetensors")
    assert load_file(tmp_path / finding["file"])["query"].shape == (1, 1, 64)
    for target, code in ((TARGET, 1), ("reference", 0)):
        again = helpers.kvgate("replay", target, finding["file"], "--out=again", cwd=tmp_path)
        assert again.returncode == code, again.stderr


def test_a_right_call_is_saved_only_if_asked(tmp_path):
    output, _, batch = call(Online(), step())
    assert not kvgate.capture(tmp_path / "a.safetensors", output, only_if_wrong=True, **batch)
    assert list(tmp_path.iterdir()) == []
    assert kvgate.capture(tmp_path / "a.safetensors", output, **batch)


def nan_key(output, lse, batch):
    batch["key_cache"][batch["block_table"][0, 0]] = torch.nan


def nan_output(output, lse, batch):
    output[0] = torch.nan


def wrong_lse(output, lse, batch):
    lse[0] += 1


def lost_write(output, lse, batch):
    batch["value"][3] += 1


def too_small_to_judge(output, lse, batch):
    for x in (output, batch["value"], batch["value_cache"]):
        x.copy_(x.sign() * 2.0**-24)
    output.zero_()


def page_past_the_pool(output, lse, batch):
    batch["block_table"][0, 0] = 10**6


def lengths_that_fall(output, lse, batch):
    batch["query_start_loc"] = [0, 11, 10]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(nan_output, "is nan"), (wrong_lse, "the LSE of"), (lost_write, r"value[3, 0, 0]")],
)
def test_whatever_is_wrong_is_saved_and_is_still_wrong_in_the_file(spoil, words, tmp_path):
    output, lse, batch = call(Online(), step(dtype="float16"))
    spoil(output, lse, batch)
    assert kvgate.capture(tmp_path / "a", output, only_if_wrong=True, lse=lse, **batch)
    assert words in recorded_fault(tmp_path / "a").message


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (nan_key, "has no right answer"),
        (too_small_to_judge, "zeros would have passed"),
        (page_past_the_pool, "different pages"),
        (lengths_that_fall, "must rise from 0"),
    ],
)
def test_whatever_cannot_be_judged_is_saved_and_raises_nothing(spoil, words, tmp_path):
    output, lse, batch = call(Online(), step(dtype="float16"))
    spoil(output, lse, batch)
    with pytest.warns(match=words):
        assert kvgate.capture(tmp_path / "a", output, only_if_wrong=True, **batch)
    assert torch.equal(load_file(tmp_path / "a")["query"], batch["query"])


def test_tensors_that_do_not_fit_keep_their_pages_and_say_why_they_cannot_replay(tmp_path):
    pool, query = torch.randn(1000, 16, 1, 8), torch.randn(1, 1, 8)
    tensors = {"query": query, "key_cache": pool, "value_cache": pool, "seq_lens": [40]}
    with pytest.warns(match="the pool has"):
        kvgate.capture(tmp_path / "a", query, block_table=[[7, 5000, 3]], window=33, **tensors)
    with safe_open(tmp_path / "a", "pt") as file:
        assert file.metadata()["window"] == "33"
        assert torch.equal(file.get_tensor("key_cache"), pool[file.get_tensor("page_ids")])
        assert file.get_tensor("page_ids").tolist() == [3, 7]
    with pytest.raises(CannotRun, match=r"did not fit together: .* the page 5,000"):
        captured.load(tmp_path / "a")


def test_a_wrong_step_of_one_rank_is_saved(tmp_path):
    case = step(cp_ranks=2, cp_rank=1)
    batch = PlacedBatch(case, build(case), "nhd", "cpu").batch
    output, _ = Reference().fused_step(batch)
    with pytest.warns(match="other ranks' keys"):
        assert kvgate.capture(tmp_path / "a", 2 * output, only_if_wrong=True, **vars(batch))
    assert recorded_fault(tmp_path / "a").code == "wrong-output"


def test_a_full_disk_is_left_as_it_was(bad_step, tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            kvgate.capture(tmp_path / "a", bad_step[0], **bad_step[1])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == []


class TakesCachesToBeContiguous(Online):
    def gather(self, b, cache, page, offset):
        dense = cache.as_strided(cache.shape, torch.empty(cache.shape).stride())
        return super().gather(b, dense, page, offset)


def test_a_replay_looks_for_a_recorded_fault_and_says_if_it_did_not_come_back(tmp_path, pool):
    case = step(seqs=[(1, 40)]).but(hazards=["interleaved_kv"])
    output, _, batch = call(TakesCachesToBeContiguous(), case)
    path = tmp_path / "a.safetensors"
    assert kvgate.capture(path, output, only_if_wrong=True, **batch)
    cases = {path: captured.load(path).case}
    assert replay(pool, Target(f"{__name__}:TakesCachesToBeContiguous"), cases).findings
    fixed = replay(pool, Target("tests.faults.sound:Online"), cases)
    assert fixed.passed and "recorded was wrong" in fixed.caveats[-1]


class DeclaresNoLse(Online):
    capabilities = kvgate.Capabilities()


def test_a_replay_that_cannot_judge_what_was_wrong_does_not_pass(tmp_path, pool):
    output, lse, batch = call(Online(), step())
    kvgate.capture(path := tmp_path / "a.safetensors", output, lse=0 * lse, **batch)
    result = replay(pool, Target(f"{__name__}:DeclaresNoLse"), {path: captured.load(path).case})
    assert "recorded a wrong LSE, and the target declares no lse" in result.error


def test_a_right_call_or_a_shrunk_capture_records_no_fault(tmp_path):
    output, lse, batch = call(Online(), step())
    kvgate.capture(tmp_path / "a", output, lse=lse, sequences=[1], **batch)
    operations.named("attention").save_excerpt(step(), tmp_path / "b")
    assert [recorded_fault(tmp_path / name) for name in "ab"] == [None, None]


def test_only_the_pages_that_are_used_are_saved(tmp_path):
    output, _, batch = call(Online(), step(seqs=[(1, 700), (2, 100), (1, 9)], window=20))
    kvgate.capture(tmp_path / "a.safetensors", output, sequences=[1, 2], **batch)
    saved = load_file(tmp_path / "a.safetensors")
    assert (len(saved["key_cache"]), saved["seq_lens"].tolist()) == (3 + 1, [100, 9])


# One rank's step is refused, since it lacks the other ranks' keys.
REPLAYABLE = {*Reference.capabilities.features} - {"context_parallel", "merge_ranks"}
LAYERS = kvgate.strategies.layers(Reference, gqa_ratios=[1, 3], features=REPLAYABLE)


@given(LAYERS.flatmap(lambda x: kvgate.strategies.steps(x, Reference, property="accuracy")))
def test_any_capture_replays_as_the_call_that_it_saved(tmp_path_factory, case):
    path = tmp_path_factory.mktemp("capture") / "step.safetensors"
    batch = PlacedBatch(case, build(case), case.layout or "nhd", "cpu").batch
    output, _ = Reference().fused_step(batch)
    kvgate.capture(path, output, **vars(batch))
    loaded = captured.load(path).case
    assert loaded.features == case.features - {"csr_table"}
    replayed = Step(BackendUnderTest(Reference(), Reference.capabilities), loaded).run()
    slack = 0.02 if case.scaling == "token_head" else 0  # those scales are chosen again
    difference = replayed.output.double() - output[: case.tokens].double()
    assert difference.norm() <= (slack + 1e-5) * output[: case.tokens].double().norm()
    for smaller in list(loaded.excerpt.smaller(case.attn_type != "encoder_decoder"))[::7][:6]:
        part = loaded.but(excerpt=smaller, **smaller.shapes())
        assert part.contradiction() or not helpers.verdict(Reference(), part).failures


def test_every_plain_number_of_a_batch_is_saved():
    batch = PlacedBatch(kvgate.Case(), build(kvgate.Case()), "nhd", "cpu").batch
    numbers = {name for name, x in vars(batch).items() if isinstance(x, int | float)}
    assert {"alibi_sqrt", "chunk_lookback"} <= numbers <= tensor_files.as_tensors(batch).keys()


def test_nan_in_the_rest_of_a_last_page_comes_along(tmp_path, pool):
    case = step(seqs=[(1, 20)]).but(hazards=["nan_tail"])
    output, _, batch = call(in_memory.WholeLastPageTimesZero(), case)
    kvgate.capture(path := tmp_path / "a.safetensors", output, **batch)
    target = Target("tests.faults.in_memory:WholeLastPageTimesZero")
    (finding,) = replay(pool, target, {path: captured.load(path).case}).findings
    assert finding.diagnosis.cause == "nan_tail"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("query"), "query must be a tensor"),
        (lambda t: t.pop("output"), "output must be a tensor"),
        (lambda t: t.update(surprise=torch.ones(1)), "unknown argument 'surprise'"),
        (lambda t: t.update(window=torch.ones(2)), "window must be one number"),
        (lambda t: t.update(layout=torch.tensor(9)), "layout is 9"),
        (lambda t: t["block_table"].add_(10**6), "the pool has"),
        (lambda t: t["seq_lens"].fill_(2**30), "seqs cannot be"),
        (lambda t: t["query"].fill_(torch.nan), "has no right answer"),
        (
            lambda t: t.update(
                seq_lens=t["seq_lens"] * 0 + 2**20, block_table=torch.zeros(4, 2**16).int()
            ),
            r"2\^27 elements: capture fewer `sequences`",
        ),
    ],
)
def test_a_contradictory_capture_names_its_fault(change, message, bad_step, tmp_path):
    kvgate.capture(path := tmp_path / "a.safetensors", bad_step[0], **bad_step[1])
    optional = "key", "value", "slot_mapping", "max_seq_len"
    tensors = {name: x.clone() for name, x in load_file(path).items() if name not in optional}
    change(tensors)
    save_file(tensors, path)
    with pytest.raises(CannotRun, match=message):
        captured.load(path)


def test_a_damaged_newer_or_oversized_capture_gets_one_line(bad_step, tmp_path):
    kvgate.capture(path := tmp_path / "a.safetensors", bad_step[0], **bad_step[1])
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    run = helpers.kvgate("replay", "reference", path.name, cwd=tmp_path)
    assert (run.returncode, len(run.stderr.splitlines())) == (2, 1)
    assert "a.safetensors: not a whole safetensors file" in run.stderr
    path.write_bytes(whole.replace(b'"kvgate_capture":"2"', b'"kvgate_capture":"7"'))
    with pytest.raises(CannotRun, match="its version is '7'"):
        captured.load(path)
    with path.open("r+b") as file:
        file.truncate(2**31)
    with pytest.raises(CannotRun, match="at most 1 GiB"):
        captured.load(path)


@pytest.mark.parametrize("version", range(1, captures.VERSION + 1))
def test_every_version_opens(version):
    case = captured.load(helpers.ROOT / f"tests/samples/capture-v{version}.safetensors").case
    assert (case.seqs, case.window, case.kv_dtype, case.k_scale) == (
        ((2, 9),),
        4,
        "float8_e4m3fn",
        0.5,
    )
    assert helpers.verdict(Online(), case).status == "passed"
