"""The cluster view: simulated hosts, real exporters, and Debian's Prometheus."""

import itertools
import re
import signal
import time

import pytest

from harness import ROOT, need, pair, wait_until
from harness.sysfs import mlx5_tree, write_files
from monitor_helpers import (HERE, TRACED_METRICS, Exporter, Prometheus, dashboard_queries,
                             simulated_exporters, simulated_history, verbena_json)
from sflow_helpers import counter_sample, datagram, flow_sample, send

MONITORING = ROOT / "monitoring"


def names(rows):
    return [(row["host"], row["device"], row["port"]) for row in rows]


def hosts_up(view):
    return {row["host"]: row["up"] for row in view["hosts"] if not row["switch"]}


@pytest.mark.parametrize("fault", ["slow link", "pause storm", "wrong MTU", "sequence errors",
                                   pytest.param("narrow PCIe", marks=pytest.mark.slow), "none"])
def test_the_culprit_among_200_hosts_comes_first(lo_host, fault):
    view = verbena_json(lo_host, "top", "--once", "--timeout", 100, "--exporter",
                        *simulated_exporters(lo_host, 200, fault))
    assert len(view["ports"]) == 1600
    assert names(view["suspects"]) == ([] if fault == "none" else [("node137", "mlx5_5", 1)])
    assert all(fault in row["reason"] for row in view["suspects"])


def test_exporters_are_named_chosen_and_marked(lo_host, workdir):
    trees = [mlx5_tree(workdir / f"sys{n}", 1) for n in range(5)]
    write_files(trees[1], {"class/infiniband/mlx5_0/ports/1/rate": "100 Gb/sec (4X EDR)"})
    good, slow, other, stopped, hung = exporters = [
        Exporter(lo_host, "--sysfs", tree, "--host-name", f"node{n}", "--device-include", "mlx.*")
        for n, tree in enumerate(trees)]
    stopped.process.stop()
    spellings = [good.instance, f"http://{slow.instance}/", f"HTTP://{other.instance}/metrics",
                 f"{good.instance},{stopped.instance}"]
    view = verbena_json(lo_host, "top", "-i", 0.1, "--timeout", 100, "--exporter", *spellings)
    assert hosts_up(view) == {"node0": True, "node1": True, "node2": True, stopped.instance: False}
    assert names(view["suspects"]) == [("node1", "mlx5_0", 1)]

    text = lo_host.run(["verbena", "top", "-i", 0.1, "--timeout", 100, "--hosts", r"node[1\d]",
                        "--exporter", *spellings]).stdout
    assert "slow link: 100 Gb/s where its peers have 400" in text
    assert "\x1b" not in text and stopped.instance not in text

    hung.process.signal(signal.SIGSTOP)
    alone = lo_host.run(["verbena", "top", "-i", 0.1, "--timeout", 0.2, "--exporter",
                         exporters[4].instance], status=1)
    assert "DOWN: no answer in 0.2s" in alone.stdout


def test_a_server_that_is_not_prometheus_is_named(lo_host):
    instance = Exporter(lo_host).instance
    refusal = lo_host.run(["verbena", "top", "--prometheus", instance], status=1).stderr
    assert f"Prometheus at {instance}: HTTP status 404" in refusal


@pytest.mark.ci
@pytest.mark.parametrize("fault", ["sequence errors", "wrong MTU"] + [
    pytest.param(fault, marks=pytest.mark.slow) for fault in ("pause storm", "slow link")])
def test_a_past_fault_is_found_in_prometheus(lo_host, fault):
    end = int(time.time()) - 7200
    top = ["top", "--prometheus", simulated_history(lo_host, 200, fault, end).url, "--timeout", 100]
    suspects = verbena_json(lo_host, *top, "--at", end)["suspects"]
    assert names(suspects) == [("node137", "mlx5_5", 1)]
    assert fault in suspects[0]["reason"]
    view = verbena_json(lo_host, *top, "--at", end, "--hosts", "node12.")
    assert (len(view["hosts"]), view["suspects"]) == (10, [])
    assert None not in [port["per_second"]["tx_packets"] for port in view["ports"]]
    assert verbena_json(lo_host, *top)["hosts"] == []


