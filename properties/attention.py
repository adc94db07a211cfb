"""Attention agrees with the oracle."""

from kvgate.core.case import Case
from kvgate.properties.judges import Judgement, judge_lse, judge_output
from kvgate.properties.step import Step
from kvgate.properties.subject import Subject


def agrees_with_oracle(subject: Subject, case: Case) -> Judgement:
    return judge_step(Step(subject, case).run())


def judge_step(step: Step) -> Judgement:
    result = judge_output(step.case, step.output, step.expected, step.roundoff)
    if step.lse is not None:
        lse = judge_lse(step.case, step.lse, step.expected)
        result.margins |= lse.margins
        # Whatever spoils the output spoils its LSE too, and is not a second failure.
        result.failures = result.failures or lse.failures
    result.failures = step.failures + result.failures
    return result
