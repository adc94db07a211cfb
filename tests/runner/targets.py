"""Backends that misbehave toward the runner."""

import ctypes
import os
import time

import torch

import kvgate
from kvgate.core.errors import Violation
from tests.faults import in_numerics, in_visibility, in_writes
from tests.faults.model import Model


class Small(Model):
    capabilities = kvgate.Capabilities(page_sizes=[16], features={"window", "lse"})


class Segfaults(Small):
    def in_window(self, b, distance):
        ctypes.string_at(0)


class Exits(Small):
    def in_window(self, b, distance):
        os._exit(0)


class Aborts(Small):
    def in_window(self, b, distance):
        os.abort()


class Hangs(Small):
    def in_window(self, b, distance):
        time.sleep(1000)


class SlowOnLargeSteps(Small):
    def forward(self, b):
        time.sleep(1000 * (b.max_seq_len > 2**17))
        return super().forward(b)


class CompilesSlowly(Small):
    def forward(self, b):
        exec(compile("time.sleep(1.5)", "torch/utils/cpp_extension.py", "exec"))
        return super().forward(b)


class Chatters(Small):
    def forward(self, b):
        print('{"type": "Died", "status": 0}', flush=True)
        return super().forward(b)


class RefusesEverything(Small):
    def unsupported(self, case):
        return "not today"


class RefusesLongSequences(Small):
    def unsupported(self, case):
        return "too long" if case.max_seq_len > 4 else None


class RefusesADeclaredDtype(Small):
    def unsupported(self, case):
        return "not ported yet" if case.dtype == "bfloat16" else None


class RunsOutOfMemory(Small):
    calls = 0

    def forward(self, b):
        self.calls += 1
        if self.calls > 5:
            raise torch.OutOfMemoryError
        return super().forward(b)


class DecodesOnly(Model):
    capabilities = kvgate.Capabilities(page_sizes=[16], head_sizes=[16], max_query_len=1)


class WrongPast4096Keys(Model):
    capabilities = kvgate.Capabilities(page_sizes=[16], head_sizes=[16], gqa_ratios=[1, 2])

    def loaded(self, b, keys):
        return min(keys, 4096)


class NanInEveryDecode(WrongPast4096Keys):
    added = torch.nan

    def store(self, b, rows, output, keys):
        super().store(b, rows, output + (self.added if len(output) == 1 else 0), keys)


class WrongInEveryDecode(NanInEveryDecode):
    added = 1.0


class RemembersAWindow(Small):
    window = None

    def forward(self, b):
        self.window = b.window = b.window or self.window
        return super().forward(b)


def open_a_file(*_):
    raise OSError("cannot open " + os.fsdecode(b"caf\xe9.bin"))


class RaisesInForward(Small):
    forward = open_a_file


class RaisesInUnsupported(Small):
    unsupported = open_a_file


class RaisesInAPredicate(Small):
    capabilities = kvgate.Capabilities(page_sizes=open_a_file)


class RaisesMarkup(Small):
    def forward(self, b):
        raise ValueError("[bold]\x1b[2J[/nonsense]")


class ReadsUnwrittenScratch(Small):
    def divide(self, acc, total):
        return super().divide(acc + 0 * torch.empty(acc.shape), total)


class OnlyWrites(kvgate.Backend):
    def update_cache(self, batch):
        Model().update_cache(batch)


class FourBugs(
    in_visibility.WindowInclusive,
    in_numerics.SinksDropped,
    in_visibility.KvHeadByRemainder,
    in_writes.NoClamp,
):
    pass


class TwoBugs(in_visibility.WindowInclusive, in_numerics.SinksDropped):
    pass


class HalvesEveryOutput(Small):
    def store(self, b, rows, output, keys):
        super().store(b, rows, output / 2, keys)


class SmallWeightsUnderflowInAWindow(Small):
    def weights(self, b, weights):
        return weights.to(torch.float8_e4m3fn).float() if b.window else weights


class NarrowsADecodesWindowAndIgnoresAWindowOfOne(Small):
    def in_window(self, b, distance):
        if b.window == 1:  # The window is ignored.
            return torch.ones_like(distance, dtype=torch.bool)
        return distance.abs() < b.window - (b.max_query_len == 1)


class StraysInEachKernelUnderAWindow(Small):
    def in_window(self, b, distance):
        kernel = "decode.py:7" if b.max_query_len == 1 else "prefill.py:9"
        raise Violation("out-of-bounds", "it reads before the cache", kernel)


class DecodeDividesByAnEmptySum(in_numerics.DividesByAnEmptySum):
    capabilities = kvgate.Capabilities(page_sizes=[16], features={"lse"}, max_query_len=1)


class SlowOnManySequences(Small):
    def forward(self, b):
        time.sleep(1000 * (len(b.seq_lens) > 20))
        return super().forward(b)
