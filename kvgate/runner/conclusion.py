"""The one place that decides whether a run passed, failed, or did not check enough."""

from kvgate.runner.result import Result

PASSED, FAILED, NOT_CHECKED = 0, 1, 2  # the exit codes


def conclude(result: Result) -> Result:
    """Set a result's verdict from its other fields. A failure outweighs any gap.

    A gap is something that had to be checked and was not, and it gives exit code 2. A part that the
    run was asked to leave out is not a gap, but it makes a pass partial.
    """
    failed = bool(result.findings) or any(section.fails for section in result.sections)
    gaps = [result.stopped] if result.stopped else list(result.unchecked)
    if not result.cases and not result.stopped:
        reasons = [*result.refused, *result.inconclusive, *result.skipped.values(), "no case ran"]
        gaps = [f"nothing was checked: {(gaps or reasons)[0]}"]
    result.passed = not failed and not gaps
    result.passed_whole = result.passed and not result.left_out
    result.error = None if failed or not gaps else gaps[0]
    return result


def exit_code(result: Result) -> int:
    if result.passed:
        return PASSED
    return FAILED if result.error is None else NOT_CHECKED
