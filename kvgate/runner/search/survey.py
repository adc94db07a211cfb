"""What targets support, which one a configuration selects, and how they refuse the rest."""

from typing import NamedTuple

import msgspec

from kvgate.core.errors import CannotRun
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool


class Entry(NamedTuple):
    target: str
    unavailable: str | None = None
    declares: dict[str, str] = {}  # noqa: RUF012
    reasons: list[str] = []  # noqa: RUF012
    faults: list[str] = []  # noqa: RUF012
    probed: int = 0
    notes: list[str] = []  # noqa: RUF012


def survey(pool: Pool, target: protocol.Target, case: BaseCase | None, audit: bool) -> Entry:
    try:
        answer = pool.ask(protocol.Survey(target, case), protocol.Surveyed)
    except CannotRun as error:
        return Entry(target.name, str(error))
    probes, wide = answer.probes if audit else {}, msgspec.structs.replace(target, widened=True)
    cases = [case for case, _ in probes.values()]
    verdicts = pool.map(lambda worker, probe: worker.run(wide, probe).verdict, cases)
    faults, notes = [], []
    for (name, (case, refused)), verdict in zip(probes.items(), verdicts, strict=True):
        wrong = verdict.failures and all(failure.code != "raised" for failure in verdict.failures)
        if name not in case.feature_names():  # It is a size.
            if verdict.status == "passed":
                faults.append(f"{name} is refused, though the kernel handles it")
        elif verdict.status == "passed":
            how = "refused" if refused else "not declared"
            notes.append(f"{name} is {how}, though its probe passes")
        elif wrong and not refused:
            faults.append(f"{name} is ignored, not refused: {verdict.failures[0].message}")
    return Entry(target.name, None, answer.declares, answer.reasons, faults, len(probes), notes)
