"""Runs tasks and ranks in the node's bundles.

service      the RPCs, which come straight from submitters
holder       follows the daemon's assignments
runtime      one group on this node: its bundles, the work that waits for them, and its notice
bundle       what is in use of one bundle, and its idle workers; `memory` enforces its limit
queues       one submitter's tasks: each is a `task`, and a `reservation` prevents starvation
functions    those that a submitter has sent once for many tasks
launches     this node's part of a gang; see also `ranks`, `output`, `barriers` and `exec_session`
launch_table the launches that are remembered until their driver has taken their endings
folders      where work starts; `chunks` unpacks snapshots, and `leftovers` keeps what work wrote
process      a process tree, which runs under a `shim` with the variables of `environment`
spawner      has the `fork_server` make each shim
files        what processes read: their roster, and the deadline at which shims freeze them
workers      a process tree that runs Python functions, in `worker_main`
pool         spare workers, which are forks of the `template`
tail         the end of the output of the agent's own commands
self_test    one task, which an agent runs before it offers its node
"""
