"""`--model` and `--tensor-parallel`: the layers of models whose configs are easy to misread."""

import json
import sys

import pytest

import kvgate.models
from kvgate import Case
from kvgate.cli.options import layers_of
from kvgate.core.errors import CannotRun
from kvgate.models import table
from kvgate.properties.ops.attention.model_config import on_one_gpu
from tests import helpers

YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 4096}
MLA_SCALE = 192**-0.5 * 1.3688879454113936**2  # the second is 1 + ln(40) / 10


def layer(heads, kv_heads, head_size, **fields):
    return Case(kv_heads=kv_heads, gqa_ratio=heads // kv_heads, head_size=head_size, **fields)


def gemma3(**text):
    text |= {"model_type": "gemma3_text", "sliding_window": 1024, "num_hidden_layers": 6}
    return {"model_type": "gemma3", "text_config": text}


def local_and_global(base, window):
    return [base.but(window=window), base]


def with_images(layers):
    return layers + [each.but(prefix_ranges=True) for each in layers]


def rounded(cases):
    return {case.but(scale=round(case.softmax_scale, 9)) for case in cases}


@pytest.fixture
def read(tmp_path):
    def layers(config, gpus=1, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
        return layers_of(str(tmp_path), gpus)

    return layers


T5GEMMA = layer(8, 4, 256, softcap=50.0)
THINKER = {"num_attention_heads": 16, "num_key_value_heads": 2, "hidden_size": 2048}
MODELS = {
    "Gemma 3 4B": (gemma3(hidden_size=2560), with_images(local_and_global(layer(8, 4, 256), 1024))),
    "Gemma 3 12B": (
        gemma3(hidden_size=3840, num_attention_heads=16, num_key_value_heads=8),
        with_images(local_and_global(layer(16, 8, 256), 1024)),
    ),
    "Gemma 2 27B": (
        {"model_type": "gemma2", "num_hidden_layers": 2, "query_pre_attn_scalar": 144}
        | {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128},
        local_and_global(layer(32, 16, 128, scale=1 / 12, softcap=50.0), 4096),
    ),
    "Gemma 3n": (
        {"model_type": "gemma3n_text"},
        local_and_global(layer(8, 2, 256, scale=1.0), 512)
        + local_and_global(layer(8, 2, 256, scale=1.0, shares_cache=True), 512),
    ),
    "Gemma 4": (
        {"model_type": "gemma4_text", "num_hidden_layers": 6, "sliding_window": 1024}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "attention_k_eq_v": True}
        | {"global_head_dim": 512, "num_global_key_value_heads": 2}
        | {"use_bidirectional_attention": "vision"},
        [
            layer(16, 8, 256, scale=1.0, window=1024),
            layer(16, 8, 256, scale=1.0, window=1024, prefix_ranges=True, clamped_ranges=True),
            layer(16, 2, 512, scale=1.0),
        ],
    ),
    "Granite": (
        {"model_type": "granite", "num_hidden_layers": 1, "attention_multiplier": 2**-7},
        [layer(32, 32, 128, scale=2**-7)],
    ),
    "Kimi K2, by its architecture": (
        {"model_type": "a_newer_name", "architectures": ["DeepseekV3ForCausalLM"]}
        | {"num_attention_heads": 64, "num_key_value_heads": 64, "num_hidden_layers": 1}
        | {"rope_scaling": YARN},
        [
            layer(64, 1, 576, value_size=512, latent=True, scale=MLA_SCALE),
            layer(64, 64, 192, value_size=128, scale=MLA_SCALE),
        ],
    ),
    "Llama 4": (
        {"model_type": "llama4_text", "num_hidden_layers": 4},
        [layer(40, 8, 128, chunk=8192), layer(40, 8, 128)],
    ),
    "MiMo-V2": (
        {"model_type": "mimo_v2_flash", "num_hidden_layers": 2, "sliding_window": 128},
        [
            layer(64, 4, 192, value_size=128),
            layer(64, 8, 192, value_size=128, window=128, sinks=True),
        ],
    ),
    "ModernBERT": (
        {"model_type": "modernbert", "local_attention": 128, "num_hidden_layers": 3},
        local_and_global(layer(12, 12, 64, attn_type="encoder_only"), 65),
    ),
    "GPT-Neo": (
        {"model_type": "gpt_neo", "num_layers": 2, "attention_types": [[["global", "local"], 1]]},
        local_and_global(layer(16, 16, 128, scale=1.0), 256),
    ),
    "MPT": (
        {"model_type": "mpt", "d_model": 4096, "n_heads": 32, "n_layers": 1}
        | {"attn_config": {"alibi": True, "softmax_scale": 0.25}},
        [layer(32, 32, 128, alibi=True, scale=0.25)],
    ),
    "Zamba2": ({"model_type": "zamba2"}, [layer(32, 32, 160, scale=80**-0.5)]),
    "JetMoE": ({"model_type": "jetmoe", "num_hidden_layers": 1}, [layer(32, 16, 128)]),
    "Qwen2.5 Omni": (
        {"model_type": "qwen2_5_omni", "thinker_config": {"text_config": THINKER}},
        [layer(16, 2, 128)],
    ),
    "Qwen3 Omni": (
        {"model_type": "qwen3_omni_moe"}
        | {"thinker_config": {"text_config": THINKER | {"head_dim": 256}}},
        [layer(16, 2, 256)],
    ),
    "T5Gemma": (
        {"model_type": "t5gemma"},
        local_and_global(T5GEMMA, 4096)
        + local_and_global(T5GEMMA.but(attn_type="encoder", causal=False), 4096)
        + [T5GEMMA.but(attn_type="encoder_decoder", causal=False)],
    ),
    "a file with no text_config for a class that has one": (
        {"model_type": "gemma3", "num_attention_heads": 4, "num_key_value_heads": 1}
        | {"num_hidden_layers": 1, "sliding_window": 512},
        with_images([layer(4, 1, 256, window=512)]),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_the_layers_that_transformers_builds(name, read):
    pytest.importorskip("transformers")
    config, expected = MODELS[name]
    found = read(config)
    assert rounded(found.cases) == rounded(expected)
    assert not any("guessed" in note for note in found.left_out)


def test_sparse_attention_is_never_passed_off_as_dense(read):
    pytest.importorskip("transformers")
    known = read({"model_type": "deepseek_v32", "num_hidden_layers": 1})
    guessed = read({"num_attention_heads": 8, "head_dim": 64, "index_topk": 2048})
    dense = read({"model_type": "deepseek_v3", "num_hidden_layers": 1})
    assert [layer.topk for layer in known.cases] == [2048, None]
    assert any("the model's indexer" in note for note in known.left_out)
    assert any("sparse selection" in note for note in guessed.left_out)
    assert dense.left_out == ()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (
            {"model_type": "qwen3_next", "num_hidden_layers": 8},
            "6 of the model's 8 layers (layers 0-2, 4-6)",
        ),
        ({"model_type": "falcon_h1", "num_hidden_layers": 2}, "2 of the model's 2 layers"),
        ({"model_type": "jamba", "num_hidden_layers": 5}, "4 of the model's 5 layers (layers 0-3)"),
        ({"model_type": "recurrent_gemma", "num_hidden_layers": 3}, "2 of the model's 3 layers"),
        ({"num_hidden_layers": 48, "full_attention_interval": 4}, "36 of the model's 48 layers"),
        ({"layer_types": ["full_attention", "mamba"]}, "1 of the model's 2 layers (layer 1)"),
    ],
    ids=["Qwen3-Next", "beside attention", "Jamba", "RecurrentGemma", "by interval", "by type"],
)
def test_recurrent_layers_are_named_as_not_checked(config, named, read):
    pytest.importorskip("transformers")
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 1024}
    assert any(f"recurrent part of {named}" in each for each in read(config | heads).left_out)


