"""Each kind of fault on made-up hosts: what `top` puts first, and which alerts fire."""

import json
import re
import time

import pytest

from harness import ROOT, need, shared
from made_up_cluster import SECONDS, Verdict, cluster, healthy_cluster
from monitor_helpers import HERE, Prometheus, verbena_json

ONE, TWO, RAIL = [(3, 1)], [(3, 1), (4, 1)], [(host, 1) for host in range(1, 7)]
ALL = None
TWO_HOSTS = [(3, 0), (4, 0), *TWO]
NAKS, GAPS = "hw_counters/packet_seq_err", "hw_counters/out_of_sequence"
TIMEOUTS, DUPLICATES = "hw_counters/local_ack_timeout_err", "hw_counters/duplicate_request"
FCS = "ethtool/rx_crc_errors_phy"
STORM, PAUSED = {"ethtool/tx_prio3_pause_duration": 8e5}, {"ethtool/rx_prio3_pause_duration": 9e5}
DOWN = {"state": "1: DOWN", "load": 0}
BOND = {"gbps": 200, "legs": {"a": {}, "b": {}}}


def case(suspects, alerts, *changes, **shape):
    """`suspects` are patterns for "HOST DEVICE: REASON", in order."""
    ports = cluster(**shape)
    for places, values in changes:
        for place in places or ports:
            ports[place].update(values)
    return ports, [suspects] if isinstance(suspects, str) else suspects, set(alerts.split())


