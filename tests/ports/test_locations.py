"""An exception is reported with its path and traceback, in the same words on every machine."""

from kvgate import Case
from kvgate.runner.workers.protocol import Target

FILES = {
    "mine/__init__.py": "",
    "mine/ops/__init__.py": "",
    "mine/ops/attention.py": "def attend(batch):\n    assert batch.window\n",
    "mine/attention.py": """import kvgate
from mine.ops.attention import attend

class Mine(kvgate.Backend):
    def forward(self, batch):
        return attend(batch)
""",
}


def failure_in(pool, root):
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    target = Target(f"{root}/mine/attention.py:Mine")
    (ran,) = pool.map(lambda worker, case: worker.run(target, case), [Case(seqs=[(1, 3)])])
    return ran.verdict.failures[0]


def test_an_exception_has_its_path_and_traceback_wherever_the_tree_lies(pool, tmp_path):
    failure = failure_in(pool, tmp_path / "base")
    assert failure.location == "mine/ops/attention.py:2"
    assert failure.message.splitlines() == [
        "AssertionError",
        "traceback, most recent call last:",
        "  mine/attention.py:6, in forward: return attend(batch)",
        "  mine/ops/attention.py:2, in attend: assert batch.window",
    ]
    assert failure_in(pool, tmp_path / "some/candidate") == failure
