"""Packets made with scapy, sent to a QP of our own in a namespace of our own.

None may touch memory, each is counted, and each gets the NAK or the silence that the rules ask for.
"""

import json
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from harness import Network, need_module, need, shared, wait_until
from harness.device import counters

roce = need_module("scapy.contrib.roce")
inet = need_module("scapy.layers.inet")

# As in tests/device/verbs/target.c.
BLOCK, PEER_QP, PSN, MTU, QKEY = 4096, 0x77, 0x1000, 512, 0x11223344

SEND_FIRST, SEND_LAST, SEND_ONLY = 0, 2, 4
WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST, WRITE_ONLY = 6, 7, 8, 10
READ, READ_RESPONSE_ONLY, ACK, ATOMIC_ACK, FETCH_ADD = 12, 16, 17, 18, 20
UC, UD = 0x20, 0x60
NAK_SEQUENCE, NAK_INVALID, NAK_ACCESS, RNR_NAK = 0x60, 0x61, 0x62, 0x20
RTS, ERROR = 3, 6
FLUSHED = [5, 0]
DATA = b"\xaa" * 64


class Target:
    """The program under test, and the sockets of the peer that it is connected to."""

    def __init__(self, hosts, kind):
        self.host, self.peer, self._raw, self._replies = hosts
        program = self.host.build.program("verbs_target")
        self.process = self.host.start(self.host.rdma([program, kind, self.peer.address]))
        vars(self).update(json.loads(self.process.wait_for(r"^\{.*\}$")[0]))

    def packet(self, opcode, body=b"", psn=PSN, source=None, ip_id=1, **bth):
        padding = -len(body) % 4
        bth = {"dqpn": self.qp, "ackreq": 1, "padcount": padding, **bth}
        return bytes(inet.IP(src=source or self.peer.address, dst=self.host.address, id=ip_id,
                             flags="DF") / inet.UDP(sport=50000, dport=4791, chksum=0) /
                     roce.BTH(opcode=opcode, psn=psn, **bth) / (body + bytes(padding)))

    def reth(self, length=len(DATA), offset=0, key=None, address=None):
        return struct.pack("!QII", address or self.address + offset, key or self.rkey, length)

    def write(self, **changes):
        return self.packet(WRITE_ONLY, self.reth() + DATA, **changes)

    def add(self, offset=0, key=None):
        return self.packet(FETCH_ADD, struct.pack("!QIQQ", self.address + offset,
                                                  key or self.rkey, 5, 0))

    def send(self, *packets):
        for packet in packets:
            self._raw.sendto(packet, (self.host.address, 0))

    def reply(self):
        """The opcode, the PSN, and all between the BTH and the ICRC."""
        data = self._replies.recv(65536)
        assert int.from_bytes(data[5:8], "big") == PEER_QP
        return data[0], int.from_bytes(data[9:12], "big"), data[12:-4]

    def expect_nak(self, syndrome, psn=PSN):
        opcode, got, body = self.reply()
        assert (opcode, got, body[0]) == (ACK, psn, syndrome)

    def expect_count(self, *names):
        wait_until(lambda: sum(counters(self.host)[name] for name in names) == 1,
                   f"one of {names} to be counted", timeout=30)

    def finish(self, state, completions, *placed):
        """Memory must be all zeros but for `placed`, pairs of an offset and bytes."""
        self.process.signal(signal.SIGUSR1)
        report = json.loads(self.process.wait().stdout.splitlines()[-1])
        memory = bytearray(4 * BLOCK)
        for offset, data in placed:
            memory[offset:offset + len(data)] = data
        assert bytes.fromhex(report["memory"]) == memory
        assert (report["state"], report["completions"]) == (state, completions)


@pytest.fixture(scope="module")
def hosts(build):
    with Network(build) as network:
        host, peer = network.host(), network.host()
        with peer.open_socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw, \
                peer.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as replies:
            replies.bind((peer.address, 4791))
            replies.settimeout(60)
            yield host, peer, raw, replies


