"""Give each finding its stand-alone script and its picture."""

from kvgate.core.errors import CannotRun
from kvgate.reports import findings
from kvgate.reports.replay_script import replay_script
from kvgate.runner.result import Finding, Result
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import OutOfTime, Worker


def illustrate(pool: Pool, target: protocol.Target, result: Result) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    origin = findings.printable(f"Found in {result.target} on {result.device}: {versions}.")

    def add_to(worker: Worker, finding: Finding) -> None:
        lines = [*findings.described(finding), origin]
        if finding.failure.code == "out-of-bounds":
            lines.append("On a GPU, run this under compute-sanitizer with no caching allocator.")
        header = "".join(f"# {line}\n" for line in lines)
        finding.script = header + replay_script(result, finding.case)
        if result.stopped:
            return
        try:
            request = protocol.Illustrate(target, finding.case, finding.failure)
            answer = worker.ask(request, protocol.Illustrated)
        except (CannotRun, OutOfTime):
            worker.replace_server()
        else:
            finding.picture = answer.picture
            if answer.script:
                finding.script = header + answer.script

    pool.map(add_to, [finding for finding in result.findings if not finding.script])