def write_to(source, target, size, count, options=""):
    port = target.free_port()
    command = f"ib_write_bw -F -x 0 -s {size} -n {count} -p {port}"
    pair(target, target.rdma(command), source, source.rdma(f"{command} {target.address}", options),
         port=port)


def test_loss_in_the_network_is_put_down_to_its_sender(network):
    need("ib_write_bw", "nft")
    a, b = hosts = [network.host() for _ in range(2)]
    exporters = [Exporter(host, "--host-name", name).instance for host, name in zip(hosts, "ab")]
    a.admin("""nft 'table ip loss { chain c { type filter hook input priority 0;
               udp dport 4791 numgen inc mod 10 == 5 drop; }; }'""")
    write_to(b, a, 65536, 300)
    suspects = verbena_json(a, "top", "-i", 0.1, "--exporter", *exporters)["suspects"]
    assert names(suspects)[0] == ("b", "verbena0", 1), suspects


def all_to_all(network):
    """Three hosts that keep writing to each other, and a way to look at them."""
    need("ib_write_bw")
    hosts = [network.host() for _ in range(3)]
    exporters = [Exporter(host, "--host-name", name).instance for host, name in zip(hosts, "abc")]
    for source, target in itertools.permutations(hosts, 2):
        port = target.free_port()
        command = f"ib_write_bw -F -x 0 -s 16384 -t 4 -D 100 -u 12 -p {port}"
        target.wait_port(port, target.start(target.rdma(command)))
        source.start(source.rdma(f"{command} {target.address}"))

    def look():
        return verbena_json(hosts[0], "top", "-i", 2, "--timeout", 60, "--exporter", *exporters)
    wait_until(lambda: sum(bool(row["bytes_per_second"]) for row in look()["pairs"]) == 6,
               "traffic")
    return look


@pytest.mark.ci
def test_loss_on_the_way_to_one_host_puts_it_first(network):
    need("nft")
    look = all_to_all(network)
    network.switch.admin("""nft 'table bridge loss { chain c { type filter hook forward priority 0;
                            oifname port3 udp dport 4791 numgen random mod 50 == 0 drop; }; }'""")
    view = look()
    assert view["suspects"][0]["host"] == "c", view["suspects"]
    assert "the lossy pairs end here" in view["suspects"][0]["reason"]
    assert {(row["src"], row["dst"])
            for row in view["pairs"] if row["sequence_naks_per_second"]} == {
        ("a", "c"), ("b", "c")}


@pytest.mark.ci
def test_a_throttled_port_is_not_reported_as_loss(network):
    need("tc")
    look = all_to_all(network)
    network.switch.admin("tc qdisc add dev port3 root tbf rate 20mbit burst 128k limit 500m")
    view = look()
    assert "dropped 0," in network.switch.admin("tc -s qdisc show dev port3").stdout
    assert not [row for row in view["suspects"] if re.search("los[es]|miss|drop", row["reason"])]
    assert sum(row["bytes_per_second"] for row in view["pairs"] if row["dst"] == "c") > 0


def check_dashboard(prometheus):
    """Every query runs, and finds something. Those of traced programs have their own test."""
    for query in dashboard_queries():
        if not re.search(TRACED_METRICS, query):
            # These need ethtool, an alert, a bond, load, or more than the made-up switch sends.
            if re.search(r"pause|fcs|fec|priority|pcie_[sem]|ALERTS|bond|> 0\.01|dropped"
                         "|switch_port_(transmit|receive_[de])|retries|receive_discards", query):
                prometheus.query(query)
            else:
                prometheus.wait_for(query)


