"""Decide which steps are recorded and which are sampled, so that the watch keeps to its budget."""

import time

# The rest of the budget is for the taps inside graphs, unrecorded steps and the sending thread.
_SHARE_FOR_RECORDING = 0.4
_BURST = 0.25  # Recording may run this many seconds ahead of its share.
_COPY_SPEED = 20e9  # bytes a second, from a GPU to the host
_BETWEEN_SAMPLES = 0.2  # seconds
_BACKLOG_FOR_A_SAMPLE = 0.1


class Pacer:
    """Records in bursts, since a request can be judged only if all its steps so far were recorded.

    A burst ends when it has used up its time, or when the judge has fallen behind. The next begins
    when both have fully recovered.
    """

    def __init__(self, budget: float) -> None:
        self._share = budget * _SHARE_FOR_RECORDING
        self._credit, self._credited_at = _BURST, time.monotonic()
        self._is_resting = False
        # When a step was last sampled, by whether the step had a prefill.
        self._sampled_at = {True: -_BETWEEN_SAMPLES, False: -_BETWEEN_SAMPLES}

    def may_record(self, backlog: float) -> bool:
        now = time.monotonic()
        self._credit = min(_BURST, self._credit + self._share * (now - self._credited_at))
        self._credited_at = now
        if self._credit <= 0 or backlog >= 1:
            self._is_resting = True
        elif self._credit == _BURST and backlog == 0:
            self._is_resting = False
        return not self._is_resting

    def may_sample(self, has_prefill: bool, backlog: float) -> bool:
        """Steps with a prefill are rare, so they have a clock of their own."""
        now = time.monotonic()
        if (
            backlog > _BACKLOG_FOR_A_SAMPLE
            or now < self._sampled_at[has_prefill] + _BETWEEN_SAMPLES
        ):
            return False
        self._sampled_at[has_prefill] = now
        return True

    def charge(self, seconds: float, copied_bytes: int) -> None:
        self._credit -= seconds + copied_bytes / _COPY_SPEED