CASES = {
    "healthy": case([], ""),
    "sequence errors": case(
        "gpu3 mlx5_1: loses.*5k sequence errors", "PacketLoss", (ONE, {NAKS: 5000})),
    "adaptive resends": case(
        "gpu3 mlx5_1: loses.*50 adaptive timeouts", "PacketLoss",
        (ONE, {"hw_counters/roce_adp_retrans": 2e4, "hw_counters/roce_adp_retrans_to": 50})),
    "timeouts": case("gpu3 mlx5_1: loses.*20 timeouts", "Timeouts", (ONE, {TIMEOUTS: 20})),
    "slow ACKs are not loss": case(
        "gpu3 mlx5_1: slow ACKs: 20 timeouts/s$", "Timeouts", (ONE, {TIMEOUTS: 20}),
        ([(2, 1)], {DUPLICATES: 900})),
    "resends that arrive twice": case(
        "gpu3 mlx5_1: slow ACKs make it send twice: 20k retrans", "Timeouts",
        (ONE, {"hw_counters/roce_adp_retrans": 2e4}), ([(2, 1)], {DUPLICATES: 2e4})),
    "refused requests": case(
        "gpu3 mlx5_1: its requests are refused: 50 fatal", "RefusedRequests",
        (ONE, {"hw_counters/req_remote_access_errors": 50})),
    "noise acquits nobody": case(
        "gpu3 mlx5_1: loses.*200 timeouts", "Timeouts", (ALL, {DUPLICATES: 5}),
        (ONE, {TIMEOUTS: 200}), rails=5),
    "duplicates alone": case([], "", (ONE, {DUPLICATES: 5000})),
    "congestion control works": case([], "", (ONE, {"hw_counters/rp_cnp_handled": 5e5})),
    "bad cable": case(
        "gpu3 mlx5_1: link goes down.*5k FCS errors.*20k receive discards",
        "LinkFlapping LinkErrors Discards",
        (ONE, {FCS: 5000, "ethtool/rx_discards_phy": 2e4, "ethtool/link_down_events_phy": 1})),
    "a receiver's link above the sender": case(
        ["gpu3 mlx5_1: errors on its link", "gpu2 mlx5_1: loses"],
        "LinkErrors PacketLoss MissedPackets", (ONE, {FCS: 20, GAPS: 5000}),
        ([(2, 1)], {NAKS: 5e4})),
    "one receiver above many senders": case(
        ["gpu3 mlx5_1: misses", r"\* mlx5_1: 5 of 6 ports.*loses"], "PacketLoss MissedPackets",
        (RAIL, {NAKS: 2000}), (ONE, {NAKS: 0, GAPS: 9000})),
    "one sender above many receivers": case(
        ["gpu3 mlx5_1: loses", r"\* mlx5_1: 5 of 6 ports.*misses"], "PacketLoss MissedPackets",
        (RAIL, {GAPS: 2e4}), (ONE, {NAKS: 9000, GAPS: 0})),
    "ICRC errors": case(
        "gpu3 mlx5_1: .*50 ICRC errors", "LinkErrors",
        (ONE, {"hw_counters/rx_icrc_encapsulated": 50})),
    "weak signal": case(
        "gpu3 mlx5_1: weak signal: 1.0e-04", "WeakSignal",
        (ONE, {"ethtool/rx_corrected_bits_phy": 4e7})),
    "discards by priority": case(
        "gpu3 mlx5_1: drops.*900 receive", "Discards",
        (ONE, {"ethtool/rx_prio3_buf_discard": 900})),
    "overruns": case(
        "gpu3 mlx5_1: .*2 overruns", "Discards",
        (ONE, {"counters/excessive_buffer_overrun_errors": (1, 3)})),
    "link integrity": case(
        "gpu3 mlx5_1: unstable link", "LinkErrors",
        (ONE, {"counters/local_link_integrity_errors": (0, 1)})),
    "errors fill their counter": case(
        "gpu3 mlx5_1: errors on its link: 1.09k symbol", "LinkErrors CounterStuck",
        (ONE, {"counters/symbol_error": (3, 65535)})),
    "carrier changes": case(
        "gpu3 irdma1: link goes down: 2 flaps in 6. s", "LinkFlapping",
        (ONE, {"net/carrier_changes": (2, 6)}), driver="ice"),
    "one flap in three counters": case(
        "gpu3 mlx5_1: link goes down: 1 flap in 6. s", "LinkFlapping",
        (ONE,
         {"net/carrier_down_count": (9, 10), "ethtool/link_down_events_phy": (2, 3),
          "counters/link_downed": (50, 50)})),
    "retries": case(
        "gpu3 mlx5_1: QPs run out", "RetriesExceeded",
        (ONE, {"hw_counters/req_transport_retries_exceeded": (0, 1)})),
    "late receives": case(
        "gpu3 mlx5_1: .*post receives late", "LateReceives",
        (ONE, {"hw_counters/out_of_buffer": 5000})),
    "a late receiver above the sender that it slows": case(
        ["gpu3 mlx5_1: .*receives late", "gpu2 mlx5_1: straggler"], "LateReceives Straggler",
        (ONE, {"hw_counters/out_of_buffer": 5000}), ([(2, 1)], {"load": 0.2})),
    "a port's findings, the worst first": case(
        "gpu3 mlx5_1: pause storm.*slow PCIe.*straggler", "PauseStorm SlowPcie Straggler",
        (ONE, {**STORM, "speed": 2.5, "load": 0.08})),
    "a storm above those that it pauses": case(
        ["gpu3 mlx5_1: pause storm: 80%", r"\* \*: 11 of 12 ports.*90% of the time it is paused"],
        "PauseStorm Paused", (ALL, PAUSED), (ONE, {**STORM, "ethtool/rx_prio3_pause_duration": 0})),
    "all lose": case(
        r"\* \*: 12 of 12 ports; the median one: loses[^;]*; misses", "PacketLoss MissedPackets",
        (ALL, {NAKS: 1e4, GAPS: 1e4})),
    "all lose, and one far more": case(
        ["gpu3 mlx5_1: loses", r"\* \*: 12 of 12"], "PacketLoss", (ALL, {NAKS: 1e4}),
        (ONE, {NAKS: 1e6})),
    "a rail loses": case(r"\* mlx5_1: 6 of 6 ports", "PacketLoss", (RAIL, {NAKS: 1e4})),
    "slow PCIe": case("gpu3 mlx5_1: slow PCIe link: 2.5 of 32", "SlowPcie", (ONE, {"speed": 2.5})),
    "all in too narrow a slot": case(
        r"\* \*: 12 of 12.*narrow PCIe link: x8 of x16", "NarrowPcie", lanes=8),
    "all in a slot that suffices": case([], "", lanes=8, gbps=200),
    "PCIe stalls": case(
        "gpu3 mlx5_1: PCIe stalls", "PcieTrouble",
        (ONE, {"ethtool/outbound_pci_stalled_wr_events": 1})),
    "adapter gone": case("gpu3 mlx5_1: adapter missing", "AdapterMissing", (ONE, {"gone": True})),
    "two adapters gone": case(
        ["gpu3 mlx5_1: adapter missing", "gpu4 mlx5_1: adapter missing"], "AdapterMissing",
        (TWO, {"gone": True})),
    "a smaller kind of host": case([], "", ([(3, 1), (4, 1), (5, 1)], {"gone": True})),
    "two ports down": case(
        ["gpu3 mlx5_1: link down", "gpu4 mlx5_1: link down"], "PortDown", (TWO, DOWN)),
    "an uncabled rail": case([], "", (RAIL, DOWN)),
    "nothing is up": case(r"\* \*: 12 of 12.*no other port is up", "", (ALL, DOWN)),
    "a rail goes down": case(
        r"\* mlx5_1: 6 of 6.*it was up", "PortDown",
        (RAIL, {**DOWN, "state": ("4: ACTIVE", "1: DOWN")})),
    "no subnet manager": case(
        r"\* \*: .*subnet manager", "PortDown", state="2: INIT", load=0, link_layer="InfiniBand"),
    "slow link": case("gpu3 mlx5_1: slow link: 100 Gb/s", "SlowLink", (ONE, {"gbps": 100})),
    "two slow hosts": case(
        ["gpu[34] mlx5_.: slow link"] * 4, "SlowLink", (TWO_HOSTS, {"gbps": 100})),
    "two hosts with a wrong MTU": case(
        ["gpu[34] mlx5_.: wrong MTU"] * 4, "WrongMtu", (TWO_HOSTS, {"mtu": 1500})),
    "a slower model": case([], "", ([(3, 0), (3, 1)], {"gbps": 100, "model": "MT4119"})),
    "wrong MTU": case("gpu3 mlx5_1: wrong MTU: 1024 for RDMA", "WrongMtu", (ONE, {"mtu": 1500})),
    "the same RDMA MTU": case([], "", (ONE, {"mtu": 9216}), ([(2, 1)], {"mtu": 4200})),
    "IPoIB's MTU": case([], "", (ONE, {"mtu": 2044}), link_layer="InfiniBand"),
    "straggler": case("gpu3 mlx5_1: straggler: carries 80 Gb/s", "Straggler", (ONE, {"load": 0.2})),
    "two stragglers": case(["gpu[34] mlx5_1: straggler"] * 2, "Straggler", (TWO, {"load": 0.2})),
    "a straggler among three unlike hosts": case(
        "gpu3 mlx5_1: straggler", "Straggler", ([(1, 0), (1, 1)], {"load": 0.5}),
        (ONE, {"load": 0.1}), hosts=3),
    "a busy host's unused port": case("gpu3 mlx5_1: straggler", "Straggler", (ONE, {"load": 0})),
    "half of the hosts use one rail": case([], "", (RAIL[:3], {"load": 0})),
    "a nearly idle host": case([], "", ([(3, 0), (3, 1)], {"load": 0.016})),
    "an idle host with old errors": case(
        [], "", ([(3, 0), (3, 1)], {"load": 0, NAKS: (10**7, 10**7)})),
    "an unknown rate is not idleness": case(
        [], "",
        (ONE, {"counters/port_xmit_data": (10**15, 5), "counters/port_rcv_data": (10**15, 5)})),
    "a wrap in a sum": case(
        "gpu3 mlx5_1: loses.* 5k sequence errors", "PacketLoss",
        (ONE,
         {NAKS: (2**32 - 1000, 5000 * SECONDS - 1000),
          "hw_counters/implied_nak_seq_err": (70, 70)})),
    "a reset in a sum": case(
        [], "", (ONE, {NAKS: (3 * 10**9, 0), "hw_counters/implied_nak_seq_err": (10**8, 10**8)})),
    "storm on a bond's leg": case(
        "gpu3 mlx5_1: pause storm", "PauseStorm", (ONE, {"legs": {"a": {}, "b": STORM}}), **BOND),
    "a bond's leg down": case(
        "gpu3 mlx5_1: a leg of its bond is down: 1 of 2 are up$", "BondLegDown",
        (ONE, {"legs": {"a": {}, "b": {"net/operstate": ("down", "down")}}}), **BOND),
    "a bond's slow leg": case(
        "gpu3 mlx5_1: slow link: 300 Gb/s where its peers have 400", "SlowLink",
        (ONE, {"legs": {"a": {}, "b": {"net/speed": (100000, 100000)}}}), **BOND),
    "bnxt's FEC": case(
        "gpu3 bnxt_re1: .*40 uncorrectable", "LinkErrors",
        (ONE, {"ethtool/rx_fec_uncorrectable_blocks": 40}), driver="bnxt_en"),
    "ice's pause frames": case(
        "gpu3 irdma1: pause storm", "PauseFrames", (ONE, {"ethtool/tx_priority_3_xoff.nic": 9e4}),
        driver="ice"),
    "ionic loses": case(
        "gpu3 ionic_1: loses", "PacketLoss",
        (ONE, {"hw_counters/req_rx_pkt_seq_err": 5e3, "hw_counters/tx_rdma_retx_pkts": 1e5}),
        driver="ionic"),
    "ionic's storm": case(
        "gpu3 ionic_1: pause storm: 70%", "PauseStorm",
        (ONE, {"ethtool/tx_pripause_3_1us_count": 7e5}), driver="ionic"),
    "one host": case(
        "gpu1 mlx5_0: errors on its link", "LinkErrors", (ALL, {FCS: 100}), hosts=1, rails=1),
    "two hosts": case(
        ["gpu1 mlx5_0: loses", "gpu2 mlx5_0: misses"], "PacketLoss MissedPackets",
        ([(1, 0)], {NAKS: 5000}), ([(2, 0)], {GAPS: 9e4}), hosts=2, rails=1),
    "three faults": case(
        ["gpu1 mlx5_0: errors on its link", "gpu5 mlx5_1: link down", "gpu2 mlx5_0: loses"],
        "LinkErrors PortDown PacketLoss", ([(1, 0)], {FCS: 5000}), ([(5, 1)], DOWN),
        ([(2, 0)], {NAKS: 5000})),
    **{f"healthy mix {seed}": (healthy_cluster(seed), [], set()) for seed in range(20)},
}


