"""Drive a target through its cases in worker processes, then shrink and group what fails.

`search` chooses the cases, `workers` runs them and `triage` turns their failures into findings. A
`run.Run` joins the three and fills in a `result.Result`, whose verdict `conclusion` decides.
"""
