"""Writes are exact and touch nothing else.

Every step is held to this. These cases add what attention has no meaning for: saturation, and
slot -1 on a live token.
"""

from kvgate.core.case import Case
from kvgate.properties.judges import Judgement
from kvgate.properties.step import Step
from kvgate.properties.subject import Subject


def writes_exactly(subject: Subject, case: Case) -> Judgement:
    return Judgement(Step(subject, case).run(attend=False).failures)
