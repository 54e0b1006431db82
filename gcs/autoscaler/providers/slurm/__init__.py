"""Nodes as agents inside Slurm allocations, through the commands that any user may run.

options   the keys of the config
script    the batch script, and what `sbatch` is asked for
provider  submits, lists and cancels jobs
commands  runs Slurm's commands
notice    waits, on a node, for the end of its allocation to come near
"""
