"""Each operation has `assert_close`, captures, packs and the C interface, with no code of its own.

test_corruptions.py does the same for the runner and `check_case`. Attention has its own tests.
"""

import copy
import dataclasses
import shutil
import subprocess

import pytest
from safetensors.torch import load_file, save_file

import kvgate
from kvgate.adapters.loading import load
from kvgate.ports import manifest
from kvgate.ports.verify import verify
from kvgate.properties import captures, operations, tensor_files
from kvgate.properties.checks.tested import BackendUnderTest
from tests.corrupting import OPERATIONS, Corrupting
from tests.helpers import ROOT, codes, export_pack, verdict

METHODS = [method for method in OPERATIONS if method not in ("forward", "fused_step")]
EVERY_METHOD = pytest.mark.parametrize("method", METHODS)


def backend_for(method, wrong):
    backend, name = Corrupting(method if wrong else None, "zeroed", seed=5), OPERATIONS[method]
    sizes = {"page_sizes": [16], "head_sizes": [16], "gqa_ratios": [2], "topk_sizes": [4]}
    features = {name, "lse"} if "merge" in name else {name} - {"write"}
    if "indexer" not in name:
        del sizes["topk_sizes"]
    backend.capabilities = kvgate.Capabilities(dtypes=["float16"], features=features, **sizes)
    return backend


def case_for(method):
    own = {"index_topk": 4} if method == "indexer_topk" else {}
    step = {"inputs": "randn", "seqs": [(5, 40), (1, 20)], "head_size": 16, "gqa_ratio": 2}
    return kvgate.Case(property=OPERATIONS[method], **step, **own)


def called(backend, operation, batch):
    """Call the backend. Return its results, and the arguments that it changed, by name."""
    returned = getattr(backend, operation.method)(*operation.arguments(batch))
    returned = returned if isinstance(returned, tuple) else [returned]
    results = dict(zip(operation.results(batch, backend.capabilities), returned, strict=False))
    return results, {name: getattr(batch, name) for name in operation.changed_in(batch)}


def as_a_user_calls(method, wrong):
    """Return the output of one call, and the keywords of `assert_close` for it."""
    backend, case = backend_for(method, wrong), case_for(method)
    operation = operations.of(case)
    before = operation.call_for(BackendUnderTest(backend, backend.capabilities), case).batch
    results, after = called(backend, operation, copy.deepcopy(before))
    assert backend.spoilt == wrong
    keywords = {"operation": operation.name, "after": after, "lse": results.pop("lse", None)}
    return next(iter(results.values()), None), keywords | vars(before)


@EVERY_METHOD
def test_assert_close_takes_a_right_call_and_fails_a_wrong_one(method):
    output, keywords = as_a_user_calls(method, wrong=False)
    kvgate.assert_close(output, **keywords)
    output, keywords = as_a_user_calls(method, wrong=True)
    with pytest.raises(kvgate.Mismatch):
        kvgate.assert_close(output, **keywords)


def test_a_changed_argument_that_is_left_out_of_after_is_asked_for():
    output, keywords = as_a_user_calls("copy_pages", wrong=False)
    del keywords["after"]["value_cache"]
    with pytest.raises(TypeError, match="value_cache in `after`"):
        kvgate.assert_close(output, **keywords)


@EVERY_METHOD
def test_a_wrong_call_is_captured_and_replays_on_any_backend(method, tmp_path):
    path = tmp_path / "call.safetensors"
    output, keywords = as_a_user_calls(method, wrong=False)
    assert not kvgate.capture(path, output, only_if_wrong=True, **keywords)
    output, keywords = as_a_user_calls(method, wrong=True)
    assert kvgate.capture(path, output, only_if_wrong=True, **keywords)
    assert captures.read(path).judge().failures
    case = captures.operation_in(path).load_capture(path)
    assert codes(backend_for(method, wrong=True), case)
    assert not codes(backend_for(method, wrong=False), case)


@pytest.mark.parametrize("narrower", [{"dtypes": ["bfloat16"]}, {"head_sizes": [32]}])
@pytest.mark.parametrize("method", ["copy_pages", "merge_states"])
def test_a_capture_is_not_replayed_on_a_backend_that_does_not_declare_it(
    method, narrower, tmp_path
):
    output, keywords = as_a_user_calls(method, wrong=False)
    kvgate.capture(path := tmp_path / "call.safetensors", output, **keywords)
    backend = backend_for(method, wrong=True)
    backend.capabilities = dataclasses.replace(backend.capabilities, **narrower)
    assert (
        "is not declared" in verdict(backend, captures.operation_in(path).load_capture(path)).reason
    )


@EVERY_METHOD
def test_a_port_is_judged_through_a_pack(method, tmp_path):
    """The port reads nothing but the files."""
    operation = operations.owner_of(OPERATIONS[method])
    export_pack(backend_for(method, wrong=False).capabilities, tmp_path, [OPERATIONS[method]])
    for wrong in (False, True):
        backend = backend_for(method, wrong)
        for entry in manifest.load(tmp_path).entries.values():
            tensors = load_file(tmp_path / entry.inputs).items()
            fields = {n: tensor_files.from_tensor(operation.batch_type, n, x) for n, x in tensors}
            batch = tensor_files.checked_batch(operation.batch_type, fields, {})
            results, after = called(backend, operation, batch)
            outputs = {name: x.contiguous().clone() for name, x in (results | after).items()}
            save_file(outputs, tmp_path / entry.outputs)
        result = verify(tmp_path)
        assert (bool(result.findings), result.error) == (wrong, None)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@EVERY_METHOD
def test_a_c_function_is_called_and_judged(method, tmp_path):
    """It does nothing, once it has found its tensors. examples/port.c has functions that work."""
    name = OPERATIONS[method]
    tensor = {"merge_states": "lse_a", "merge_ranks": "lses"}.get(name, "key_cache")
    (tmp_path / "port.c").write_text(f"""
        #include "kvgate.h"
        KVGATE_DECLARE("{"" if name == "write" else f"features={name}"}")
        KVGATE_API const char *kvgate_{method}(const KvgateBatch *batch) {{
            return kvgate_tensor(batch, "{tensor}") ? NULL : "a tensor is missing";
        }}
    """)
    command = ["cc", "-shared", "-fPIC", f"-I{ROOT / 'kvgate'}", "port.c", "-o", "port.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    found = codes(load(str(tmp_path / "port.so")), case_for(method))
    assert found and all(code.startswith("wrong-") for code in found)


def test_a_saved_capture_of_another_operation_than_attention_opens():
    call = captures.read(ROOT / "tests/samples/capture-v2-merge.safetensors")
    assert (call.operation.name, call.judge().failures) == ("merge_states", [])
