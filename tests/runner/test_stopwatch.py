"""A kernel's timeout counts the time in which it runs or sleeps, and no other."""

from types import SimpleNamespace

from kvgate.runner.workers import stopwatch


def test_the_wait_for_a_core_is_left_out_even_after_the_process_has_ended(tmp_path, monkeypatch):
    statistics, now = tmp_path / "schedstat", 100.0
    monkeypatch.setattr(stopwatch, "Path", lambda _: statistics)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: now))
    statistics.write_text("5000000000 2000000000 7\n")  # nanoseconds run and waited, and turns
    watch = stopwatch.Stopwatch(1)

    now += 10
    statistics.write_text("6000000000 9000000000 40\n")
    assert watch.seconds() == 3

    now += 1
    statistics.unlink()
    assert watch.seconds() == 4
