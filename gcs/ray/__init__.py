"""Ray as the execution engine, and Ray's autoscaler as a client.

    bridge      presents a Ray cluster's nodes to the daemon
    identity    who the bridge is to the daemon
    native      every call that the bridge makes to Ray
    offers      what each Ray node has for the daemon
    pins        holds the daemon's decisions as native placement groups, or a library's own
    demand      shows waiting groups to the Ray cluster's autoscaler
    protocol    serves Ray's autoscaler and tools from the daemon's public API
    port        puts the protocol on a port, under Ray's service names
    views       the daemon's nodes and waiting groups as Ray's messages
    rotation    which option of each group an autoscaler that reads only one should see

The bridge needs the `ray` package. The protocol does not.
"""
