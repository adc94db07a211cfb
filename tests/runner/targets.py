"""Backends that misbehave toward the runner."""

import ctypes
import os
import time

import torch

import kvgate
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
