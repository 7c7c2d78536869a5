"""Traced programs on adapters, with made-up adapters and a program that counts as the layer does.

tests/watch/adapters has the real layer, on the kernel's devices.
"""

import json
import re

import pytest

from harness import need, wait_until
from harness.sysfs import mlx5_tree, write_files
from monitor_helpers import (TRACED_METRICS, Exporter, Prometheus, dashboard_queries, get,
                             verbena_json)

RETRY_EXCEEDED, FLUSHED, REMOTE_ACCESS = 12, 5, 10
SLURM = "cgroup:/system.slice/slurmstepd.scope/job_{}/step_0/user/task_0"
POD_UID = "2c4b2241-5c01-11e9-8e4e-42010a800002"
POD = f"cgroup:/kubepods/burstable/pod{POD_UID}/{'0' * 64}"


@pytest.fixture
def traced(build):
    def start(host, steps, device="mlx5_0"):
        process = host.start([build.program("count_as_layer"), device, *steps.split()])
        if "hold" in steps:
            process.wait_for("ready")
            return process
        return process.wait()
    return start


@pytest.fixture
def tree(workdir):
    return mlx5_tree(workdir / "sys", 1)


def test_stat_shows_what_a_layer_knows_and_no_more(veth_host, traced, tree):
    process = traced(veth_host, f"""
        qp:16:10.0.0.7 write:5:1000 destroy
        qp:17:10.0.0.2 send:3:100 write:4:1000 read:2:50 receive:6:10 latency:98:3000
        latency:2:1000000 fail:{RETRY_EXCEEDED} fail:{FLUSHED} fail:{REMOTE_ACCESS} hold""")
    shown = verbena_json(veth_host, "stat", "--sysfs", tree)
    qp, = shown["qps"]
    assert qp.items() >= {
        "device": "mlx5_0", "qp": 17, "pid": process.pid, "peer": "10.0.0.2", "peer_qp": 18,
        "tx_payload_bytes": 4300, "rx_payload_bytes": 160, "tx_bytes": None, "rx_packets": None,
        "traced": True, "posts_seen": True,
        "operations": {"send": 3, "write": 4, "read": 2, "atomic": 0, "receive": 6}}.items()
    assert {key: value for key, value in qp["counters"].items() if value is not None} == {
        "tx_payload_bytes": 4300, "rx_payload_bytes": 160, "completion_errors": 2, "errors": 2,
        "retries_exceeded": 1, "naks_received": 1}
    latency = qp["latency"]
    assert (latency["count"], latency["sum_seconds"]) == (100, pytest.approx(2.294e-3))
    assert 1.5e-6 < latency["p50_seconds"] < 6e-6 and 0.5e-3 < latency["p99_seconds"] < 2e-3
    assert [(row["tx_payload_bytes"], row["qps"]) for row in shown["processes"]] == [(9300, 1)]
    assert [(row["source"], row["tx_bytes"], row["tx_payload_bytes"])
            for row in shown["ports"]] == [("adapter", 0, None)]
    text = veth_host.run(["verbena", "stat", "--sysfs", tree]).stdout
    assert all(word in text for word in ("4.3k", "10.0.0.2", "traced", "P99", "payload bytes"))


def test_posts_that_cannot_be_seen_are_unknown_and_not_zero(veth_host, traced, tree):
    traced(veth_host, "qp:17:10.0.0.2 unseen hold")
    shown = verbena_json(veth_host, "stat", "--sysfs", tree)
    assert [(qp["peer"], qp["posts_seen"], qp["tx_payload_bytes"], qp["operations"])
            for qp in shown["qps"]] == [("10.0.0.2", False, None, None)]
    assert [row["tx_payload_bytes"] for row in shown["processes"]] == [None]
    exporter = Exporter(veth_host, "--sysfs", tree)
    assert "payload" not in exporter.scrape().text
    for view in shown, verbena_json(veth_host, "top", "-i", 0.1, "--exporter", exporter.instance):
        assert any("1 traced QP," in line for line in view["not_seen"])


@pytest.mark.parametrize("step, cause", [("damage", "is damaged"), ("release", "another release")])
def test_a_record_that_cannot_be_read_is_named(veth_host, traced, step, cause):
    good = traced(veth_host, "qp:1:10.0.0.2 send:1:10 hold")
    bad = traced(veth_host, f"qp:2:10.0.0.2 send:1:10 {step} hold")
    done = veth_host.run("verbena stat --json")
    shown = json.loads(done.stdout)
    assert [row["pid"] for row in shown["processes"]] == [good.pid]
    for text in shown["note"], veth_host.run("verbena stat").stderr:
        assert f"process {bad.pid} " in text and cause in text
    scrape = Exporter(veth_host).scrape()
    assert scrape.values("host_unread_processes") == [1]
    assert scrape.values("peer_transmit_payload_bytes_total") == [10]


def test_processes_are_summed_by_job_and_pod(veth_host, traced):
    for cgroup, size in (SLURM.format(42), 100), (SLURM.format(42), 20), (POD, 3), ("", 5000):
        traced(veth_host, f"{cgroup} qp:{size}:10.0.0.2 write:1:{size} hold")
    for command in ["stat"], ["top", "-i", 0.1]:
        shown = verbena_json(veth_host, *command)
        assert {(row["job"], row["pod"], row["processes"], row["tx_payload_bytes"])
                for row in shown["jobs"]} == {("42", None, 2, 120), (None, POD_UID, 1, 3)}
        assert [qp["job"] for qp in shown["qps"]].count("42") == 2
        assert POD_UID in veth_host.run(["verbena", *command]).stdout


