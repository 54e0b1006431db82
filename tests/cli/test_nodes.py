"""The commands for nodes, against a real daemon."""


def test_nodes_are_listed_filtered_and_shown(gcs, gcs_cluster):
    [gpus] = gcs_cluster.add_nodes(1, {"GPU": 2, "disk": 10}, {"zone": "a"}, simulated=True)
    [other, dead] = gcs_cluster.add_nodes(2, {"memory": 16 << 30}, {"zone": "b"}, simulated=True)
    dead.kill()
    gcs_cluster.client().placement_group([{"GPU": 0.25}], name="small").wait()

    def ids(*flags):
        return [node["node_id"] for node in gcs.json("nodes", *flags)]

    assert ids("-l", "zone=!a") == [other.id]
    assert ids("--all") == [gpus.id, other.id, dead.id]
    assert [line.split()[2:] for line in gcs("nodes").splitlines()[1:]] == [
        ["ALIVE", "0.25/2", "-", "disk=0/10", "zone=a"],
        ["ALIVE", "-", "0/16Gi", "zone=b"],
    ]
    shown = gcs("nodes", gpus.id[:8])
    assert "0: 0.25, 1: 0" in shown and "small" in shown
    assert "could be 2 nodes" in gcs("drain", "simulated", code=2)
    assert "is dead" in gcs("drain", dead.id, code=3)


def test_a_drain_moves_groups_and_the_history_says_who_asked(gcs, gcs_cluster):
    first = gcs_cluster.add_node({"CPU": 1}, simulated=True)
    client = gcs_cluster.client()
    group = client.placement_group([{"CPU": 1}], name="a")
    group.wait()
    operator = {"GCS_TOKEN": client.create_token("olga", "admin")}

    stuck = gcs("drain", first.id[:8], "--deadline", "1h", "--timeout", "0", env=operator, code=124)
    assert "is draining; its groups have" in stuck
    waiting = gcs.start("drain", first.id, "--wait")
    gcs_cluster.add_node({"CPU": 1}, simulated=True)
    assert "is drained, and holds nothing" in waiting.communicate()[0]
    assert "drain_deadline" not in gcs.json("undrain", first.id)

    events = gcs.json("history", "a")
    assert [event["kind"] for event in events] == ["CREATED", "PLACED", "RELEASED", "PLACED"]
    assert events[2]["description"].endswith("was drained by the admin token 'olga'")


def test_a_cordon_leaves_groups_in_peace_and_outlasts_a_drain(gcs, gcs_cluster):
    node, client = gcs_cluster.add_node({"CPU": 2}, simulated=True), gcs_cluster.client()
    running = client.placement_group([{"CPU": 1}])
    before = running.ready().result()
    operator = {"GCS_TOKEN": client.create_token("olga", "admin")}

    assert "is cordoned, and its groups stay" in gcs("cordon", node.id[:8], env=operator)
    last_line = (gcs_cluster.log_dir / "daemon.log").read_text().splitlines()[-1]
    assert "a node is cordoned" in last_line
    late = client.placement_group([{"CPU": 1}])
    assert "Nodes: 1 cordoned" in gcs("status")
    assert "by the admin token 'olga'" in gcs("nodes", node.id)
    client.drain_node(node.id, 3600)
    assert "is cordoned" in gcs("undrain", node.id)
    assert (running.placement(), late.active_option_index) == (before, None)

    assert "is in use" in gcs("uncordon", node.id)
    assert late.wait()


def test_a_fallback_selects_other_nodes_with_no_file(gcs, gcs_cluster):
    node = gcs_cluster.add_node({"GPU": 8}, {"model": "A100"}, simulated=True)
    flags = ["-b", "GPU=8", "-l", "model=H100", "--fallback", "-l model=A100"]
    record = gcs.json("create", *flags, "--wait")
    assert (record["active_option_index"], record["bundles"][0]["node_id"]) == (1, node.id)
