"""dump on live sources, and both commands on what Verbena's own device records."""

import json
import re
import signal
import socket

import pytest

from harness import need, wait_until
from harness.device import Ends, Stream, sent
from inspect_helpers import LOSS, SEND, findings, pcap, read, roce, sflow, timed


def start_dump(host, words, root=False):
    dump = host.start(f"verbena dump {words}", root=root)
    dump.wait_for("listening on")
    return dump


def interrupt(dump):
    dump.signal(signal.SIGINT)
    return dump.wait()


def sends_and_acks(packets):
    return (
        {(p["dest_qp"], p["psn"]) for p in packets if p["op"].startswith(f"RC_{kind}")}
        for kind in ("SEND", "ACK")
    )


def test_our_own_device_shows_running_programs(host):
    dump = start_dump(host, "-i verbena0 --json")
    Ends(host, host).pingpong("rc", "-n 20 -s 100")
    packets = [json.loads(line) for line in interrupt(dump).stdout.splitlines()]
    sends, acks = sends_and_acks(packets)
    assert len(sends) == 40 and acks and {packet["icrc"] for packet in packets} == {"good"}
    assert f"{len(packets)} RDMA packets" in dump.stderr and ", 0 dropped" in dump.stderr


def test_a_sniffer_may_come_late_and_reports_its_drops(host):
    stream = Stream(host)
    client = stream.client()
    wait_until(lambda: sent(client), "traffic")
    dump = start_dump(host, "-i verbena0:1 -w late.pcap")
    dump.signal(signal.SIGSTOP)
    before = sent(client)
    wait_until(lambda: sent(client) > before + 5000, "more traffic than the sniffer can hold")
    client.signal(signal.SIGUSR1)
    client.wait()
    dump.signal(signal.SIGCONT)
    saved, dropped = re.search(
        r"(\d+) frames saved, (\d+) dropped", interrupt(dump).stderr
    ).groups()
    assert int(saved) and int(dropped)


def test_loopback_batches_are_split_and_ctrl_c_leaves_a_whole_file(verbena, lo_host, workdir):
    lo_host.need_namespace()
    dump = start_dump(lo_host, "-i lo -w lo.pcap", root=True)
    Ends(lo_host, lo_host, "--wire").pingpong("rc", "-n 5 -s 16384 -m 1024")
    assert ", 0 dropped" in interrupt(dump).stderr
    frames = read(workdir / "lo.pcap")
    packets = verbena.packets(frames)
    sends, _ = sends_and_acks(packets)
    assert len(sends) == 2 * 5 * 16 > len(frames) and {p["icrc"] for p in packets} == {"good"}
    assert verbena.analyze(frames)["totals"]["uncaptured"] == 0


def test_any_is_saved_with_the_cooked_header_that_names_interfaces(verbena, lo_host, workdir):
    lo_host.need_namespace()
    dump = start_dump(lo_host, "-i any -w any.pcap", root=True)
    Ends(lo_host, lo_host, "--wire").pingpong("rc", "-n 2 -s 100")
    interrupt(dump)
    assert {p["tap"]["name"] for p in verbena.packets(workdir / "any.pcap")} == {"ifindex 1"}


def test_an_interface_without_rdma_or_without_privilege_says_so(lo_host):
    lo_host.need_namespace()
    assert "-i verbena0" in interrupt(start_dump(lo_host, "-i lo", root=True)).stderr
    assert "CAP_NET_RAW" in lo_host.run("verbena dump -i lo", status=1).stderr
    assert (
        "no network interface or RDMA device"
        in lo_host.run("verbena dump -i nope9", status=1).stderr
    )
    assert "no port '2'" in lo_host.run("verbena dump -i verbena0:2", status=1).stderr


def test_sflow_from_a_switch(verbena, lo_host, workdir):
    dump = start_dump(lo_host, "-i sflow:127.0.0.1:0 -c 3 -w samples.pcap --json")
    port = int(dump.wait_for(r"sflow:127.0.0.1:(\d+)")[1])
    with lo_host.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as switch:
        for datagram in (
            b"noise",
            *(sflow(roce(1, 2, SEND, 7, psn, b"data")) for psn in (5, 70, 300)),
        ):
            switch.sendto(datagram, ("127.0.0.1", port))
    packets = [json.loads(line) for line in dump.wait().stdout.splitlines()]
    assert [(p["psn"], p["sflow"]["sampling_rate"]) for p in packets] == [
        (5, 64),
        (70, 64),
        (300, 64),
    ]
    assert findings(verbena.analyze(workdir / "samples.pcap")) == {"sampled"}


