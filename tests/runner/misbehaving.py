"""Backends made from a name: `wrong_when_long` is wrong on every step that has a long sequence.

A name that ends in `_and_known` has a second fault too, a window that is one key too wide.
"""

import time
from pathlib import Path

import torch

import kvgate
from tests.faults.model import Model

# Each takes the lengths, as (queries, keys), and the window.
TRIGGERS = {
    "always": lambda seqs, window: True,
    "long": lambda seqs, window: any(q and n > 200 for q, n in seqs),
    "prefill": lambda seqs, window: any(q > 1 and n for q, n in seqs),
    "batched": lambda seqs, window: sum(q > 0 < n for q, n in seqs) > 1,
    "unwindowed": lambda seqs, window: window is None,
}
WRONG = ("wrong", "nan", "sometimes", "raises", "hangs")
UNJUDGED = ("refuses", "exhausts")


class Sound(Model):
    capabilities = kvgate.Capabilities(
        dtypes={"float16"}, page_sizes=[16], head_sizes=[16], gqa_ratios=[1], features={"window"}
    )


class Known(Sound):
    def in_window(self, b, distance):
        return distance.abs() <= b.window


class _Misbehaving:
    action, trigger = "", ""
    flag_file: Path  # written whenever a call goes wrong

    def unsupported(self, case):
        refuses = self.action == "refuses" and TRIGGERS[self.trigger](case.seqs, case.window)
        return "not today" if refuses else None

    def forward(self, b):
        output, lse = super().forward(b)
        seqs = [(end - start, keys) for start, end, keys in self.sequences(b)]
        if not TRIGGERS[self.trigger](seqs, b.window):
            return output, lse
        with self.flag_file.with_name("calls").open("a") as calls:  # counted across processes
            calls.write(".")
            number = calls.tell()
        if self.action == "exhausts":
            raise torch.OutOfMemoryError
        if self.action == "sometimes" and number % 7:
            return output, lse
        self.flag_file.touch()
        if self.action == "hangs":
            time.sleep(1000)
        if self.action == "raises":
            raise RuntimeError("not today")
        output[: b.num_actual_tokens] += torch.nan if self.action == "nan" else 1
        return output, lse


def backend(name, flag_file):
    action, _, trigger = name.removesuffix("_and_known").partition("_when_")
    sound = Known if name.endswith("_and_known") else Sound
    if action == "sound":
        return sound
    fields = {"action": action, "trigger": trigger, "flag_file": Path(flag_file)}
    return type(name, (_Misbehaving, sound), fields)