@pytest.fixture(scope="module")
def known():
    return {}


@pytest.fixture
def verdict(lo_host, build, known):
    def get(name):
        if name not in known:
            known[name] = Verdict(lo_host, build, CASES[name][0])
        return known[name]
    return get


def check(view, name):
    lines = [f"{row['host']} {row['device']}: {row['reason']}" for row in view["suspects"]]
    patterns = CASES[name][1]
    assert len(lines) == len(patterns) and all(map(re.match, patterns, lines)), (name, lines)


@pytest.mark.parametrize("name", CASES)
def test_the_suspects(verdict, name):
    check(verdict(name).view, name)


@pytest.mark.ci
def test_prometheus_gives_the_same_suspects(lo_host, verdict):
    need("promtool")
    # Apart by more than Prometheus looks back.
    ends = {name: int(time.time()) - 86400 + 420 * n
            for n, name in enumerate(CASES) if "mix 1" not in name}
    with open(lo_host.dir / "history.txt", "w") as file:
        for name, end in ends.items():
            for series, value, growth in verdict(name).series():
                for age in (60, 30, 0) if "_total{" in series else (0,):
                    file.write(f"{series} {value + growth * (60 - age):.15g} {end - age}\n")
        file.write("# EOF\n")
    lo_host.run("promtool tsdb create-blocks-from openmetrics --max-block-duration=48h "
                "history.txt data", timeout=300)
    url = Prometheus(lo_host).url
    for name, end in ends.items():
        view = verbena_json(lo_host, "top", "--prometheus", url, "--at", end, "--window", 61,
                            "--timeout", 100)
        check(view, name)
        assert view["not_seen"] == verdict(name).view["not_seen"], name


