"""A kernel in C, gated through files."""

import dataclasses
import json
import shutil
import subprocess

import pytest
from safetensors.torch import load_file, save_file

from kvgate import Backend, Capabilities
from kvgate.core.errors import CannotRun
from kvgate.ports.manifest import load as load_pack
from kvgate.ports.verify import verify
from kvgate.properties.spec import declaration
from tests.helpers import ROOT, export_pack, run_as_port
from tests.ports.in_process import kvgate_here
from tests.runner.misbehaving import Sound


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_example_in_c(tmp_path):
    declared = "--declare", "dtypes=FP32", "--declare", "features=window"
    declared += "--declare", "page_sizes=16", "--declare", "head_sizes=16,40"
    run = kvgate_here("export", "--out", "pack", *declared, "--max-size", 3, cwd=tmp_path)
    assert run.exit_code == 0, run.output
    pack = tmp_path / "pack"

    def port(*flags):
        source, program = ROOT / "examples/pack_port.c", tmp_path / "port"
        subprocess.run(["cc", "-O2", *flags, source, "-lm", "-o", program], check=True)
        subprocess.run([program, *pack.glob("*.in.safetensors")], check=True)

    port()
    result = verify(pack)
    assert result.passed and result.cases > 50

    first = next(pack.glob("*.out.safetensors"))
    first.write_bytes(first.read_bytes()[:-4])
    assert [each.failure.code for each in verify(pack).findings] == ["missing-output"]

    port("-DBUGGY")
    run = kvgate_here("verify", "pack", cwd=tmp_path)
    assert (run.exit_code, "never read key" in run.stdout) == (1, True), run.output
    assert "offset 15" in run.stdout


@pytest.mark.sweep
def test_a_port_that_writes_is_judged_on_its_caches(tmp_path):
    declared = declaration.from_assignments(["page_sizes=16", "head_sizes=16", "gqa_ratios=1"])
    manifest = export_pack(declared, tmp_path, writes=True)
    assert {each.failure.code for each in verify(tmp_path).findings} == {"missing-output"}
    for entry in manifest.cases:  # it hands back the caches as they came
        given = load_file(tmp_path / entry.inputs)
        save_file(
            {n: given[n] for n in ("output", "key_cache", "value_cache")}, tmp_path / entry.outputs
        )
    assert "unwritten-slot" in {each.diagnosis.cause for each in verify(tmp_path).findings}


@pytest.mark.sweep
def test_what_did_not_fit_the_pack_is_named(tmp_path):
    declared = declaration.from_assignments(["page_sizes=16,65536", "head_sizes=16"])
    export_pack(declared, tmp_path)
    assert any("page_size 65536" in gap for gap in verify(tmp_path).unchecked)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_pack_of_each_version_verifies(version):
    result = verify(ROOT / f"tests/samples/pack-v{version}")
    assert (result.passed, result.passed_whole) == (True, False)


def test_what_a_pack_cannot_carry_is_listed_as_not_checked(tmp_path):
    features = {*Sound.capabilities.features, "page_copy", "plan"}
    declared = dataclasses.replace(Sound.capabilities, features=features)
    export_pack(declared, tmp_path)
    run_as_port(Sound(), tmp_path)
    result = verify(tmp_path)
    assert (result.passed, result.passed_whole) == (True, False)
    operations, write, others = result.left_out
    assert operations == "the declared operations page_copy"
    assert "without --writes" in write and "life_cycle" in others and "plan" in others


class OnlyWrites(Backend):
    capabilities = Capabilities(dtypes=["float16"], page_sizes=[16], head_sizes=[16])

    def update_cache(self, batch):
        super().update_cache(batch)


def test_the_settings_target_is_exported_and_is_asked_only_for_what_it_does(tmp_path):
    (tmp_path / "pyproject.toml").write_text(f'[tool.kvgate]\ntarget = "{__name__}:OnlyWrites"')
    run = kvgate_here("export", "--out=.", "--max-size=1", cwd=tmp_path)
    assert run.exit_code == 0, run.output
    assert {case.property for case in load_pack(tmp_path).entries} == {"write"}


def test_the_outputs_of_an_earlier_export_are_not_taken(tmp_path):
    def export_again():
        export_pack(Sound.capabilities, tmp_path)

    export_again()
    run_as_port(Sound(), tmp_path)
    assert verify(tmp_path).passed
    export_again()
    assert {each.failure.code for each in verify(tmp_path).findings} == {"missing-output"}
    # Not even if they are copied back.
    for path in tmp_path.glob("earlier-pack/*.out.safetensors"):
        shutil.copy(path, tmp_path)
    assert not verify(tmp_path).passed


def test_an_output_that_cannot_be_read_for_lack_of_memory_fails(monkeypatch):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr("kvgate.ports.verify.safe_open", no_memory)
    (finding,) = verify(ROOT / "tests/samples/pack-v2").findings
    assert "could not be read: MemoryError" in finding.failure.message


def test_a_manifest_cannot_name_a_file_outside_its_pack(tmp_path):
    manifest = json.loads((ROOT / "tests/samples/pack-v1/manifest.json").read_text())
    manifest["cases"][0]["outputs"] = "../other.safetensors"
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(CannotRun, match=r"cases\[0\]: outputs"):
        verify(tmp_path)