@pytest.mark.parametrize("details", [False, True])
def test_export_keeps_short_programs_and_names_them_only_with_details(veth_host, traced, tree,
                                                                      details):
    traced(veth_host, f"{SLURM.format(987654)} qp:18:10.0.0.3 send:1:7 hold")
    traced(veth_host, f"{POD} qp:19:10.0.0.3 send:1:9 hold")
    exporter = Exporter(veth_host, "--sysfs", tree, *["--details"] * details)
    for _ in range(5):
        traced(veth_host, "qp:17:10.0.0.2 write:10:100 latency:10:3000")
    scrape = wait_until(lambda: (got := exporter.scrape()).sum(
        "traced_transmit_payload_bytes_total", device="mlx5_0") == 5016 and got, "every byte")
    peer = {"device": "mlx5_0", "peer": "10.0.0.2"}
    assert scrape.values("peer_transmit_payload_bytes_total", **peer) == [5000]
    assert scrape.values("peer_operations_total", operation="write", **peer) == [50]
    assert scrape.values("peer_latency_seconds_sum", **peer) == [pytest.approx(150e-6)]
    assert [scrape.sum("traced_latency_seconds_bucket", le=end)
            for end in ("2.048e-06", "4.096e-06", "+Inf")] == [0, 50, 50]
    assert not scrape.values("peer_transmit_bytes_total")
    assert scrape.values("port_transmit_bytes_total") == [0]
    stat = get(veth_host, f"http://{exporter.instance}/stat")
    assert [secret in scrape.text + stat
            for secret in ("count_as_layer", "987654", POD_UID)] == [details] * 3


def test_a_job_keeps_its_totals_when_its_processes_end(veth_host, traced):
    traced(veth_host, f"{SLURM.format(42)} qp:1:10.0.0.2 write:1:100 hold")
    second = traced(veth_host, f"{SLURM.format(42)} qp:2:10.0.0.2 write:1:20 hold")
    exporter = Exporter(veth_host, "--details")
    second.stop()
    assert exporter.scrape().values("job_transmit_payload_bytes_total", slurm_job="42") == [120]


def cluster(network, workdir, traced):
    """On InfiniBand: a writes to b and sends to c, b reads from a, and c is not traced."""
    hosts, instances = [network.host() for _ in range(3)], []
    traced(hosts[0], f"{SLURM.format(42)} qp:3:fe80::2:c903:0:3 receive:3:50 hold:4096")
    for number, (name, host) in enumerate(zip("abc", hosts), 1):
        tree = mlx5_tree(workdir / name, 1)
        write_files(tree / "class/infiniband/mlx5_0/ports/1", {
            "link_layer": "InfiniBand", "lid": hex(10 + number),
            "gids/0": f"fe80:0000:0000:0000:0002:c903:0000:000{number}"})
        instances.append(Exporter(host, "--host-name", name, "--sysfs", tree,
                                  "--details").instance)
    a, b, _ = hosts
    traced(a, f"qp:1:12 write:10:1000 send:5:100 fail:{RETRY_EXCEEDED}")
    traced(b, "qp:2:11 read:4:2000 receive:5:100")
    return a, instances


def check_pairs(host, *source):
    def pairs():
        view = verbena_json(host, "top", "--once", *source)
        found = {(row["src"], row["dst"]): row for row in view["pairs"]}
        return (set(found) == {("a", "b"), ("b", "a"), ("a", "c"), ("c", "a")}
                and found["a", "c"]["payload_bytes_per_second"]
                and found["a", "c"]["latency_seconds"] == pytest.approx(3e-6, rel=0.2)
                and (view, found))
    view, found = wait_until(pairs, "four pairs, a rate and its latency")
    assert {row["source"] for row in found.values()} == {"trace"}
    assert {row["bytes"] for row in found.values()} == {None}
    assert [(found[pair]["payload_bytes"], found[pair]["requests"]) for pair in (
        ("a", "b"), ("b", "a"), ("c", "a"))] == [(18500, 15), (0, 4), (150, None)]
    assert found["a", "b"]["completion_errors"] == 1
    assert view["suspects"] == []


def test_the_cluster_view_shows_who_talks_to_whom(network, workdir, traced):
    host, instances = cluster(network, workdir, traced)
    check_pairs(host, "-i", 0.3, "--exporter", *instances)


@pytest.mark.ci
def test_who_talks_to_whom_under_prometheus(network, workdir, traced):
    need("promtool")
    host, instances = cluster(network, workdir, traced)
    prometheus = Prometheus(host, instances)
    check_pairs(host, "--prometheus", prometheus.url, "--timeout", 100)
    for query in dashboard_queries():
        if re.search(TRACED_METRICS, query):
            prometheus.wait_for(query.replace("> 0", ">= 0"))
    host.run("promtool check metrics", stdin=get(host, f"http://{instances[0]}/metrics").encode())
