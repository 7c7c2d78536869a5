"""What --capture writes, as tshark and scapy read it, beside what really crossed the network."""

import collections
import contextlib
import socket
import struct

import pytest

from harness import need, need_module
from harness.device import Ends, Stream

ETH_P_ALL = 3


def tshark(host, file, *fields):
    need("tshark")
    command = ["tshark", "-n", "-r", file, "-T", "fields", *(f"-e{field}" for field in fields)]
    return [tuple(line.split("\t")) for line in host.run(command).stdout.splitlines()]


def test_tshark_finds_every_packet_of_a_pingpong_once(host):
    Ends(host, host, "--capture run.pcap").pingpong("uc", "-n 25 -s 4096 -m 1024 -g 1")
    rows = tshark(host, "run.pcap", "infiniband.bth.destqp", "infiniband.bth.psn",
                  "infiniband.bth.opcode", "udp.dstport", "_ws.malformed")
    assert len(set(rows)) == len(rows)
    # 25 messages each way, each a UC Send First, two Middles and a Last.
    assert collections.Counter(row[2:] for row in rows) == {
        ("32", "4791", ""): 50, ("33", "4791", ""): 100, ("34", "4791", ""): 50}


def test_scapy_agrees_with_every_icrc(host, build, workdir):
    roce, utils = need_module("scapy.contrib.roce"), need_module("scapy.utils")
    Ends(host, host, "--capture unreliable.pcap").transfer(build, "uc,ud")
    Ends(host, host, "--capture reliable.pcap").pingpong("rc", "-n 20 -g 1")
    packets = [packet for file in workdir.glob("*.pcap") for packet in utils.rdpcap(str(file))]
    assert len(packets) > 200
    for packet in packets:
        assert packet[roce.BTH].compute_icrc(None) == bytes(packet)[-4:], packet.summary()


def roce_payload(frame):
    """From the BTH to the ICRC, or None if the Ethernet frame is not RoCEv2."""
    start, protocol = {b"\x08\x00": (34, 23), b"\x86\xdd": (54, 20)}.get(frame[12:14], (0, 0))
    if start and frame[protocol] == 17 and frame[start + 2:start + 4] == struct.pack("!H", 4791):
        return frame[start + 8:]
    return None


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_a_capture_holds_what_crossed_the_wire(network, two_hosts, workdir, ipv6):
    utils = need_module("scapy.utils")
    for host in two_hosts:
        host.admin("ip link set eth0 gso_max_segs 1")
    with network.switch.open_socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        tap.bind(("port1", ETH_P_ALL))
        tap.settimeout(60)
        Ends(*two_hosts, "--capture %p.pcap", ipv6).pingpong("uc", "-n 5 -s 5000 -g 1")
        frames = (tap.recv(65536) for _ in range(500))
        payloads = filter(None, map(roce_payload, frames))
        crossed = sorted(next(payloads) for _ in range(50))
    files = list(workdir.glob("*.pcap"))
    assert len(files) == 2
    for file in files:
        with contextlib.closing(utils.RawPcapReader(str(file))) as reader:
            assert sorted(roce_payload(frame) for frame, _ in reader) == crossed


def test_a_capture_is_readable_after_kill(host):
    stream = Stream(host, "--capture run.pcap")
    client = stream.client("-s 100")
    client.wait_for("sent")
    client.stop()
    stream.server.stop()
    opcodes = {opcode for opcode, in tshark(host, "run.pcap", "infiniband.bth.opcode")}
    assert opcodes == {"5", "17"}  # RC Send Only with Immediate, and Acknowledge
