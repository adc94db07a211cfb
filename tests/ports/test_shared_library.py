"""examples/port.c through kvgate.h, as it is and with faults edited in."""

import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvgate import Case
from kvgate.adapters.loading import load
from kvgate.cli import main
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.search.replay import replay
from kvgate.runner.workers.protocol import Target
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

SOURCE = (ROOT / "examples/port.c").read_text()
CASE = Case(dtype="float32", seqs=((2, 20), (1, 3)))
FORWARD = "    int64_t heads = query->shape[1]"
DECLARATION = 'KVGATE_DECLARE("dtypes=float32 features=window,softcap,lse")'


def built(folder, old="", new="", *flags):
    assert old in SOURCE
    (folder / "kvgate.h").write_text(CliRunner().invoke(main, ["header"]).output)
    (folder / "port.c").write_text(SOURCE.replace(old, new, 1))
    command = ["cc", "-O1", "-g", "-shared", "-fPIC", *flags, "port.c", "-lm", "-o", "port.so"]
    subprocess.run(command, cwd=folder, check=True)
    return Target(str(folder / "port.so"))


def failure_with(pool, folder, statement, case=CASE):
    target = built(folder, FORWARD, f"    {statement};\n{FORWARD}")
    return pool.map(lambda worker, case: worker.run(target, case)[0], [case])[0].failures[0]


def test_the_example_passes_and_its_planted_fault_is_shrunk_and_named(pool, tmp_path):
    settings = Settings(properties=("write", "needles", "reuse", "life_cycle", "split_merge"))
    assert check(pool, built(tmp_path, "", "", "-Wall", "-Werror"), settings).passed
    (other := tmp_path / "buggy").mkdir()
    settings = Settings(properties=("visibility",), fail_fast=True)
    (finding,) = check(pool, built(other, "", "", "-DBUGGY"), settings).findings
    assert (finding.diagnosis.cause, finding.case.tokens) == ("dropped-key", 1)


@pytest.mark.parametrize(
    ("statement", "at_start", "words"),
    [
        ("((volatile int32_t *)lengths)[2]", False, "reads element 2 of `seq_lens`"),
        ("((volatile int32_t *)lengths)[-1]", True, "reads element -1 of `seq_lens`"),
        ("((volatile float *)query->data)[1 << 30]", False, "element 1,073,741,824 of `query`"),
        ("((volatile float *)output->data)[192] = 0", False, "writes element 192 of `output`"),
        ("((volatile float *)lse->data)[3] = 0", False, "writes element 3 of `lse`"),
    ],
)
def test_a_stray_is_reported_with_its_tensor_and_its_line(
    pool, tmp_path, statement, at_start, words
):
    failure = failure_with(pool, tmp_path, statement, CASE.but(guard_at_start=at_start))
    assert (failure.code, words in failure.message) == ("out-of-bounds", True), failure
    line = SOURCE[: SOURCE.index(FORWARD)].count("\n") + 1
    assert failure.location == f"port.c:{line}" or not shutil.which("addr2line")


def test_a_message_from_the_library_is_a_failure(pool, tmp_path):
    failure = failure_with(pool, tmp_path, 'return "no room"')
    assert (failure.code, failure.message) == ("raised", "kvgate_forward failed: no room")


def test_a_crash_costs_one_case(pool, tmp_path):
    target = built(tmp_path, FORWARD, f"    if (layer.window) *(volatile int *)0 = 0;\n{FORWARD}")
    result = replay(pool, target, {Path("a"): CASE.but(window=2), Path("b"): CASE})
    assert [finding.failure.code for finding in result.findings] == ["crashed"]
    assert result.properties["visibility"].passed == 1


def test_a_library_may_refuse_a_case(pool, tmp_path):
    refusal = """
    KVGATE_API const char *kvgate_unsupported(const KvgateBatch *c) {
        return kvgate_number(c, "window") ? "not today" : NULL;
    }"""
    target = built(tmp_path, DECLARATION, DECLARATION + refusal)
    verdicts = pool.map(
        lambda worker, case: worker.run(target, case)[0], [CASE, CASE.but(window=2)]
    )
    assert [verdict.status for verdict in verdicts] == ["passed", "refused"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (DECLARATION, "", "has no KVGATE_DECLARE"),
        ("features=window", "features=windw", "windw"),
        ("dtypes=float32", "device=tpu", "give device=cpu or device=cuda"),
        (
            DECLARATION,
            f"#undef KVGATE_VERSION\n#define KVGATE_VERSION 9\n{DECLARATION}",
            "version 9",
        ),
        ("features=window", "features=page_copy,window", "does not define copy_pages"),
        ("dtypes=float32", "layout=nhd layout=hnd", "layout takes one value"),
        ("*kvgate_forward", "*kvgate_foward", "did you mean 'kvgate_forward'"),
        ("*kvgate_update_cache", "*KVGATE_update_cache", "did you mean 'kvgate_update_cache'"),
        ("*kvgate_update_cache", "*kvgate_copy_pages", "does not declare features=page_copy"),
        (  # as a C++ compiler names a function that lacks KVGATE_API
            "*kvgate_update_cache",
            "*_Z19kvgate_update_cachePK11KvgateBatch",
            "put KVGATE_API before the function",
        ),
    ],
)
def test_a_bad_declaration_is_an_error_that_names_it(pool, tmp_path, old, new, words):
    assert words in replay(pool, built(tmp_path, old, new), {Path(): CASE}).error


def test_a_repeated_declaration_adds_to_the_first(tmp_path):
    target = built(tmp_path, "features=window,softcap", "features=window features=softcap")
    assert load(target.name).capabilities.features == {"window", "softcap", "lse"}


def test_a_file_that_is_no_library_is_an_error(pool, tmp_path):
    (path := tmp_path / "port.so").write_text(SOURCE)
    assert "invalid ELF header" in replay(pool, Target(str(path)), {Path(): CASE}).error
    assert "no such file" in replay(pool, Target(f"{path}.1"), {Path(): CASE}).error
