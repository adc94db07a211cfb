"""A finding in another project's kernel becomes a script that calls that project directly."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from kvgate import Backend, Case
from kvgate.engines.peer import Peer
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from tests import helpers


def test_the_script_calls_the_function_that_an_adapter_calls_through_its_peer(monkeypatch):
    project = ModuleType("other_project")
    exec("def attend(output):\n    return output.fill_(9)", vars(project))
    monkeypatch.setitem(sys.modules, project.__name__, project)

    class Adapter(Backend):
        def forward(self, batch):
            return Peer(project.__name__, "any version").call(project.attend, output=batch.output)

    backend, case = Adapter(), Case(seqs=[(1, 3)])
    failure = helpers.verdict(backend, case).failures[0]
    target = SimpleNamespace(name="other", source=None, package=project.__name__)
    tested = BackendUnderTest(backend, backend.capabilities)
    script = operations.of(case).script(tested, case, failure, target)
    assert "result = peer.attend(" in script
    with pytest.raises(AssertionError, match="kernel:"):
        exec(script, {})