@pytest.mark.ci
def test_three_hosts_under_prometheus(network, workdir):
    need("ib_write_bw", "promtool")
    a, b, c = hosts = [network.host() for _ in range(3)]
    tree = mlx5_tree(workdir / "sys", 1)
    exporters = [Exporter(a, "--host-name", "a", "--sflow", "127.0.0.1:0", "--sysfs", tree),
                 Exporter(b, "--host-name", "b"), Exporter(c, "--host-name", "c")]
    prometheus = Prometheus(a, [exporter.instance for exporter in exporters])
    send(a, exporters[0].sflow_port, [datagram(flow_sample(a.address, c.address, 0x0a),
                                               counter_sample(3, 10, 1, name=b"swp3"))])
    sources = (["--prometheus", prometheus.url, "--timeout", 100],
               ["--exporter", *(exporter.instance for exporter in exporters), "--timeout", 5])

    def top(*options):
        return verbena_json(a, "top", "--once", *options)

    sent = {("a", "b"): 300 * 65536, ("b", "c"): 100 * 65536, ("c", "a"): 50 * 65536}
    for source, target, size in zip(hosts, (b, c, a), sent.values()):
        write_to(source, target, 65536, size // 65536)

    def pairs_are_right(source):
        view = top(*source)
        found = {(row["src"], row["dst"]): row for row in view["pairs"]
                 if row["source"] == "verbena"}
        up = all(hosts_up(view).values())
        return all(up and key in found and found[key]["bytes"] > size
                   and found[key]["payload_bytes"] == pytest.approx(size, rel=0.02)
                   for key, size in sent.items()) and view
    for source in sources:
        view = wait_until(lambda: pairs_are_right(source), "each pair's bytes")
        assert ("a", "c", 1082000) in [(row["src"], row["dst"], row["bytes"])
                                       for row in view["pairs"] if row["source"] == "sflow"]
        assert "swp3" in [row["interface"] for row in view["ports"]]
    a.run("promtool check metrics", stdin=exporters[0].scrape().text.encode())
    check_dashboard(prometheus)

    write_to(b, c, 65536, 300, "--fault loss=2%,seed=1")
    prometheus.wait_for("verbena_port_faults_injected_total > 0 and verbena_port_processes == 0")
    for source in sources:
        suspects = wait_until(lambda: all(hosts_up(view := top(*source)).values())
                              and view["suspects"], "a suspect")
        assert names(suspects)[:1] == [("b", "verbena0", 1)], suspects
        assert "sequence errors" in suspects[0]["reason"]

    def all_up():
        now = time.time()
        prometheus.wait_for(f"min(timestamp(up)) > {now}")
        return hosts_up(top(*sources[0], "--at", now)) == dict.fromkeys("abc", True) and now
    earlier = wait_until(all_up, "all three to be up")
    exporters[1].process.stop()
    exporters[2].process.signal(signal.SIGSTOP)
    wait_until(lambda: hosts_up(top(*sources[0])) == {"a": True, "b": False, "c": False},
               "the stopped and the hung exporter to be marked")
    wait_until(lambda: {("a", "b"), ("c", "a")} <= {
        (row["src"], row["dst"]) for row in top(*sources[0])["pairs"]}, "the pairs that a sees")
    assert list(hosts_up(top(*sources[1])).values()) == [False, False, True]
    assert hosts_up(top(*sources[0], "--at", earlier, "--hosts", "b|c")) == {"b": True, "c": True}


@pytest.mark.ci
def test_the_shipped_files_pass_their_tools(lo_host, build):
    need("promtool", "systemd-analyze")
    lo_host.run(["promtool", "check", "config", MONITORING / "prometheus.yml"], root=True)
    lo_host.run(["promtool", "test", "rules", *HERE.glob("alerts*_test.yml")], root=True)
    unit = lo_host.dir / "verbena-export.service"
    unit.write_text((MONITORING / unit.name).read_text().replace("=verbena ", f"={build.verbena} "))
    assert unit.name not in lo_host.run(["systemd-analyze", "verify", "--man=no", unit],
                                        root=True).output