def test_a_config_cannot_have_code_loaded(read, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    fields = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    fields |= {"num_attention_heads": 4, "hidden_size": 256, "num_hidden_layers": 1}
    fields |= {"attn_implementation": "no_such_implementation"}
    built, guessed = (read(fields | {"model_type": name}) for name in ("llama", "own"))
    assert built.cases == guessed.cases == (layer(4, 4, 64),)
    assert built.left_out == ()
    assert "does not know its model_type, 'own'" in guessed.left_out[0]
    assert not (tmp_path / "ran").exists()


def test_without_transformers_the_layers_are_guessed(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in ("building", "modules"):
        monkeypatch.delitem(sys.modules, f"kvgate.models.{name}", raising=False)
        monkeypatch.delattr(kvgate.models, name, raising=False)
    found = read({"model_type": "llama", "num_attention_heads": 4, "head_dim": 32}, 1, "utf-16")
    assert found.cases == (layer(4, 4, 32),)
    assert "guessed" in found.left_out[0] and "transformers is not installed" in found.left_out[0]


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ([], "a JSON object"),
        ({"model_type": "llama", "num_attention_heads": "many"}, "must be a positive integer"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "must be at most 4,096"),
        ({"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 5}, "cannot share"),
        ({"model_type": "mamba", "num_hidden_layers": 1}, "no softmax attention"),
    ],
)
def test_a_config_that_cannot_be_used_gives_one_line(config, says, read):
    pytest.importorskip("transformers")
    with pytest.raises(CannotRun, match=f"config.json: .*{says}") as error:
        read(config)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("whole", "gpus", "share"),
    [((64, 8), 4, (16, 2)), ((64, 8), 8, (8, 1)), ((64, 4), 16, (4, 1)), ((16, 1), 2, (8, 1))],
)
def test_kv_heads_are_divided_or_replicated(whole, gpus, share):
    assert on_one_gpu(layer(*whole, 128), gpus) == layer(*share, 128)


@pytest.mark.parametrize(
    ("gpus", "says"), [(5, "24 query heads cannot be divided"), (3, "8 KV heads can be neither")]
)
def test_heads_that_do_not_divide_are_refused(gpus, says, read):
    with pytest.raises(CannotRun, match=f"--tensor-parallel {gpus}: {says}"):
        read({"num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 64}, gpus)


def test_tensor_parallelism_needs_a_model():
    with pytest.raises(CannotRun, match="needs --model"):
        layers_of(None, 2)


@pytest.mark.sweep
def test_the_setting_reaches_the_cases_and_the_guess_reaches_the_result(tmp_path):
    config = {"num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "pyproject.toml").write_text("[tool.kvgate]\ntensor_parallel = 4")
    options = "--model", "config.json", "--property", "repeat", "-n", "1", "--device", "cpu"
    run = helpers.kvgate("check", "reference", *options, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    result = helpers.result_in(tmp_path)
    assert set(result["coverage"]["gqa_ratio"]) == {"6"}
    assert any("were guessed" in note for note in result["left_out"])


@pytest.mark.parametrize(
    ("row", "name", "gpus"),
    [
        ("Gemma 2 27B", "Gemma 2 27B", 2),
        ("Gemma 3 4B", "Gemma 3 4B", 1),
        ("Gemma 3n E4B", "Gemma 3n", 1),
        ("Gemma 4 26B-A4B", "Gemma 4", 1),
        ("Llama 4 Scout", "Llama 4", 8),
        ("MiMo-V2-Flash", "MiMo-V2", 8),
        ("ModernBERT base", "ModernBERT", 1),
    ],
)
def test_the_table_agrees_with_these_models(row, name, gpus):
    listed = [x.layer for x in table.layers() if x.model == row]
    assert rounded(listed) == rounded(on_one_gpu(each, gpus) for each in MODELS[name][1])


def test_pytest_takes_the_option_too(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": 6, "head_dim": 32}))
    (tmp_path / "test_it.py").write_text("import kvgate\ntest_gate = kvgate.gate('reference')")
    options = "--kvgate-model", "config.json", "--kvgate-tensor-parallel", "4"
    run = helpers.python("-m", "pytest", "-k", "repeat", *options, cwd=tmp_path)
    assert "--tensor-parallel 4: 6 query heads cannot be divided" in run.stdout