@pytest.fixture
def start(hosts):
    host, peer, _, replies = hosts
    yield lambda kind="rc": Target(hosts, kind)
    host.stop_processes()
    wait_until(lambda: not host.pids(), "the broker to send its final ACKs and leave")
    # A QP that goes away may repeat its last answer. A marker shows where those end.
    host.run(["bash", "-c", f"printf end >/dev/udp/{peer.address}/4791"])
    assert any(replies.recv(65536) == b"end" for _ in range(100))


def flip(packet, index):
    changed = bytearray(packet)
    changed[index] ^= 4
    return bytes(changed)


def cut(packet, length):
    """Keeps that much of the UDP payload. The kernel corrects the IP header's length."""
    return packet[:24] + struct.pack("!H", 8 + length) + packet[26:28 + length]


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def test_a_good_write_is_placed_and_acknowledged(start):
    target = start()
    target.send(target.write())
    opcode, psn, body = target.reply()
    assert (opcode, psn, body[0] >> 5, body[1:]) == (ACK, PSN, 0, b"\0\0\1")
    target.finish(RTS, [], (BLOCK, DATA))


@cases({
    "wrong key": lambda t: t.packet(WRITE_ONLY, t.reth(key=t.rkey ^ 0x5500) + DATA),
    "key of another PD": lambda t: t.packet(WRITE_ONLY, t.reth(key=t.other_pd) + DATA),
    "no right to write": lambda t: t.packet(WRITE_ONLY, t.reth(key=t.local_only) + DATA),
    "no right to read": lambda t: t.packet(READ, t.reth(key=t.local_only)),
    "no right to add": lambda t: t.add(key=t.local_only),
    "a byte past the end": lambda t: t.packet(WRITE_ONLY, t.reth(offset=BLOCK - 63) + DATA),
    "a byte before the start": lambda t: t.packet(WRITE_ONLY, t.reth(offset=-1) + DATA),
    "range that wraps": lambda t: t.packet(WRITE_ONLY, t.reth(address=2**64 - 32) + DATA),
    "long write that will overrun": lambda t: t.packet(WRITE_FIRST, t.reth(BLOCK + 1) + DATA * 8),
    "read of a gibibyte": lambda t: t.packet(READ, t.reth(1 << 30)),
})
def test_a_forbidden_access_gets_a_nak(start, case):
    target = start()
    target.send(case(target))
    target.expect_nak(NAK_ACCESS)
    target.expect_count("remote_access_errors")
    target.finish(ERROR, [FLUSHED])


@cases({
    "more data than announced": lambda t: t.packet(WRITE_ONLY, t.reth(8) + DATA),
    "less data than announced": lambda t: t.packet(WRITE_ONLY, t.reth(128) + DATA),
    "data where none is announced": lambda t: t.packet(WRITE_ONLY, t.reth(0, key=1) + DATA),
    "write over the MTU": lambda t: t.packet(WRITE_ONLY, t.reth(2 * MTU) + DATA * 16),
    "send over the MTU": lambda t: t.packet(SEND_ONLY, DATA * 9),
    "first packet under the MTU": lambda t: t.packet(WRITE_FIRST, t.reth(2 * MTU) + DATA),
    "first packet of two MTUs": lambda t: t.packet(WRITE_FIRST, t.reth(4 * MTU) + DATA * 16),
    "middle with no first": lambda t: t.packet(WRITE_MIDDLE, DATA * 8),
    "last with no first": lambda t: t.packet(SEND_LAST, DATA),
    "misaligned atomic": lambda t: t.add(offset=4),
    "reserved opcode": lambda t: t.packet(0x1f, DATA),
})
def test_an_invalid_request_gets_a_nak(start, case):
    target = start()
    target.send(case(target))
    target.expect_nak(NAK_INVALID)
    target.expect_count("invalid_requests")
    target.finish(ERROR, [FLUSHED])


