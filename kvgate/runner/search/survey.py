"""Ask what a target supports, and check how it refuses the settings that it does not."""

import msgspec

from kvgate.core.errors import CannotRun
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool


class Support(msgspec.Struct):
    target: str
    unavailable: str | None = None  # why the target could not be loaded
    declares: dict[str, str] = {}
    reasons: list[str] = []  # why the target does not take the case that was asked about
    faults: list[str] = []
    probed: int = 0
    notes: list[str] = []


def survey(pool: Pool, target: protocol.Target, case: BaseCase | None, audit: bool) -> Support:
    try:
        answer = pool.ask(protocol.Survey(target, case), protocol.Surveyed)
    except CannotRun as error:
        return Support(target.name, str(error))
    probes, wide = answer.probes if audit else {}, msgspec.structs.replace(target, widened=True)
    cases = [case for case, _ in probes.values()]
    verdicts = pool.map(lambda worker, probe: worker.run(wide, probe).verdict, cases)
    faults, notes = [], []
    for (name, (case, refused)), verdict in zip(probes.items(), verdicts, strict=True):
        wrong = verdict.failures and all(failure.code != "raised" for failure in verdict.failures)
        if name not in case.feature_names():  # The probe tries a size, and not a feature.
            if verdict.status == "passed":
                faults.append(f"{name} is refused, though the kernel handles it")
        elif verdict.status == "passed":
            how = "refused" if refused else "not declared"
            notes.append(f"{name} is {how}, though its probe passes")
        elif wrong and not refused:
            faults.append(f"{name} is ignored, not refused: {verdict.failures[0].message}")
    return Support(target.name, None, answer.declares, answer.reasons, faults, len(probes), notes)
