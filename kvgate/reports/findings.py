"""A finding in plain text, for a terminal and for pytest alike."""

import json
import shlex

from kvgate.core.plural import count
from kvgate.core.verdict import SYMPTOMS, Failure
from kvgate.models.reach import Reach
from kvgate.properties.spec import casefile
from kvgate.runner import case_words
from kvgate.runner.result import Finding, Result
from kvgate.runner.workers.protocol import DEFAULT_TIMEOUT

_MOST_PLACES = 12


def replay_command(result: Result, finding: Finding) -> str:
    words = ["kvgate", "replay", result.target, finding.file]
    if result.profile == "verify" or SYMPTOMS[finding.failure.code] in ("compile", "shared"):
        return f"case: {finding.file}"
    return shlex.join(words + replay_options(result))


def replay_options(result: Result) -> list[str]:
    """The options without which a failure might not come back."""
    words = ["--source", result.source] if result.source else []
    if result.strict:
        words.append("--strict")
    if result.sanitize:
        words += ["--sanitize", result.sanitize]
    if result.arch:
        words += ["--arch", result.arch]
    if result.timeout not in (None, DEFAULT_TIMEOUT):
        words += ["--timeout", f"{result.timeout:g}"]
    if result.asked_device != "auto":
        words += ["--device", result.asked_device]
    return words


def first_sight(finding: Finding) -> list[str]:
    """A failure as it was seen, with all that is needed to run it again."""
    case, failure = finding.case, finding.failure
    seen = f"failed: {case.property}   {case_words.layer(case)}"
    said = f"  {failure.code}: {_where(failure)}{failure.message.splitlines()[0]}"
    return [seen, printable(said), f"  {as_case_file(finding)}"]


def as_case_file(finding: Finding) -> str:
    """The content of a case file, on one line."""
    fields = {"version": casefile.VERSION} | casefile.fields_of(finding.case)
    return f"case: {json.dumps(fields)}"


def _where(failure: Failure) -> str:
    return f"{failure.location}: " if failure.location else ""


def verdict(result: Result) -> tuple[str, str]:
    """One word, and what goes after it."""
    if result.error is not None:
        return "ERROR", printable(f"{result.target}: {result.error}")
    reasons = [count(len(result.findings), "distinct failure")] if result.findings else []
    reasons += [section.title.lower() for section in result.sections if section.fails]
    ran = f"{count(result.cases, 'case')} on {result.device}, {result.seconds:.0f} s"
    summary = (
        f"{result.target}: {' and '.join(reasons)} in {ran}"
        if reasons
        else f"{result.target}: {ran}"
    )
    if result.known:
        summary += f", apart from {count(len(result.known), 'known failure')}"
    if result.left_out:
        summary += f". {left_out(result)}"
    if not result.passed:
        return "FAILED", printable(summary)
    return "PASSED" if result.passed_whole else "PARTIAL", printable(summary)


def left_out(result: Result) -> str:
    return printable(f"Not checked: {'; '.join(result.left_out)}")


def lines(result: Result, finding: Finding) -> list[str]:
    """As `described`, and then how to run it again."""
    again = replay_command(result, finding) if finding.file else as_case_file(finding)
    return [*described(finding), f"  {printable(again)}"]


def described(finding: Finding) -> list[str]:
    """The first line is the headline, without its FAIL."""
    case, failure, original = finding.case, finding.failure, finding.original or finding.case
    size = case_words.step(case)
    if original != case:
        size += f"  (shrunk from {case_words.size(original)})"
    body = [
        size,
        *f"{failure.code}: {_where(failure)}{failure.message}".splitlines(),
        *finding.diagnosis.lines,
    ]
    if finding.diagnosis.cause != failure.code:
        body.append(f"cause: {finding.diagnosis.cause or 'not known'}")
    if finding.passes:
        body.append("this case passes " + "; ".join(finding.passes))
    if finding.occurrences > 1:
        body.append(f"{count(finding.occurrences, 'case')} failed alike")
    if original != case and (place := case_words.place_in_capture(case)):
        body.append(place)
    if finding.reach:
        body.append(reached_by(finding.reach))
    body += finding.remarks
    return [
        f"{case.property}   {case_words.layer(case)}",
        *(f"  {printable(line)}" for line in body),
    ]


def reached_by(reach: Reach) -> str:
    """Which of the table's models reach a finding."""
    if reach.models:
        parts = [f"reached by {', '.join(reach.models)}"]
        if reach.needs:
            parts[0] += f", given {' and '.join(reach.needs)}"
    elif reach.untried:
        parts = ["not known to be reached by a model of the table"]
    else:
        parts = ["no model of the table reaches it"]
    if reach.passed:
        parts.append(f"it passes on the layers of {_some_models(reach.passed)}")
    if reach.untried:
        parts.append(f"not settled for {_some_models(reach.untried)}")
    return "; ".join(parts)


def _some_models(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{len(names)} models"


def limits(result: Result) -> list[str]:
    """Whatever was skipped, assumed or only interpreted."""
    skipped: dict[str, list[str]] = {}
    for name, reason in result.skipped.items():
        skipped.setdefault(reason, []).append(name)
    notes = [
        *([f"stopped early: {result.stopped}"] if result.stopped and not result.error else []),
        *(f"not checked: {what}" for what in result.unchecked if what != result.error),
        *(f"skipped {', '.join(names)}: {reason}" for reason, names in skipped.items()),
        *(
            f"refused {count(n, 'case')}: {reason}"
            for reason, n in list(result.refused.items())[:8]
        ),
        *(
            f"inconclusive, {count(n, 'case')}: {reason}"
            for reason, n in result.inconclusive.items()
        ),
        *(
            [f"assumed, so not tested (see --strict): {', '.join(result.assumed)}"]
            if result.assumed
            else []
        ),
        *(
            f"known, {count(each.occurrences, 'case')}: "
            + "; ".join([each.failure.code, case_words.layer(each.case), *each.remarks])
            for each in result.known
        ),
        *(f"a known failure no longer fails: {entry}" for entry in result.stale),
        *_never_ran(result.unreached),
        *(f"stood in for {what}" for what in result.stand_ins),
        *result.caveats,
    ]
    return [printable(note) for note in notes]


def _never_ran(places: list[str]) -> list[str]:
    shown = (
        places if len(places) <= _MOST_PLACES else [*places[:_MOST_PLACES], "more in result.json"]
    )
    return [f"lines of the kernels that never ran: {', '.join(shown)}"] if places else []


def printable(text: str) -> str:
    """A kernel's own words must not drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