def test_a_write_cannot_grow_past_the_range_that_was_checked(start):
    target = start()
    target.send(target.packet(WRITE_FIRST, target.reth(MTU + 4, BLOCK - MTU - 4) + DATA * 8,
                              ackreq=0), target.packet(WRITE_LAST, DATA, PSN + 1))
    opcode, psn, body = target.reply()
    if psn == PSN:  # The first packet may be acknowledged unasked.
        opcode, psn, body = target.reply()
    assert (opcode, psn, body[0]) == (ACK, PSN + 1, NAK_INVALID)
    target.finish(ERROR, [FLUSHED], (2 * BLOCK - MTU - 4, DATA * 8))


@cases({
    "a bit of the data flipped": (lambda t: flip(t.write(), -10), "icrc_errors"),
    "a bit of the ICRC flipped": (lambda t: flip(t.write(), -1), "icrc_errors"),
    "a stranger's address": (lambda t: t.write(source="10.88.0.99"), "wrong_source"),
    "another partition": (lambda t: t.write(pkey=0x8001), "wrong_pkey"),
    "another QP": (lambda t: t.write(dqpn=t.qp ^ 0x4000), "unknown_qp"),
    "another version": (lambda t: t.write(version=1), "malformed_packets"),
    "half a BTH": (lambda t: cut(t.write(), 8), "malformed_packets"),
    "half a RETH": (lambda t: t.packet(WRITE_ONLY, t.reth()[:8]), "malformed_packets"),
    "another service": (lambda t: t.packet(UC | WRITE_ONLY, t.reth() + DATA), "malformed_packets",
                        "unknown_qp"),
})
def test_a_packet_that_is_not_the_peers_is_dropped_in_silence(start, case):
    make, *names = case
    target = start()
    target.send(make(target))
    target.expect_count(*names)
    target.send(target.packet(READ, target.reth()))
    opcode, psn, body = target.reply()
    assert (opcode, psn, body[4:]) == (READ_RESPONSE_ONLY, PSN, bytes(len(DATA)))
    target.finish(RTS, [])


def test_responses_that_nobody_asked_for_are_ignored(start):
    target = start()
    own_psn = 0x123456
    target.send(target.packet(READ_RESPONSE_ONLY, bytes(4) + DATA, own_psn),
                target.packet(ATOMIC_ACK, bytes(4) + DATA[:8], own_psn),
                target.packet(ACK, bytes([NAK_ACCESS, 0, 0, 0]), own_psn),
                target.packet(READ, target.reth()))
    assert target.reply()[:2] == (READ_RESPONSE_ONLY, PSN)
    target.finish(RTS, [])


def test_a_gap_gets_a_nak_that_names_the_missing_psn(start):
    target = start()
    target.send(target.write(psn=PSN + 1))
    target.expect_nak(NAK_SEQUENCE)
    target.expect_count("out_of_sequence")
    target.finish(RTS, [])


def test_a_duplicate_atomic_is_answered_again_and_done_once(start):
    target = start()
    for _ in range(2):
        target.send(target.add())
        opcode, psn, body = target.reply()
        assert (opcode, psn, body[4:]) == (ATOMIC_ACK, PSN, bytes(8))
    target.expect_count("duplicates")
    target.finish(RTS, [], (BLOCK, struct.pack("=Q", 5)))


def test_a_duplicate_write_is_acknowledged_and_not_placed(start):
    target = start()
    target.send(target.write(psn=PSN - 1))
    assert target.reply()[:2] == (ACK, PSN - 1)
    target.finish(RTS, [])


def test_a_duplicate_read_cannot_reach_beyond_its_region(start):
    target = start()
    target.send(target.write())
    assert target.reply()[:2] == (ACK, PSN)
    target.send(target.packet(READ, target.reth(), PSN + 1))
    assert target.reply()[2][4:] == DATA
    target.send(target.packet(READ, target.reth(offset=-BLOCK), PSN + 1),
                target.packet(READ, target.reth(), PSN + 2))
    # It may be refused, dropped, or answered as the original was.
    opcode, _, body = target.reply()
    assert opcode == ACK or body[4:] == DATA


def test_a_send_with_no_receive_gets_an_rnr_nak_with_the_qps_timer(start):
    target = start()
    target.send(target.packet(SEND_ONLY, DATA))
    assert target.reply()[:2] == (ACK, PSN)
    target.send(target.packet(SEND_ONLY, DATA, PSN + 1))
    target.expect_nak(RNR_NAK | 12, PSN + 1)
    target.finish(RTS, [[0, len(DATA)]], (3 * BLOCK, DATA))


