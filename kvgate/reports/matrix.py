"""What each target supports, as a table."""

from rich.table import Table

from kvgate.core.plural import count
from kvgate.reports.findings import printable
from kvgate.reports.terminal import console
from kvgate.runner.search.survey import Support


def show(entries: list[Support], selecting: bool, audited: bool) -> None:
    out, loaded = console(), [entry for entry in entries if not entry.unavailable]
    out.width = max(out.width, 24 + 18 * len(loaded))
    table = Table("", *(entry.target for entry in loaded), box=None, pad_edge=False)
    for row in dict.fromkeys(name for entry in loaded for name in entry.declares):
        table.add_row(row, *(entry.declares.get(row, "-") for entry in loaded))
    out.print(table, "")

    def say(line: str, style: str = "") -> None:
        out.print(printable(line), style=style, soft_wrap=True)

    for entry in entries:
        if entry.unavailable:
            say(f"note: {entry.target} is not available: {entry.unavailable}", "yellow")
    if selecting:
        for entry in loaded:
            say(f"{entry.target}: {'; '.join(entry.reasons) or 'supported'}")
        chosen = next((entry.target for entry in loaded if not entry.reasons), None)
        say(f"selected: {chosen}" if chosen else "no target supports this configuration", "bold")
    if not audited:
        return
    for entry in loaded:
        for fault in entry.faults:
            say(f"FAIL  {entry.target}: {fault}", "red")
        for note in entry.notes:
            say(f"note: {entry.target}: {note}", "yellow")
        if not entry.faults:
            say(f"{entry.target}: nothing wrong in {count(entry.probed, 'probe')}")
