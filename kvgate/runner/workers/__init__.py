"""The processes that run cases, and the messages that a run exchanges with them.

In the run's own process, `scheduler` queues cases and `pool` lends a worker to each job. A worker
is a `process.Process` on this machine, or is reached through `hosts`. The `Process` sends the
requests of `protocol`, and turns a crash or a hang into a verdict.

Inside a worker, `worker` imports torch once and forks a server, which it replaces whenever that
server dies. `server` loads the target and reports when the target's code is running, and `answers`
does what each request asks. The other files each help one of these.
"""
