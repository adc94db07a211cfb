"""A run's findings, verdict and notes in plain text, which every report and pytest share."""

import json
import shlex

from kvgate.core.plural import count
from kvgate.core.verdict import SYMPTOMS, Failure
from kvgate.properties.spec import casefile
from kvgate.runner.result import WATCH, Finding, Result
from kvgate.runner.workers.protocol import DEFAULT_TIMEOUT

_MOST_REFUSALS = 8
_MOST_UNREACHED_LINES = 12
_MOST_CONDITIONS = 4


def verdict(result: Result) -> tuple[str, str]:
    """Return the verdict (PASSED, PARTIAL, FAILED or ERROR) and the sentence that follows it."""
    if result.error is not None:
        return "ERROR", printable(f"{result.target}: {result.error}")
    reasons = [count(len(result.findings), "distinct failure")] if result.findings else []
    reasons += [section.title.lower() for section in result.sections if section.fails]
    summary = f"{count(result.cases, 'case')} on {result.device}, {result.seconds:.0f} s"
    if reasons:
        summary = f"{' and '.join(reasons)} in {summary}"
    if result.unsorted:
        summary += f", with {count(result.unsorted, 'failing case')} not yet sorted"
    if result.known:
        summary += f", apart from {count(len(result.known), 'known failure')}"
    if result.left_out:
        summary += f". {left_out(result)}"
    summary = printable(f"{result.target}: {summary}")
    if not result.passed:
        return "FAILED", summary
    return "PASSED" if result.passed_whole else "PARTIAL", summary


def left_out(result: Result) -> str:
    return printable(f"Not checked: {'; '.join(result.left_out)}")


def lines(result: Result, finding: Finding) -> list[str]:
    """Describe a finding, and end with a line that says how to run it again."""
    if result.profile == WATCH:
        return _in_a_server(finding)
    if not finding.file:
        last = as_case_file(finding)
    elif result.profile == "verify" or SYMPTOMS[finding.failure.code] in ("compile", "shared"):
        last = f"case: {finding.file}"  # `replay` can run neither a port's outputs nor a compiler
    else:
        last = shlex.join(
            ["kvgate", "replay", result.target, finding.file, *replay_options(result)]
        )
    return [*described(finding), f"  {printable(last)}"]


def described(finding: Finding) -> list[str]:
    """Return a finding's headline, and then its details as indented lines."""
    case, failure, original = finding.case, finding.failure, finding.original or finding.case
    size = case.step_text()
    if original.size_text() != case.size_text():
        size += f"  (shrunk from {original.size_text()})"
    body = [size, *_message(failure), *finding.diagnosis.lines]
    if finding.diagnosis.cause != failure.code:
        body.append(f"cause: {finding.diagnosis.cause or 'not known'}")
    if finding.passes:
        body.append("this case passes " + "; ".join(finding.passes))
    if finding.occurrences > 1:
        body.append(f"{count(finding.occurrences, 'case')} failed alike")
    if original != case and (place := case.place_in_capture):
        body.append(place)
    if reached := _reached_by(finding):
        body.append(reached)
    return [_headline(finding), *(f"  {printable(line)}" for line in body + finding.remarks)]


def _in_a_server(finding: Finding) -> list[str]:
    """Describe a watched server's finding, with its step, layer and request as the headline."""
    failure, diagnosis = finding.failure, finding.diagnosis
    body = [f"{failure.code}: {failure.message}", *diagnosis.lines]
    if diagnosis.cause not in (None, failure.code):
        body.append(f"cause: {diagnosis.cause}")
    return [printable(failure.location), *(f"  {printable(x)}" for x in body + finding.remarks)]


def first_sight(result: Result, finding: Finding) -> list[str]:
    """Describe a failure that was just seen. The lines hold its case, in case the run is killed."""
    if result.profile == WATCH:
        place, *details = _in_a_server(finding)
        return [f"kvgate: failed in {place}", *details]
    message = printable(_message(finding.failure)[0])
    return [f"failed: {_headline(finding)}", f"  {message}", f"  {as_case_file(finding)}"]


def _headline(finding: Finding) -> str:
    return f"{finding.case.property}   {finding.case.layer_text()}"


def _message(failure: Failure) -> list[str]:
    location = f"{failure.location}: " if failure.location else ""
    return f"{failure.code}: {location}{failure.message}".splitlines()


def _reached_by(finding: Finding) -> str | None:
    """Say which real models reach a finding. Return None if no model's layer was considered."""
    if (reach := finding.reach) is None:
        return None
    if reach.models:
        words = f"reached by {', '.join(reach.models)}"
        if reach.needs:
            words += f", given {' and '.join(reach.needs)}"
    elif reach.untried:
        words = "not known to be reached by a model of the table"
    else:
        words = "no model of the table reaches it, though another model may"
    if reach.passed:
        words += f"; it passes on the layers of {_some_models(reach.passed)}"
    if reach.untried:
        words += f"; not settled for {_some_models(reach.untried)}"
    return words


def _some_models(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{len(names)} models"


def as_case_file(finding: Finding) -> str:
    """Return a line that holds the whole text of the finding's case file."""
    fields = {"version": casefile.VERSION} | casefile.fields_of(finding.case)
    return f"case: {json.dumps(fields)}"


def replay_options(result: Result) -> list[str]:
    """Return the options that `replay` needs in order to show this run's failures again."""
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


def limits(result: Result) -> list[str]:
    """Return a note for each thing that the run skipped, assumed, excused or only interpreted."""
    notes = [f"stopped early: {result.stopped}"] if result.stopped and not result.error else []
    notes += [f"not checked: {what}" for what in result.unchecked if what != result.error]
    for reason in dict.fromkeys(result.skipped.values()):
        names = [name for name, why in result.skipped.items() if why == reason]
        notes.append(f"skipped {', '.join(names)}: {reason}")
    for reason, cases in list(result.refused.items())[:_MOST_REFUSALS]:
        notes.append(f"refused {count(cases, 'case')}: {reason}")
    for reason, cases in result.inconclusive.items():
        notes.append(f"inconclusive, {count(cases, 'case')}: {reason}")
    if result.assumed:
        notes.append(f"assumed, so not tested (see --strict): {', '.join(result.assumed)}")
    for known in result.known:
        details = [known.failure.code, known.case.layer_text(), *known.remarks]
        notes.append(f"known, {count(known.occurrences, 'case')}: {'; '.join(details)}")
    notes += [f"a known failure no longer fails: {entry}" for entry in result.stale]
    if places := result.unreached[:_MOST_UNREACHED_LINES]:
        if places != result.unreached:
            places.append("more in result.json")
        notes.append(f"lines of the kernels that never ran: {', '.join(places)}")
    if conditions := result.never_met[:_MOST_CONDITIONS]:
        if conditions != result.never_met:
            conditions.append("more in result.json")
        notes.append(f"conditions that always had one outcome: {'; '.join(conditions)}")
    notes += [f"stood in for {what}" for what in result.stand_ins]
    return [printable(note) for note in notes + result.caveats]


def printable(text: str) -> str:
    """Escape control characters, so that a kernel's own message cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