def test_uc_drops_a_forbidden_write_and_a_message_with_a_gap(start):
    target = start("uc")
    target.send(target.packet(UC | WRITE_ONLY, target.reth(key=target.other_pd) + DATA),
                target.packet(UC | SEND_FIRST, bytes(MTU), PSN + 1),
                target.packet(UC | SEND_LAST, DATA, PSN + 3),
                target.packet(UC | SEND_ONLY, DATA[:7], PSN + 4))
    wait_until(lambda: counters(target.host)["rx_packets"] == 4, "the packets")
    target.expect_count("remote_access_errors")
    target.finish(RTS, [[0, 7]], (3 * BLOCK, DATA[:7]))


def test_ud_drops_a_wrong_qkey(start):
    target = start("ud")
    target.send(target.packet(UD | SEND_ONLY, struct.pack("!II", QKEY + 1, PEER_QP) + DATA))
    target.expect_count("wrong_qkey")
    target.finish(RTS, [])


def test_damage_that_another_ip_id_would_explain_is_not_placed(start):
    target = start()
    target.send(target.packet(WRITE_ONLY, target.reth() + b"\x55" * 64, ip_id=0x9000))
    target.expect_nak(NAK_SEQUENCE)
    # The true packet has an id that nothing predicts either, and so has its resend.
    target.send(target.write(ip_id=0x2000))
    target.expect_nak(NAK_SEQUENCE)
    target.send(target.write(ip_id=0x6000))
    opcode, psn, body = target.reply()
    assert (opcode, psn, body[0] >> 5) == (ACK, PSN, 0)
    target.finish(RTS, [], (BLOCK, DATA))


def test_the_next_packet_confirms_an_ip_id_that_has_jumped(start):
    target = start()
    target.process.signal(signal.SIGSTOP)
    wait_until(lambda: all(") T " in (task / "stat").read_text() for task in
                           Path(f"/proc/{target.process.pid}/task").iterdir()), "it to stop")
    target.send(target.write(ip_id=0x7000), target.write(ip_id=0x7001, psn=PSN + 1))
    target.process.signal(signal.SIGCONT)
    while (answer := target.reply())[1] != PSN + 1:
        assert answer[2][0] >> 5 == 0
    assert counters(target.host)["sequence_naks_sent"] == 0
    target.finish(RTS, [], (BLOCK, DATA))


@pytest.mark.parametrize("name, source", [("mlx-rocev2-nvmeof-midstream", "10.10.10.25"),
                                          ("mlx-rocev2-nvmeof-midstream", "10.10.10.27"),
                                          ("rxe-nccl-ring-node1", "172.30.0.11"),
                                          ("rxe-nccl-ring-node1", "172.30.0.25")])
def test_the_ip_ids_of_real_senders_cost_a_resend_only_where_they_jump(start, name, source):
    need("tshark")
    fields = subprocess.run(["tshark", "-r", shared(f"captures/public/{name}.pcap"), "-Y",
                             f"ip.src == {source} && udp.dstport == 4791", "-Tfields", "-eip.id"],
                            capture_output=True, check=True, timeout=120).stdout
    ids = [int(field, 16) for field in fields.split()]
    jumps = 1 + sum((new - old) % 65536 > 32 for old, new in zip(ids, ids[1:]))
    target, resends = start(), 0
    for index, ip_id in enumerate(ids):
        psn = (PSN + index) % 2**24
        target.send(target.write(psn=psn, ip_id=ip_id or 1))
        if (answer := target.reply())[2][0] == NAK_SEQUENCE:
            resends += 1
            target.send(target.write(psn=psn, ip_id=ip_id % 65535 + 1))
            answer = target.reply()
        assert (answer[1], answer[2][0] >> 5) == (psn, 0)
    assert len(ids) >= 20 and 1 <= resends <= jumps
    target.finish(RTS, [], (BLOCK, DATA))
