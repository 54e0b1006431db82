"""CPUs and memory within cgroups, on copies of the kernel's files."""

import os

import pytest

from gcs.agent.host import machine


@pytest.fixture
def proc(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace("$", str(tmp_path)) + "\n")
        return tmp_path

    return write


def test_without_cgroups_the_affinity_and_the_machine_decide(proc):
    assert machine.cpus(proc({})) == 8
    assert machine.memory(proc({})) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_version_2_takes_the_tightest_limit_of_any_ancestor(proc):
    files = {
        "cgroup": "0::/job/step",
        "mountinfo": "30 20 0:26 / $/fs rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate",
        "fs/job/cpu.max": "250000 100000",
        "fs/job/memory.max": "4096",
        "fs/job/step/cpu.max": "max 100000",
        "fs/job/step/memory.max": "max",
        "fs/other/cpu.max": "1000 100000",
    }
    assert (machine.cpus(proc(files)), machine.memory(proc(files))) == (2.5, 4096)


def test_version_1_in_a_container_that_sees_only_its_own_cgroup(proc):
    files = {
        "cgroup": "5:cpu,cpuacct:/pod/a\n4:memory:/pod/a\n3:cpuset:/\n0::/",
        "mountinfo": "31 20 0:27 /pod/a $/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        "32 20 0:28 /pod/a $/memory ro - cgroup cgroup rw,memory",
        "cpu/cpu.cfs_quota_us": "50000",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "8192",
    }
    assert (machine.cpus(proc(files)), machine.memory(proc(files))) == (0.5, 8192)
    assert machine.cpus(proc({"cpu/cpu.cfs_quota_us": "-1"})) == 8
    assert machine.cpus(proc({"cpu/cpu.cfs_quota_us": "6400000"})) == 8


def test_a_limit_is_fatal_only_where_the_cgroup_is_killed_as_a_whole(proc):
    files = {
        "cgroup": "0::/pod/container",
        "mountinfo": "30 20 0:26 / $/fs rw - cgroup2 cgroup2 rw",
        "fs/pod/memory.max": "4096",
        "fs/pod/memory.current": "4000",
        "fs/pod/memory.stat": "anon 900\nshmem 100\nactive_file 1000\ninactive_file 2000",
        "fs/pod/container/memory.max": "max",
        "fs/pod/container/memory.oom.group": "0",
    }
    assert machine.fatal_limit(proc(files)) is None
    limit = machine.fatal_limit(proc({"fs/pod/container/memory.oom.group": "1"}))
    assert (limit.size, limit.used()) == (4096, 1000)
