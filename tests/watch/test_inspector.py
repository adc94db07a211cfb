"""The judging half of a watch, on records that are made up here, with no engine."""

from unittest import mock

import pytest
import torch

from kvgate.reference import fp8
from kvgate.runner.conclusion import conclude, exit_code
from kvgate.runner.run import Progress
from kvgate.watch.in_server.pacing import Pacer
from kvgate.watch.inspector import FROM_ELSEWHERE, Inspector
from kvgate.watch.messages import Greeting, Layer, Orders, Step
from kvgate.watch.sample import NO_ROOM_FOR_KEYS, NOT_RECORDED
from kvgate.watch.summary import Summary

PAGE, SLOTS, SIZE = 4, 400, 32
SETTINGS = {"scale": SIZE**-0.5, "window": None, "chunk": None, "alibi_slopes": None}


class Server:
    """Plays one worker with one layer, whose kernel is right for whatever its cache holds."""

    def __init__(self, kv_dtype="auto", most_bytes=2**20, sees_every_write=True):
        layer = Layer("attn", "X", "attn", 0, PAGE, SLOTS, kv_dtype, SETTINGS)
        self.greeting = Greeting("model", "0", "cpu", 0, 1, [layer], ["attn"], {}, sees_every_write)
        self.inspector = Inspector(self.greeting, most_bytes, "cpu", everything=True)
        self.cache, self.steps, self.missed = torch.zeros(2, SLOTS, 1, SIZE), 0, []
        self.scale, self.store = torch.tensor(1.0), lambda rows: rows
        self.reads_new_rows_exactly = False
        torch.manual_seed(0)

    def run(self, text, first, pages, is_new=True, is_recorded=True):
        """Compute a request's tokens from `first` on, and return what the judge said."""
        self.steps += 1
        positions, table = torch.arange(len(text)), torch.tensor(pages)
        slots = table[positions // PAGE] * PAGE + positions % PAGE
        query, *new = torch.randn(3, len(text) - first, 1, SIZE).bfloat16()
        self.cache[:, slots[first:]] = self.store(torch.stack(new)).float()
        read = self.cache[:, slots]
        if self.reads_new_rows_exactly:
            read[:, first:] = torch.stack(new)
        output = torch.nn.functional.scaled_dot_product_attention(
            query[:, 0].float(), *read[:, :, 0], attn_mask=positions[first:, None] >= positions
        )
        if not is_recorded:
            self.missed += slots[first:].tolist()
            return None
        tensors = {
            "starts": torch.tensor([0, len(query)]),
            "tokens": torch.tensor(text[first:]),
            "positions": positions[first:],
            "slots": slots[None, first:],
            "sums": torch.zeros(1, len(query)),
            "missed.0": torch.isin(torch.arange(SLOTS), torch.tensor(self.missed)),
            "table.0": table[None],
        }
        own = {"query": query, "key": new[0], "value": new[1], "output": output[:, None].bfloat16()}
        own |= dict.fromkeys(("k_scale", "v_scale"), self.scale)
        tensors |= {f"attn.{name}": x for name, x in own.items()}
        self.step = Step(self.steps, ["r"], {"r": text} if is_new else {}, [], (0, 1), 0, False)
        self.missed = []
        (self.seen,) = self.inspector.see(self.step, tensors)
        return self.seen.diagnosis.cause or self.seen.verdict.reason or self.seen.verdict.status


TEXT, OTHER = list(range(10)), list(range(50, 60))


def test_a_prefix_hit_is_judged_on_the_copy_that_it_got():
    server = Server()
    assert server.run(TEXT, 0, [1, 2, 3]) == server.run(TEXT, 0, [4, 5, 6]) == "passed"
    assert server.run(TEXT, 8, [1, 5, 7]) == "passed"


@pytest.mark.parametrize(
    ("pages", "cause"), [([1, 5, 7], "foreign-key"), ([1, 9, 7], "unwritten-key")]
)
def test_a_hit_on_a_wrong_page_fails_unless_pages_may_come_from_elsewhere(pages, cause):
    for server, outcome in ((Server(), cause), (Server(sees_every_write=False), FROM_ELSEWHERE)):
        server.run(TEXT, 0, [1, 2, 3])
        server.run(OTHER, 0, [4, 5, 6])
        assert server.run(TEXT, 8, pages) == outcome


def test_a_hit_on_generated_tokens_needs_those_very_tokens():
    server = Server()
    server.run(TEXT[:6], 0, [1, 2])
    assert server.run([*TEXT[:6], 77, 78], 6, [1, 2], is_new=False) == "passed"  # drafts
    assert server.run(TEXT, 8, [1, 2, 3]) == "foreign-key"


def test_what_was_computed_while_the_watch_rested_is_no_alarm():
    server = Server()
    server.run(TEXT, 0, [1, 2, 3])
    server.run(OTHER, 0, [4, 5, 6])
    server.run(TEXT, 0, [4, 5, 6], is_recorded=False)
    assert server.run([*TEXT, 10], 10, [4, 5, 6], is_new=False) == NOT_RECORDED
    assert server.run(TEXT, 8, [4, 5, 7]) == NOT_RECORDED
    assert server.run(TEXT, 8, [1, 2, 8]) == "passed"


def test_a_small_ledger_keeps_a_popular_prefix_and_forgets_the_rest():
    server = Server(most_bytes=60 * (4 * SIZE + 24))
    server.run(OTHER, 0, [4, 5, 6])
    server.run(TEXT, 0, [1, 2, 3])
    assert {server.run(TEXT, 8, [1, 2, 10 + n]) for n in range(60)} == {"passed"}
    assert server.run(OTHER, 8, [4, 5, 7]) == NO_ROOM_FOR_KEYS


@pytest.mark.parametrize(
    ("orders", "most_bytes", "code"),
    [
        ({"budget": None}, 2**20, 0),
        ({"budget": None}, 2000, 2),
        ({"budget": 0.05}, 2000, 0),
        ({"budget": 0.05, "layers": [7]}, 2**20, 2),
    ],
)
def test_a_watch_does_not_pass_without_what_it_was_asked_to_judge(
    tmp_path, orders, most_bytes, code
):
    server, summary = (
        Server(most_bytes=most_bytes),
        Summary(Orders("", **orders), tmp_path, Progress()),
    )
    worker = summary.add_worker(server.greeting)
    for text in (TEXT, TEXT * 3):
        server.run(text, 0, range(1, 9))
        summary.add_step(worker, server.step)
        summary.add(worker, server.step, server.seen)
    assert exit_code(conclude(summary.finish([]))) == code


@pytest.mark.parametrize(
    ("factor", "reads_exactly", "is_right"),
    [(1, False, True), (1 + 1e-7, False, True), (1, True, True), (1.2, False, False)],
)
def test_an_fp8_cache_may_round_ties_either_way_but_not_use_another_scale(
    factor, reads_exactly, is_right
):
    server = Server("float8_e4m3fn")
    server.scale, server.reads_new_rows_exactly = torch.tensor(0.75), reads_exactly
    server.store = lambda x: fp8.quantize(x, torch.float8_e4m3fn, 0.75 * factor).float() * 0.75
    outcomes = {server.run(TEXT, 0, [1, 2, 3]), server.run(TEXT, 8, [1, 2, 4])}
    assert (outcomes == {"passed"}) == is_right


@pytest.mark.parametrize("cost", [0.0001, 0.001, 0.005])
def test_recording_keeps_within_its_budget_and_comes_in_long_bursts(cost):
    now, recorded = 0.0, []
    with mock.patch("time.monotonic", lambda: now):
        pacer = Pacer(budget=0.05)
        for _ in range(30_000):
            now += 0.01
            recorded.append(pacer.may_record(backlog=0))
            pacer.charge(cost * recorded[-1], 0)
    assert 0.009 < cost * sum(recorded) / now < 0.025
    assert all(recorded[:50])
