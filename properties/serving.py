"""A Hypothesis state machine that acts as a server, and writes down what it does.

Its script is then played against the backend as a case like any other: so it runs in a worker,
survives a crash, shrinks, and replays from a file.
"""

from collections.abc import Callable

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from kvgate.core.capabilities import Capabilities
from kvgate.core.case import Case
from kvgate.core.script import Engine

RULES = 6  # that one run applies, at most
_REQUESTS = 4
_index = st.integers(0, 11)


class Server(RuleBasedStateMachine):
    def __init__(
        self,
        capabilities: Capabilities,
        layers: st.SearchStrategy[Case],
        done: Callable[[Case], None],
    ) -> None:
        super().__init__()
        self.most_queries = capabilities.max_query_len or 40
        self.layers, self.done = layers, done
        self.lines: list[str] = []

    @initialize(data=st.data(), length=_index)
    def start(self, data: st.DataObject, length: int) -> None:
        self.layer = data.draw(self.layers)
        self.engine = Engine(self.layer)
        self.admit(length, 0)

    def teardown(self) -> None:
        """Hypothesis switches rules off at random, so end with the riskiest: dirty pages."""
        if self.lines:
            self._decode_all()
            name = max(self.engine.requests, key=lambda name: self.engine.requests[name].length)
            length = self.engine.requests[name].length
            self._do(f"free {name}")
            self._do(f"admit {name} {max(1, length - 1)}")
            self._decode_all()
            self.done(self.layer.but(script=tuple(self.lines)))

    def _do(self, line: str) -> None:
        self.lines.append(line)
        self.engine.apply(line)

    def _request(self, index: int) -> int:
        return list(self.engine.requests)[index % len(self.engine.requests)]

    def _vacancy(self) -> int:
        return min({*range(_REQUESTS)} - {*self.engine.requests})

    def _near_an_edge(self, index: int) -> int:
        page, reach = self.layer.page_size, self.layer.window or self.layer.chunk or 0
        return max(1, (2 * page, page, page + reach, 3)[index % 4] + (-2, 1, -1)[index % 3])

    def _decode_all(self, *others: tuple[int, int]) -> None:
        queries = dict.fromkeys(self.engine.requests, 1) | dict(others)
        if queries:
            self._do("step " + " ".join(f"{name}:{q}" for name, q in queries.items()))

    def has_room(self) -> bool:
        return len(self.engine.requests) < _REQUESTS

    @precondition(has_room)
    @rule(length=_index, chunk=st.integers(0, 40))
    def admit(self, length: int, chunk: int) -> None:
        """With part of its prompt found in a prefix cache, or none of it."""
        name, cold = self._vacancy(), chunk % 2 and not self.engine.cross
        self._do(f"admit {name} {0 if cold else self._near_an_edge(length)}")
        self._decode_all((name, max(1, min(chunk, self.most_queries))))

    @precondition(lambda self: bool(not self.lines[-1].startswith("step") or len(self.lines) % 3))
    @rule()
    def decode(self) -> None:
        self._decode_all()

    @precondition(lambda self: self.most_queries > 1)
    @rule(index=_index, chunk=st.integers(2, 40))
    def prefill_a_chunk(self, index: int, chunk: int) -> None:
        self._decode_all((self._request(index), min(chunk, self.most_queries)))

    @precondition(lambda self: not self.engine.cross)
    @rule(index=_index, drafts=st.integers(1, 5), rejected=st.integers(1, 5))
    def speculate(self, index: int, drafts: int, rejected: int) -> None:
        name, drafts = self._request(index), min(drafts, self.most_queries)
        self._decode_all((name, drafts))
        self._do(f"rollback {name} {min(rejected, drafts)}")

    @precondition(has_room)
    @rule(index=_index, dropped=st.integers(0, 3))
    def share_a_prefix(self, index: int, dropped: int) -> None:
        name = self._request(index)
        length = max(0, self.engine.requests[name].length - dropped)
        self._do(f"fork {name} {self._vacancy()} {length}")

    @precondition(lambda self: self.layer.window or self.layer.chunk)
    @rule()
    def evict(self) -> None:
        for name in list(self.engine.requests):
            self._do(f"evict {name}")

    @rule(index=_index, length=_index, chunk=st.integers(0, 40))
    def finish_and_reuse(self, index: int, length: int, chunk: int) -> None:
        self._do(f"free {self._request(index)}")
        self.admit(length, chunk)
