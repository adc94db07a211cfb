"""Plays a server for `kvgate watch`: runs vLLM's engine on a CPU, once for each named scene.

It prints the gate's own verdict on each scene, so that a test can see that no answer changed.
"""

import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from kvgate import Case
from tests import helpers
from tests.engines.conftest import prepare
from tests.engines.test_whole_engine import engine, planted

SHARING = {
    "seqs": [(35, 38), (51, 53), (35, 36)],
    "requests": [{}, {"arrives": 2}, {"arrives": 3, "branch": 1, "branch_at": 20}],
    "step_tokens": 21,
}
CROWDED = {"seqs": [(14, 19)] * 3, "requests": [{"branch": n} for n in range(3)], "spare_pages": 0}
THREE_LAYERS = {"seqs": [(20, 22)], "layers": [{}, {}, {}]}
WINDOW = {"window": 17, "kv_heads": 2, "gqa_ratio": 2, "sinks": True}


@contextmanager
def in_backend(method, layer_number, after):
    """Call `after` with the arguments of each of one layer's calls, once the backend has run."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    sound = getattr(TritonAttentionImpl, method)

    def faulty(impl, layer, *args, **kwargs):
        sound(impl, layer, *args, **kwargs)
        if f".{layer_number}." in layer.layer_name:
            after(*args, **kwargs)

    with mock.patch.object(TritonAttentionImpl, method, faulty):
        yield


def halve(*args, output, **kwargs):
    output.mul_(0.5)


def spoil_a_row(*args, output, **kwargs):
    output[7:8] = torch.nan


def lose_a_write(key, value, cache, slots):
    cache[slots[-1] // 16, :, slots[-1] % 16] = 0


def broken_tap():
    return mock.patch("kvgate.watch.in_server.taps.Taps._copy", side_effect=MemoryError("no room"))


def resting_in(steps):
    decisions = (number not in steps for number in range(1, 1000))
    pacer = "kvgate.watch.in_server.pacing.Pacer"
    return mock.patch.multiple(
        pacer, may_record=lambda *_: next(decisions), may_sample=lambda *_: True
    )


# Each scene has the fields of a trace, and a function that returns the fault to run it under.
SCENES = {
    "features": (
        SHARING | {"layers": [WINDOW, {"alibi": True}, WINDOW | {"shares_cache": True}]},
        nullcontext,
    ),
    "chunks": (SHARING | {"layers": [{"chunk": 32}, {"softcap": 2.0}]}, nullcontext),
    "fp8": (SHARING | {"kv_dtype": "float8_e4m3fn", "dtype": "bfloat16"}, nullcontext),
    "drafts": (
        {"seqs": [(35, 45), (9, 12)], "drafts": 2, "async_scheduling": True, "cuda_graphs": "all"},
        nullcontext,
    ),
    "preemption": (CROWDED, nullcontext),
    "plain": (THREE_LAYERS, nullcontext),
    "resting": (CROWDED | {"seqs": [(14, 15)] * 3}, lambda: resting_in({2, 3})),
    "broken_tap": (THREE_LAYERS, broken_tap),
    "halved": (THREE_LAYERS, lambda: in_backend("forward", 2, halve)),
    "nan": (THREE_LAYERS, lambda: in_backend("forward", 1, spoil_a_row)),
    "lost_write": (THREE_LAYERS, lambda: in_backend("do_kv_cache_update", 0, lose_a_write)),
    "wrong_hit": (
        {
            "seqs": [(17, 17), (33, 33), (33, 33)],
            "requests": [{}, {"arrives": 1, "branch": 1, "rejoins": True}, {"arrives": 2}],
        },
        lambda: planted("hash_forgets_its_parent"),
    ),
}

if __name__ == "__main__":
    prepare()
    backend = engine().backend
    for name in sys.argv[1:]:
        fields, fault = SCENES[name]
        with fault():
            verdict = helpers.verdict(
                backend, Case(property="history", prefix_caching=True, **fields)
            )
        print(f"scene {name}: {verdict.status}", *verdict.events, sep="; ", flush=True)
