"""Drive a target through its cases in worker processes, then shrink and group what fails."""