@pytest.mark.ci
def test_the_alerts_cover_the_same_faults(lo_host, verdict):
    need("promtool")
    rules = (ROOT / "monitoring/alerts.yml").read_text()
    (lo_host.dir / "alerts.yml").write_text(rules)
    (lo_host.dir / "cases.yml").write_text(json.dumps({
        "rule_files": ["alerts.yml"], "evaluation_interval": "10m", "tests": [{
            "name": name, "interval": "1m",
            "input_series": [{"series": series, "values": f"{value:f}+{growth * 60:f}x30"}
                             for series, value, growth in verdict(name).series()],
            "promql_expr_test": [{
                "expr": 'group by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m",
                "exp_samples": [{"labels": f'{{alertname="Rdma{alert}"}}', "value": 1}
                                for alert in alerts]}],
        } for name, (_, _, alerts) in CASES.items()]}))
    lo_host.run("promtool test rules cases.yml", timeout=300)
    tested = {f"Rdma{alert}" for _, _, alerts in CASES.values() for alert in alerts}
    for path in HERE.glob("alerts*_test.yml"):
        tested.update(re.findall(r"alertname: (\w+)", path.read_text()))
    assert tested == set(re.findall(r"alert: (\w+)", rules))


def test_bonds_priorities_and_wraps_in_the_metrics(verdict):
    def later(name, metric, **labels):
        return verdict(name).pages["gpu3"][1].values(f"port_{metric}", device="mlx5_1", **labels)
    assert later("storm on a bond's leg", "link_rate_bytes_per_second") == [50e9]
    assert later("storm on a bond's leg", "pause_sent_seconds_total", priority="3") == [48]
    assert later("discards by priority", "priority_discards_total", priority="3") == [900 * SECONDS]
    assert later("a wrap in a sum", "sequence_errors_total") == [2**32 - 1000 + 5000 * SECONDS + 70]


