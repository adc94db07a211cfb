"""A random server, which writes down what it does as the script of a life cycle.

The script is a case like any other. It runs in a worker, shrinks, and replays from a file.
"""

from collections.abc import Callable, Iterator

from kvgate.core.choices import Choices

from ..capabilities import Capabilities
from ..case import Case
from ..checks.life_cycle import can_be_served
from ..rules import LIFE_CYCLE_HAZARDS
from ..script import MAX_NUMBER, Engine
from . import drawing

_MOST_ACTIONS = 6  # in one script
_MOST_REQUESTS = 4
_BEFORE, _AFTER = 3, 2  # how many steps are run up to a size, and how many past it
_LONGEST_PROMPT = 3000  # This keeps a script within its limit on tokens.


def life_cycle(choices: Choices, layer: Case, capabilities: Capabilities) -> Case:
    layer = _without_script(choices, layer, capabilities)
    server = _Server(choices, layer, capabilities.max_query_len or 40)
    server.admit()
    for _ in range(choices.integer(0, _MOST_ACTIONS)):
        choices.pick(server.possible_actions())()
    server.reuse_the_most_pages()
    return layer.but(script=server.lines)


def across(choices: Choices, layer: Case, c: Capabilities, size: int) -> Iterator[Case]:
    """Yield a life cycle whose decodes pass a size, in equal batches on both sides of it.

    A backend may keep something from the earlier steps that is stale in the later ones.
    """
    if can_be_served(layer) and layer.queries_are_keys and _BEFORE < size <= MAX_NUMBER:
        lines = [f"admit 0 {size - _BEFORE}", "admit 1 3", *["step 0:1 1:1"] * (_BEFORE + _AFTER)]
        yield _without_script(choices, layer, c).but(script=lines, inputs="keyed_census")


def across_declared_sizes(
    choices: Choices, layers: list[Case], c: Capabilities, longest: int
) -> Iterator[Case]:
    """Yield a life cycle across the largest page, window, chunk and list of keys that is drawn."""
    served = [layer for layer in layers if can_be_served(layer) and layer.queries_are_keys]
    served.sort(key=lambda layer: (len(layer.features), layer.elements))

    def sizes(layer: Case) -> dict[str, int]:
        listed = (layer.topk or 0) * layer.topk_block
        window, chunk = layer.window or 0, layer.chunk or 0
        return {"page": layer.page_length, "window": window, "chunk": chunk, "listed": listed}

    for name in sizes(Case()):
        fitting = [layer for layer in served if sizes(layer)[name] <= longest]
        if layer := max(fitting, key=lambda each: sizes(each)[name], default=None):
            yield from across(choices, layer, c, sizes(layer)[name])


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
