"""The commands that decide which cases to run.

`check` plans the gate's cases for each property, and asks `following` for cases that are steered by
the target's comparisons. `fuzz` starts from that plan and keeps drawing further cases. It asks
`steering` what to try next, and `campaign` saves its progress. `replay` reruns saved cases. These
three each drive a `Run`. `survey` asks what a target supports, for `kvgate backends`.
"""
