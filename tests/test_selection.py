"""Choosing a backend: what is accepted is computed right, and the rest is refused."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvgate
from kvgate import Capabilities, Case
from kvgate.adapters.oracle import Reference
from kvgate.engines.steps import layer_of
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.memory.placed import PlacedBatch
from kvgate.properties.ops.attention.model_config import layers_of
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.search.survey import survey
from kvgate.runner.workers.protocol import Target
from tests import helpers
from tests.faults.in_extras import Vectorized
from tests.faults.model import Model

EVERYTHING = Reference.capabilities


cases = kvgate.strategies.cases(EVERYTHING, properties=["visibility"])


class Guarded(Model):
    def forward(self, b):
        self.capabilities.refuse_undeclared(b)
        return super().forward(b)


class FixedList(Guarded):
    """Its kernel takes any page size."""

    capabilities = Capabilities(page_sizes=[16, 32, 64, 1024])


class IgnoresSoftcap(Guarded):
    capabilities = Capabilities()

    def forward(self, b):
        return super().forward(replace(b, softcap=None, window=None))


class NoSinksInHalves(Guarded):
    def unsupported(self, case):
        return "sinks need bf16" if case.sinks and case.dtype == "float16" else None


@given(cases, st.permutations([FixedList(), Vectorized(), NoSinksInHalves(), Reference()]))
def test_the_first_backend_without_a_reason_is_selected_and_is_right(case, backends):
    chosen = kvgate.select(backends, case)
    earlier = backends[: backends.index(chosen)]
    assert all(helpers.verdict(backend, case).status == "refused" for backend in earlier)
    assert helpers.verdict(chosen, case).status in ("passed", "inconclusive")


@given(cases)
def test_a_batch_shows_every_feature_of_its_case(case):
    batch = PlacedBatch(case, build(case), EVERYTHING.layout_of(case), "cpu").batch
    assert layer_of(batch).features == case.features


def test_with_no_backend_every_reason_is_given():
    with pytest.raises(LookupError) as error:
        kvgate.select([FixedList(), NoSinksInHalves()], Case(page_size=544, sinks=True))
    assert "FixedList: page_size 544 is not declared; the feature sinks is not" in str(error.value)
    assert "NoSinksInHalves: sinks need bf16" in str(error.value)


def test_the_audit_finds_a_needless_refusal_and_an_ignored_option(pool):
    def faults(name):
        return survey(pool, Target(f"{__name__}:{name}"), None, audit=True).faults

    assert "page_size 544 is refused, though the kernel handles it" in faults("FixedList")
    assert [fault.split(":")[0] for fault in faults("IgnoresSoftcap")] == [
        "window is ignored, not refused",
        "softcap is ignored, not refused",
    ]
    assert faults("Guarded") == []


class RefusesInCode(Guarded):
    def unsupported(self, case):
        return "not tried" if case.page_size % 17 == 0 or case.softcap else None


def test_the_audit_also_tries_what_unsupported_refuses(pool):
    entry = survey(pool, Target(f"{__name__}:RefusesInCode"), None, audit=True)
    assert entry.faults == ["page_size 544 is refused, though the kernel handles it"]
    assert entry.notes == ["softcap is refused, though its probe passes"]


def test_the_command_prints_the_matrix_and_selects(tmp_path):
    targets = f"{__name__}:FixedList", "reference"
    wanted = "--select", "page_size=544", "--select", "dtype=BF16"
    run = helpers.kvgate("backends", *targets, *wanted, "--device", "cpu", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert ["tree_mask", "-", "yes"] in [line.split() for line in run.stdout.splitlines()]
    assert "FixedList: page_size 544 is not declared" in run.stdout
    assert "selected: reference" in run.stdout


DEEPSEEK = {
    "num_attention_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def test_mla_dimensions_come_from_a_config():
    decode, prefill = layers_of(DEEPSEEK)
    assert (decode.latent, decode.heads, decode.kv_heads) == (True, 16, 1)
    assert (decode.head_size, decode.value_size, decode.scale) == (576, 512, 192**-0.5)
    assert (prefill.kv_heads, prefill.head_size, prefill.value_size) == (16, 192, 128)


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        ({"n_head": 12, "n_embd": 768}, [("decoder", 12, 1, 64, set())]),
        (
            {"model_type": "bert", "num_attention_heads": 12, "hidden_size": 384},
            [("encoder_only", 12, 1, 32, set())],
        ),
        (
            {
                "text_config": {
                    "num_attention_heads": 8,
                    "num_key_value_heads": 4,
                    "head_dim": 256,
                    "sliding_window": 4096,
                    "attn_logit_softcapping": 50.0,
                }
            },
            [("decoder", 4, 2, 256, {"softcap"}), ("decoder", 4, 2, 256, {"softcap", "window"})],
        ),
    ],
)
def test_layers_come_from_a_config(config, layers):
    found = layers_of(json.loads(json.dumps(config)))
    assert [
        (x.attn_type, x.kv_heads, x.gqa_ratio, x.head_size, x.features) for x in found
    ] == layers


def test_a_model_narrows_the_search(pool):
    target = Target("reference", model=tuple(layers_of(DEEPSEEK)))
    result = check(pool, target, Settings(properties=["needles"]))
    assert result.passed
    assert set(result.coverage["head_size"]) == {"576", "192"}
    assert set(result.coverage["gqa_ratio"]) == {"16", "1"}
