"""`kvgate model`, on tiny models with random weights."""

import re
from dataclasses import replace

import pytest
import torch

from kvgate import Capabilities, Case
from kvgate.adapters.oracle import Reference
from kvgate.models.inference import Inference
from kvgate.ports import model
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import ZEROS
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.runner.conclusion import exit_code
from kvgate.runner.run import Settings
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.answers import InProcess
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests import helpers
from tests.faults.in_visibility import WindowInclusive
from tests.faults.sound import AllAtOnce

transformers = pytest.importorskip("transformers")

TINY = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "initializer_range": 0.2}
DECODER = TINY | {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 8192}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 2200, "num_hidden_layers": 1},
    "gemma3_text": DECODER
    | {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_next": DECODER
    | {"num_hidden_layers": 4, "mlp_only_layers": [0, 1, 2, 3], "max_position_embeddings": 256}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "deepseek_v3": TINY
    | {"num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 32}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "max_position_embeddings": 256},
    "bert": TINY | {"num_hidden_layers": 3, "initializer_range": 0.5},
    "whisper": {"vocab_size": 256, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 50}
    | {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_start_token_id": 1, "init_std": 0.2}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns the folder of a tiny model of a type in CONFIGS, with a token for each byte."""
    import tokenizers

    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            torch.manual_seed(0)
            auto = {
                "bert": transformers.AutoModel,
                "whisper": transformers.AutoModelForSpeechSeq2Seq,
            }
            config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
            built = auto.get(name, transformers.AutoModelForCausalLM).from_config(config)
            built.save_pretrained(root / name)
            letters = tokenizers.models.BPE({chr(n): n for n in range(256)}, [])
            fast = transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer(letters)
            )
            fast.save_pretrained(root / name)
            if name == "whisper":
                transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(root / name)
        return str(root / name)

    return folder


@pytest.fixture
def run(saved, tmp_path):
    def result(backend, name, shrink=False, prompt=None, audio=None, context=None, **serving):
        capture = str(tmp_path / "step.safetensors")
        inference = Inference(saved(name), Case(**serving), prompt, audio, 4, capture, context)
        with Pool(workers=InProcess(BackendUnderTest(backend, backend.capabilities))) as pool:
            return model.run(
                pool, Target("inline"), inference, Settings(effort=Effort(shrink=shrink))
            )

    return result


def row(result, name):
    return dict(result.sections[0].rows)[name]


def declaring(**capabilities):
    backend = AllAtOnce()
    backend.capabilities = Capabilities(**capabilities)
    return backend


class WrongFromTheThirdLayer(Reference):
    calls = 0

    def forward(self, b):
        self.calls += 1
        return super().forward(replace(b, scale=b.scale * (1.5 if self.calls > 2 else 1)))


class ClampsKeys(Reference):
    """Right on randn, which stays below 5."""

    def forward(self, b):
        return super().forward(replace(b, key=b.key.clamp(-5, 5)))


class ReadsTheLast512Keys(Reference):
    def forward(self, b):
        return super().forward(replace(b, window=512))


class ReadsTheFirstRequestsPages(Reference):
    def forward(self, b):
        return super().forward(replace(b, block_table=b.block_table[:1].expand_as(b.block_table)))


class RefusesLongRequests(AllAtOnce):
    def unsupported(self, case):
        return "too long" if case.max_seq_len > 1000 else None


@pytest.mark.parametrize(
    ("name", "calls", "keys"),
    [("llama", 8, 2100), ("gemma3_text", 8, 2100), ("bert", 3, 510), ("whisper", 9, 448)],
)
def test_every_layer_is_judged_on_long_requests_in_a_batch(run, name, calls, keys):
    result = run(AllAtOnce(), name)
    assert (result.error, result.left_out) == (None, [])
    assert (result.passed_whole, result.cases) == (True, calls)
    assert row(result, "largest judged") == f"{keys:,} keys in a request; a batch of 3"


def test_a_quantized_cache_in_large_pages_raises_no_alarm(run):
    assert run(AllAtOnce(), "llama", dtype="bf16", kv_dtype="fp8", page_size=544).passed_whole


@pytest.mark.parametrize("faulty", [ReadsTheLast512Keys, ReadsTheFirstRequestsPages])
def test_a_fault_that_one_short_request_hides_fails(run, faulty):
    result = run(faulty(), "llama", dtype="bf16")
    assert exit_code(result) == 1
    assert "layers.0." in row(result, "first to depart")


def test_the_long_request_passes_the_window(run):
    assert "4 on 2,299" in row(run(WindowInclusive(), "mistral"), "first to depart")


def test_a_window_that_no_request_passes_is_not_checked(run):
    result = run(WindowInclusive(), "mistral", context=100)
    assert (result.passed, result.passed_whole) == (True, False)
    shortened, window = result.left_out
    assert "--context is 100" in shortened and "window 2200" in window


def test_the_first_layer_that_departs_is_named(run):
    assert "layer.2.attention" in row(run(WrongFromTheThirdLayer(), "bert"), "first to depart")


def test_a_fault_that_needs_the_models_activations_is_shrunk_to_a_few_tokens(run):
    (finding,) = run(ClampsKeys(), "bert", shrink=True, context=16).findings
    assert (finding.case.inputs, finding.case.heads) == ("captured", 1)
    assert finding.case.keys <= 3 < 40 < finding.original.keys
    assert "on plainer inputs" in finding.passes


def test_a_window_that_is_one_key_too_wide_is_named(run):
    result = run(WindowInclusive(), "gemma3_text", shrink=True, context=64, dtype="bf16")
    assert "layers.0." in row(result, "first to depart")
    assert result.findings[0].diagnosis.cause == "window-off-by-one"


def test_recurrent_layers_are_named_by_the_command(saved, tmp_path):
    ran = helpers.kvgate("model", "reference", saved("qwen3_next"), "--device", "cpu", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert "the recurrent part of 3 of the model's 4 layers (layers 0-2)" in " ".join(
        ran.stdout.split()
    )
    assert helpers.result_in(tmp_path)["passed"] is False


def test_layers_that_went_to_the_oracle_are_named(run):
    result = run(declaring(), "gemma3_text")
    assert (result.passed, result.passed_whole, result.cases) == (True, False, 4)
    (phrase,) = result.left_out
    assert "in layer 0 of model.layers.*.self_attn, which went to the oracle" in phrase


def test_a_backend_for_decodes_reads_what_the_oracle_wrote(run):
    result = run(declaring(max_query_len=1, packed_kv=True), "llama")
    assert (result.passed, result.passed_whole) == (True, False)
    assert result.largest["keys in a sequence"] == 2100


def test_the_latent_form_of_mla_is_named_as_not_checked(run):
    result = run(Reference(), "deepseek_v3")
    (phrase,) = result.left_out
    assert result.passed and "does not run in that form" in phrase


def test_a_target_that_takes_no_layer_does_not_pass(run):
    result = run(declaring(), "bert")
    assert (exit_code(result), "nothing was checked" in result.error) == (2, True)


def test_a_target_that_takes_only_the_short_calls_does_not_pass(run):
    result = run(RefusesLongRequests(), "llama")
    assert (exit_code(result), result.cases) == (2, 4)
    assert "not judged on 2,100 keys in a batch of several: too long" in result.error


def test_an_inconclusive_call_is_not_counted(run, monkeypatch):
    judge = Step.judge

    def too_weak_if_long(step):
        judged = judge(step)
        return judged if step.case.max_seq_len < 1000 else replace(judged, ruled_out={ZEROS: False})

    monkeypatch.setattr(Step, "judge", too_weak_if_long)
    result = run(AllAtOnce(), "llama")
    assert (exit_code(result), result.cases, sum(result.inconclusive.values())) == (2, 4, 4)


def test_an_error_of_the_model_is_not_the_targets(run, monkeypatch):
    monkeypatch.setattr(transformers.LlamaModel, "forward", lambda *_, **__: 1 / 0)
    result = run(AllAtOnce(), "llama")
    assert (exit_code(result), result.findings) == (2, [])
    assert "through no fault of the target: ZeroDivisionError" in result.error


@pytest.mark.parametrize(
    ("name", "given", "says"),
    [
        ("whisper", {"prompt": "Hello"}, "--prompt is for a text model"),
        ("llama", {"audio": "speech.wav"}, "--audio is for a speech model"),
        ("bert", {"context": 600}, "--context 600: .* has room for 510"),
        ("bert", {"prompt": "a" * 600}, "the prompt has 600 tokens"),
    ],
)
def test_an_option_that_the_model_cannot_use_is_refused(run, name, given, says):
    assert re.search(says, run(AllAtOnce(), name, **given).error)
