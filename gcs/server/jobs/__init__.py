"""Jobs: their records, the driving of their ranks, their output and their files.

service     the RPCs; `submission` validates a job, and `log_reads` serves output
controller  submission, dependencies, arrays and cancellation; steps the jobs that have news
runner      drives one job's state machine, through the `dialer`
table       the records, live and ended
spool       the daemon's own disk, with one budget for `logs` and `snapshots`
"""