def test_an_adapter_that_vanishes_needs_no_peers(lo_host, build):
    ports = cluster(hosts=1)
    ports[1, 1]["gone"] = (False, True)
    suspect, = Verdict(lo_host, build, ports).view["suspects"]
    assert (suspect["host"], suspect["device"]) == ("gpu1", "mlx5_1")
    assert "adapter missing" in suspect["reason"]


@pytest.mark.parametrize("counter, most", [("symbol_error", 65535), ("link_downed", 255),
                                           ("local_link_integrity_errors", 15)])
def test_errors_that_fill_their_counter_count(lo_host, build, counter, most):
    ports = cluster(hosts=1, link_layer="InfiniBand")
    ports[1, 0][f"counters/{counter}"] = (most, most)
    ports[1, 1][f"counters/{counter}"] = (3, most)
    assert [row["device"] for row in Verdict(lo_host, build, ports).view["suspects"]] == ["mlx5_1"]


def test_what_was_not_seen_is_said(lo_host, build, verdict):
    assert verdict("healthy").view["not_seen"] == [
        "the switches' ports, as no counters came by sFlow"]
    assert "no cable: 6 ports" in verdict("an uncabled rail").view["not_seen"][0]
    ports = cluster(3, 1)
    ports[1, 0].update(quiet=[], pause=[])
    ports[2, 0].update(driver="acme", quiet=["hw_counters/oops"], loss=[], pause=[], bytes=[],
                       packets=[])
    ports[3, 0]["counters/port_xmit_wait"] = (2**32 - 1,) * 2
    view = Verdict(lo_host, build, ports).view
    assert view["suspects"] == []
    for pattern in ("unknown driver.*1 port of acme .gpu2", "^traffic", "^loss", "ethtool.*2 ports",
                    "maximum.*gpu3"):
        assert any(re.search(pattern, line)
                   for line in view["not_seen"]), (pattern, view["not_seen"])


@pytest.mark.parametrize("driver, known_counters", [
    ("mlx5_core", "fcs_errors symbol_errors fec_corrected_bits receive_discards link_downs "
                  "pcie_stalled_seconds pause_sent_seconds pause_received_frames"),
    ("ice", "fcs_errors symbol_errors receive_discards receive_errors pause_sent_frames")])
def test_real_statistics_are_understood(lo_host, build, driver, known_counters):
    text = shared(f"cases/monitor/ethtool/{driver}").read_text()
    real = {f"ethtool/{name}": (int(value),) * 2
            for name, value in re.findall(r"(\S+): (\d+)", text)}
    result = Verdict(lo_host, build, cluster(1, 1, driver=driver, quiet=[], pause=[], **real))
    page = result.pages["gpu1"][1]
    assert all(set(page.values(f"port_{name}_total")) == {0} for name in known_counters.split())
    assert page.values("port_pcie_errors_total") == ([34] if driver == "mlx5_core" else [])
    assert (result.view["suspects"], result.view["ports"][0]["lacks"]) == ([], None)
