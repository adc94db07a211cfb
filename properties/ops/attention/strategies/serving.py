"""A random server, which writes down what it does as the script of a life cycle.

The script is a case like any other. It runs in a worker, shrinks, and replays from a file.
"""

from collections.abc import Callable

from kvgate.core.choices import Choices

from ..capabilities import Capabilities
from ..case import Case
from ..rules import LIFE_CYCLE_HAZARDS
from ..script import Engine
from . import drawing

_MOST_ACTIONS = 6  # in one script
_MOST_REQUESTS = 4
_LONGEST_PROMPT = 3000  # This keeps a script within its limit on tokens.


def life_cycle(choices: Choices, layer: Case, capabilities: Capabilities) -> Case:
    layer = _without_script(choices, layer, capabilities)
    server = _Server(choices, layer, capabilities.max_query_len or 40)
    server.admit()
    for _ in range(choices.integer(0, _MOST_ACTIONS)):
        choices.pick(server.possible_actions())()
    server.reuse_the_most_pages()
    return layer.but(script=server.lines)


def _without_script(choices: Choices, layer: Case, c: Capabilities) -> Case:
    usable = [name for name in LIFE_CYCLE_HAZARDS if not c.waives(name)]
    case = layer.but(
        property="life_cycle",
        inputs=choices.pick(("keyed_census", "randn")),
        kv_heads=c.kv_heads_near(min(layer.kv_heads, 2)),
        hazards=[name for name in usable if choices.sometimes(3)],
        seed=choices.integer(0, 2**16),
        **drawing.cache_scales(choices, layer),
    )
    return case.with_turn(case.seed)


class _Server:
    def __init__(self, choices: Choices, layer: Case, most_queries: int) -> None:
        self.choices, self.layer, self.most_queries = choices, layer, most_queries
        self.engine = Engine(layer)
        self.lines: list[str] = []

    def possible_actions(self) -> list[Callable[[], None]]:
        actions: list[Callable[[], None]] = [self.decode, self.finish_and_reuse]
        if len(self.engine.requests) < _MOST_REQUESTS:
            actions += [self.admit, self.share_a_prefix]
        if self.most_queries > 1:
            actions.append(self.prefill_a_chunk)
        if not self.engine.cross:
            actions.append(self.speculate)
        if self.layer.window or self.layer.chunk:
            actions.append(self.evict)
        return actions

    def decode(self, *others: tuple[int, int]) -> None:
        """Run one step. `others` gives some requests a number of queries, and the rest decode."""
        queries = dict.fromkeys(self.engine.requests, 1) | dict(others)
        self._do("step " + " ".join(f"{name}:{q}" for name, q in queries.items()))

    def admit(self) -> None:
        """Admit a request, and run its prefill. A prefix cache may hold a part of its prompt."""
        name, cold = self._unused_name(), self.choices.sometimes(2) and not self.engine.cross
        self._do(f"admit {name} {0 if cold else self._near_an_edge()}")
        self.decode((name, self._queries(1, 40)))

    def prefill_a_chunk(self) -> None:
        self.decode((self._request(), self._queries(2, 40)))

    def speculate(self) -> None:
        name, tokens = self._request(), self._queries(1, 5)
        self.decode((name, tokens))
        self._do(f"rollback {name} {self.choices.integer(1, tokens)}")

    def share_a_prefix(self) -> None:
        name = self._request()
        length = self.engine.requests[name].length - self.choices.integer(0, 3)
        self._do(f"fork {name} {self._unused_name()} {max(0, length)}")

    def evict(self) -> None:
        for name in list(self.engine.requests):
            self._do(f"evict {name}")

    def finish_and_reuse(self) -> None:
        self._do(f"free {self._request()}")
        self.admit()

    def reuse_the_most_pages(self) -> None:
        """End the script with the riskiest action, which is a new request in dirty pages."""
        self.decode()
        name, longest = max(self.engine.requests.items(), key=lambda item: item[1].length)
        self._do(f"free {name}")
        self._do(f"admit {name} {max(1, longest.length - 1)}")
        self.decode()

    def _do(self, line: str) -> None:
        self.lines.append(line)
        self.engine.apply(line)

    def _request(self) -> int:
        return self.choices.pick(self.engine.requests)

    def _unused_name(self) -> int:
        return min({*range(_MOST_REQUESTS)} - {*self.engine.requests})

    def _queries(self, least: int, most: int) -> int:
        return min(self.choices.integer(least, most), self.most_queries)

    def _near_an_edge(self) -> int:
        page, reach = self.layer.page_size, self.layer.window or self.layer.chunk or 0
        length = self.choices.pick((3, page, 2 * page, page + reach))
        return max(1, min(length, _LONGEST_PROMPT) + self.choices.pick((1, -1, -2)))
