"""Decides which nodes to launch for the waiting groups. It does no I/O.

`planner` takes the waiting `gangs` in turn, and tries their candidates on a `snapshot` of the
cluster. Where one does not fit, the `estimator` adds nodes of the types on `offer`, in the cheapest
numbers that `purchase` finds. It then tries whether buying a larger type in `bulk` is cheaper.
`consolidation` asks the opposite: which nodes' groups would fit on the others.
"""
