"""Turn many failing cases into a few findings, and decide which findings are already known.

`triage` receives each failure. It asks `excuses` whether the failure is known, and compares it with
the `signature` of each earlier finding. A failure that matches neither goes to `investigation`,
which shrinks it with `shrink`, diagnoses it, and gives it a signature. `groups` merges the findings
that are one bug. `form` recognises a finding on the layers of real models. `witnesses` records the
cases around a finding for a known-failures file.
"""