def test_a_pipe_is_shown_as_it_comes(lo_host, workdir):
    lo_host.run("mkfifo pipe")
    dump = lo_host.start("verbena dump -r pipe")
    with open(workdir / "pipe", "wb", buffering=0) as pipe:
        pipe.write(pcap(timed([roce(1, 2, SEND, 7, 12345, b"data")])))
        dump.wait_for("psn 12345")
        assert len(interrupt(dump).output.splitlines()) == 1


def test_our_own_clean_captures(verbena, host, build, workdir):
    Ends(host, host, "--capture clean.pcap").transfer(build)
    report = verbena.analyze(workdir / "clean.pcap")
    assert not findings(report) & LOSS - {"timeout"}  # a stalled peer may cause an early resend
    assert not any(
        report["totals"][key] for key in ("uncaptured", "icrc_errors", "capture_duplicates")
    )
    assert sorted(c["service"] for c in report["connections"] if c["paired_by"])[0] == "RC"


@pytest.mark.parametrize(
    "transport, handshake", [("roce", ["REQ", "REP", "RTU"]), ("iwarp", ["request", "reply"])]
)
def test_our_own_handshakes(verbena, host, workdir, transport, handshake):
    need("rping")
    port, options = host.free_port(), f"--transport {transport} --capture cm.pcap"
    server = host.start(host.rdma(f"rping -s -C 3 -a {host.address} -p {port}", options))
    wait_until(
        lambda: port
        in [
            int(e["local"].rsplit(":")[-1])
            for e in json.loads(host.run("verbena stat --json").stdout)["endpoints"]
            if "listen" in e["state"].lower()
        ],
        "a listener",
    )
    host.run(host.rdma(f"rping -c -V -C 3 -a {host.address} -p {port}", options))
    server.wait()
    packets = verbena.packets(workdir / "cm.pcap", "cm")
    assert [(p.get("cm") or p["mpa"])["type"] for p in packets][: len(handshake)] == handshake
    (connection,) = verbena.analyze(workdir / "cm.pcap")["connections"]
    assert (
        connection["service_port"] == port
        and connection["directions"][1]["operations"]["read"] == 3
    )


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_a_lossy_run_agrees_with_the_devices_counters(verbena, host, build, workdir, seed):
    host.need_namespace()
    export = host.start("verbena export --listen 127.0.0.1:0")
    port = int(export.wait_for(r"127\.0\.0\.1:(\d+)")[1])
    Ends(host, host, f"--fault loss=2%,seed={seed} --capture lossy.pcap").transfer(
        build, "rc", seed
    )
    with host.open_socket(socket.AF_INET, socket.SOCK_STREAM) as scraper:
        scraper.connect(("127.0.0.1", port))
        scraper.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        metrics = scraper.makefile().read()

    def counted(name):
        return sum(map(int, re.findall(rf"^verbena_port_{name}_total\S* (\d+)$", metrics, re.M)))

    totals = verbena.analyze(workdir / "lossy.pcap")["totals"]
    assert totals["naks"] == counted("sequence_errors") + counted("naks_received") > 0
    assert 0 < totals["retransmitted"] <= counted("retransmitted_packets")
    assert totals["uncaptured"] == totals["capture_duplicates"] == 0


def test_a_live_capture_of_another_port_stops_at_an_event(lo_host, workdir):
    lo_host.need_namespace()
    dump = start_dump(lo_host, "-i lo --roce-port 4792 -w rare.pcap --stop-on gap --stop-after 1 "
                      "udp and op send", root=True)
    with lo_host.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for psn in (1, 2, 5, 6, 7):
            sender.sendto(roce(1, 2, SEND, 7, psn, b"data")[42:], ("127.0.0.1", 4792))
    assert "4 frames saved" in dump.wait().stderr
    assert [frame.data[53] for frame in read(workdir / "rare.pcap")] == [1, 2, 5, 6]


def test_a_timed_capture_ends_on_a_quiet_link(lo_host, workdir):
    start_dump(lo_host, "-i sflow:127.0.0.1:0 -G 1 -W 1 -w timed.pcap").wait()
    assert read(workdir / "timed.pcap") == []
