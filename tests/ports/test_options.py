"""`--arch` poses a GPU for a user's own launcher, and an option with no effect is refused."""

from pathlib import Path

import pytest
import torch

from kvgate import Case
from kvgate.core.errors import CannotRun
from kvgate.runner.search.replay import replay
from kvgate.runner.workers.protocol import Describe, Target, Unable
from kvgate.runner.workers.server import Server
from tests.faults.model import Model
from tests.helpers import needs_triton
from tests.ports.in_process import kvgate_here


class AsksTorch(Model):
    """It is wrong on an H100 alone."""

    def is_hopper(self, b):
        index = torch.cuda.current_device()
        with torch.cuda.device(b.query.device):
            torch.cuda.synchronize()
            return not torch.version.hip and torch.cuda.get_device_capability(index)[0] == 9

    def scale(self, b):
        return b.scale * (2 if self.is_hopper(b) else 1)


class AsksIfThereIsOne(AsksTorch):
    def is_hopper(self, b):
        return torch.cuda.is_available() and bool(torch.version.cuda) and super().is_hopper(b)


class AsksTriton(AsksTorch):
    def is_hopper(self, b):
        import triton

        return triton.runtime.driver.active.get_current_target().arch == 90


CASE = Case(property="accuracy", inputs="peaked", seqs=[(2, 9)])


def verdict_as(pool, backend, arch):
    target = Target(f"{backend.__module__}:{backend.__name__}", arch=arch)
    return pool.map(lambda worker, case: worker.run(target, case).verdict, [CASE])[0]


@pytest.mark.parametrize(
    "backend", [AsksTorch, AsksIfThereIsOne, pytest.param(AsksTriton, marks=needs_triton)]
)
def test_a_launcher_takes_the_path_of_the_posed_gpu(pool, backend):
    statuses = [verdict_as(pool, backend, arch).status for arch in ("sm80", "sm90", "gfx942")]
    assert statuses == ["passed", "failed", "passed"]


def test_without_arch_a_launcher_that_asks_is_told_of_it(pool):
    with pytest.raises(CannotRun, match=r"needs a GPU.*give --arch"):
        verdict_as(pool, AsksTorch, None)


@pytest.mark.parametrize(
    ("target", "arch", "words"),
    [
        ("triton", "sm80", "the same code paths for every GPU"),
        ("aiter", "sm90", "gfx942, gfx950, gfx1100 only"),
        ("port.so", "sm90", "a shared library cannot be told"),
    ],
)
def test_arch_is_refused_where_it_has_no_effect(pool, target, arch, words):
    assert words in replay(pool, Target(target, arch=arch), {Path(): CASE}).error


def test_arch_is_refused_if_the_target_never_asks(pool):
    def error_of(name):
        return replay(pool, Target(f"{__name__}:{name}", arch="sm80"), {Path(): CASE}).error

    assert error_of("AsksTorch") is None
    assert "never asked about its GPU" in error_of("Model")


def test_arch_is_refused_on_a_real_gpu():
    server = Server("cuda", 0, lambda event: None)
    server._device = "cuda:0"  # as if it had started there
    reply = server.answer(Describe(Target("mine.py:Mine", arch="sm80")))
    assert isinstance(reply, Unable) and "add --device cpu" in reply.reason


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("export --device cuda", "--device does not apply"),
        ("export --timeout 5", "--timeout does not apply"),
        ("export --source .", "--source does not apply"),
        ("export --writes --declare attn_types=encoder", "--writes does not apply"),
        ("export reference --declare features=window", "not both"),
        ("compile --device cuda", "--device does not apply"),
        ("backends --out results", "--out does not apply"),
        ("backends --timeout 5", "--timeout does not apply"),
        ("backends reference --source .", "--source does not apply"),
        ("backends reference --arch sm90", "--arch does not apply"),
    ],
)
def test_an_option_that_a_command_cannot_use_is_refused(command, words, tmp_path):
    run = kvgate_here(*command.split(), cwd=tmp_path)
    assert (run.exit_code, words in run.output) == (2, True), run.output
