"""Faults that are aimed at one packet, and ECN, as tshark sees them."""

import json

import pytest

from harness import need, pair

MESSAGES, PACKETS_EACH = 6, 4
SEND_OPCODES, ACK, CNP = range(6), 17, 129


def pingpong(host, server_options, client_options, kind="rc", flags="-s 4096 -m 1024"):
    need(f"ibv_{kind}_pingpong")
    port = host.free_port()
    command = f"ibv_{kind}_pingpong -g 0 -e {flags} -n {MESSAGES} -p {port}"
    return pair(host, host.rdma(command, f"--address 127.0.0.1 {server_options}"),
                host, host.rdma(f"{command} 127.0.0.1", f"--address 127.0.0.2 {client_options}"),
                port=port)


def first_psn(process):
    return int(process.stdout.split("PSN ")[1][:8], 16)


def packets(host, capture, *fields):
    need("tshark")
    options = [word for field in fields for word in ("-e", field)]
    text = host.run(["tshark", "-r", capture, "-T", "fields", *options]).stdout
    return [line.split("\t") for line in text.splitlines()]


def sent_by(host, source, captures, opcodes, origins):
    """For each capture, the PSNs of those packets, counted from its origin."""
    need("mergecap")
    host.run(["mergecap", "-a", "-w", "all.pcap", *captures])
    rows = packets(host, "all.pcap", "ip.src", "infiniband.bth.opcode", "infiniband.bth.psn",
                   "infiniband.bth.destqp")
    runs = {}
    for address, opcode, psn, qp in rows:
        if address == source and int(opcode) in opcodes:
            runs.setdefault(int(qp, 16), []).append(int(psn))
    return [[(psn - origin) % 2**24 for psn in runs[qp]] for qp, origin in origins]


def qp_of(process):
    return int(process.stdout.split("QPN ")[1][:8], 16)


@pytest.mark.parametrize("runs", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_drop_n_drops_the_same_packets_in_every_run(lo_host, runs):
    """The resends that the first loss causes, and the ACKs between, do not shift the second."""
    captures, origins = [f"{run}.pcap" for run in range(runs)], []
    for capture in captures:
        server, client = pingpong(lo_host, "--wire", f"--fault drop=6,drop=15 --capture {capture}")
        origins.append((qp_of(server), first_psn(client)))
    for psns in sent_by(lo_host, "127.0.0.2", captures, SEND_OPCODES, origins):
        first_seen = list(dict.fromkeys(psns))
        overtaken = [psn for at, psn in enumerate(first_seen) if psn < max(first_seen[:at + 1])]
        assert overtaken == [5, 14] and sorted(first_seen) == [*range(MESSAGES * PACKETS_EACH)]


def test_the_second_ack_is_dropped_and_its_message_sent_again(lo_host):
    server, client = pingpong(lo_host, "--fault drop=ack:2 --capture a.pcap", "--wire")
    (psns,) = sent_by(lo_host, "127.0.0.2", ["a.pcap"], SEND_OPCODES,
                      [(qp_of(server), first_psn(client))])
    repeated = [psn for at, psn in enumerate(psns) if psn in psns[:at]]
    assert repeated[0] == PACKETS_EACH


@pytest.mark.parametrize("kind, flags", [("rc", "-s 4096 -m 1024"), ("ud", "-s 512")])
def test_a_marked_packet_is_answered_with_a_cnp(lo_host, kind, flags):
    _, client = pingpong(lo_host, "--wire", "--fault ecn=send:2 --capture e.pcap", kind, flags)
    rows = packets(lo_host, "e.pcap", "ip.src", "ip.dsfield.ecn", "infiniband.bth.opcode",
                   "infiniband.bth.destqp", "udp.length", "ip.dsfield.dscp")
    assert [row[0] for row in rows if row[1] == "3"] == ["127.0.0.2"]
    assert [[row[0], int(row[3], 16), *row[4:]] for row in rows if row[2] == str(CNP)] == [
        ["127.0.0.1", qp_of(client), str(8 + 12 + 16 + 4), "48"]]
    report = json.loads(lo_host.run("verbena analyze --json e.pcap", status=None).stdout)
    assert {"cnp", "congestion"} == {finding["id"] for finding in report["findings"]}
