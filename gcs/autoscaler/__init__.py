"""A client of the daemon that launches nodes for waiting groups, and gives idle ones back.

config        the file that says what may be launched
controller    the loop: poll, plan, report, release, launch
fleet         the provider's instances beside the daemon's nodes, and what is out of stock
planning      which option each gang should get, and the nodes to launch for it
surplus       which instances to give back
consolidator  moves groups off machines that are nearly empty
report        a plan, as the daemon and people are told it
node_token    the token that nodes are given
providers     where machines come from
"""
