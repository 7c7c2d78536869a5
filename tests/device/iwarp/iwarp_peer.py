"""An iWARP peer written from the RFCs, with none of Verbena's code, and the actor's controls."""

import contextlib
import json
import socket
import struct
from collections import namedtuple

from harness.process import TIMEOUT

REQUEST, REPLY = b"MPA ID Req Frame", b"MPA ID Rep Frame"
MARKERS, CRC, REJECTED, ENHANCED = 0x80, 0x40, 0x20, 0x10
PEER_TO_PEER, RTR_SEND, RTR_WRITE, RTR_READ = 1 << 31, 1 << 30, 1 << 15, 1 << 14
(WRITE, READ_REQUEST, READ_RESPONSE, SEND, SEND_INV, SEND_SE, SEND_SE_INV, TERMINATE, IMMEDIATE,
 IMMEDIATE_SE, ATOMIC_REQUEST, ATOMIC_RESPONSE) = range(12)
QUEUES = {READ_REQUEST: 1, ATOMIC_REQUEST: 1, TERMINATE: 2, ATOMIC_RESPONSE: 3}
ONES = 2**64 - 1

# From <infiniband/verbs.h>.
WR = {"write": 0, "write_imm": 1, "send": 2, "send_imm": 3, "read": 4, "cmp_swap": 5,
      "fetch_add": 6, "send_inv": 9}
FENCE, SIGNALED, SOLICITED = 1, 2, 4
(SUCCESS, LOC_LEN_ERR, LOC_QP_OP_ERR, _, LOC_PROT_ERR, FLUSHED, _, BAD_RESP_ERR, _,
 REM_INV_REQ_ERR, REM_ACCESS_ERR) = range(11)
QP_FATAL, QP_REQ_ERR, QP_ACCESS_ERR, PORT_ACTIVE, PORT_ERR = 1, 2, 3, 9, 10
REGION_SIZE = 16 << 20

Frame = namedtuple("Frame", "key flags revision enhanced private")
Segment = namedtuple("Segment", "opcode last stag offset queue msn payload")
Event = namedtuple("Event", "name status responder_resources initiator_depth private")
Completion = namedtuple("Completion", "status opcode length flags immediate")


def _crc_entry(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_entry(byte) for byte in range(256)]


def crc32c(data):
    value = 0xFFFFFFFF
    for byte in data:
        value = value >> 8 ^ _CRC_TABLE[(value ^ byte) & 0xFF]
    return struct.pack("<I", value ^ 0xFFFFFFFF)


assert crc32c(bytes(32)) == bytes.fromhex("aa36918a")  # RFC 3720, B.4


def mpa_frame(key, flags=CRC, ird=4, ord_=4, modes=0, private=b"", revision=2):
    if revision >= 2:
        flags |= ENHANCED
        private = struct.pack(">I", modes | ird << 16 | ord_) + private
    return key + struct.pack(">BBH", flags, revision, len(private)) + private


def tagged(opcode, stag, offset, payload=b"", last=True):
    return struct.pack(">BBIQ", 0x81 | last << 6, 0x40 | opcode, stag, offset) + payload


def untagged(opcode, msn, payload=b"", offset=0, last=True, stag=0):
    return struct.pack(">BBIIII", 1 | last << 6, 0x40 | opcode, stag, QUEUES.get(opcode, 0), msn,
                       offset) + payload


def read_request(msn, size, stag, offset, sink=0x77, sink_offset=0x1000):
    return untagged(READ_REQUEST, msn, struct.pack(">IQIIQ", sink, sink_offset, size, stag, offset))


def atomic_request(msn, code, stag, offset, data, mask, compare=0, compare_mask=ONES):
    return untagged(ATOMIC_REQUEST, msn, struct.pack(">IIIQQQQQ", code, 1000 + msn, stag, offset,
                                                     data, mask, compare, compare_mask))


def tcp_socket(host):
    made = host.open_socket(socket.AF_INET, socket.SOCK_STREAM) if host.namespace \
        else socket.socket()
    made.settimeout(TIMEOUT)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return made


class Peer:
    def __init__(self, connection, crc=True):
        connection.settimeout(TIMEOUT)
        self.socket, self.crc = connection, crc
        self.markers = False
        self._position = 0

    def _exactly(self, count):
        data = b""
        while len(data) < count:
            more = self.socket.recv(count - len(data))
            assert more, f"the stream ended after {len(data)} of {count} bytes"
            data += more
        return data

    def frame(self):
        key, flags, revision, length = struct.unpack(">16sBBH", self._exactly(20))
        data = self._exactly(length)
        if flags & ENHANCED:
            return Frame(key, flags, revision, int.from_bytes(data[:4], "big"), data[4:])
        return Frame(key, flags, revision, None, data)

    def fpdu(self, ulpdu):
        body = struct.pack(">H", len(ulpdu)) + ulpdu
        body += bytes(-len(body) % 4)
        return body + (crc32c(body) if self.crc else bytes(4))

    def send(self, *ulpdus):
        self.socket.sendall(b"".join(map(self.fpdu, ulpdus)))

    def _unmarked(self, count, raw):
        """Reads on in an FPDU, adding to `raw` all that the stream holds, markers too."""
        data = b""
        while len(data) < count:
            if self.markers and self._position % 512 == 0:
                lead = 4 if (self._position - len(raw)) % 512 == 0 else 0
                marker = self._exactly(4)
                assert int.from_bytes(marker, "big") == max(len(raw) - lead, 0)
                raw += marker
                self._position += 4
            room = 512 - self._position % 512 if self.markers else count
            piece = self._exactly(min(count - len(data), room))
            raw += piece
            data += piece
            self._position += len(piece)
        return data

    def receive(self):
        raw = bytearray()
        length = int.from_bytes(self._unmarked(2, raw), "big")
        rest = self._unmarked(length + -(2 + length) % 4 + 4, raw)
        assert rest[-4:] == (crc32c(raw[:-4]) if self.crc else bytes(4))
        assert rest[0] & 0x3F == 1 and rest[1] >> 4 == 4, "both versions are 1"
        opcode, last = rest[1] & 15, bool(rest[0] & 0x40)
        if rest[0] & 0x80:
            return Segment(opcode, last, *struct.unpack(">IQ", rest[2:14]), None, None,
                           rest[14:length])
        stag, queue, msn, offset = struct.unpack(">IIII", rest[2:18])
        assert queue == QUEUES.get(opcode, 0)
        return Segment(opcode, last, stag, offset, queue, msn, rest[18:length])

    def message(self):
        """The first segment of the next message, with the payload of all."""
        first = segment = self.receive()
        payload = bytearray(first.payload)
        while not segment.last:
            segment = self.receive()
            assert segment._replace(last=False, payload=first.payload) == first._replace(
                offset=first.offset + len(payload))
            payload += segment.payload
        return first._replace(last=True, payload=bytes(payload))

    def terminate(self):
        """The error of the Terminate that comes next and last, and what it quotes."""
        segment = self.receive()
        assert (segment.opcode, segment.msn) == (TERMINATE, 1)
        assert self.ended()
        return int.from_bytes(segment.payload[:2], "big"), segment.payload[2:]

    def ended(self):
        with contextlib.suppress(ConnectionResetError):
            return self.socket.recv(1) == b""
        return True


class Actor:
    """tests/device/iwarp/actor.c on `machine`, controlled from `host`."""

    def __init__(self, host, options="", machine=None):
        self.host, self.machine = host, machine or host
        with tcp_socket(host) as door:
            door.bind((host.address, 0))
            door.listen()
            self.process = self.machine.start(self.machine.rdma(
                [host.build.program("iwarp_actor"), *door.getsockname()],
                f"--transport iwarp --explain {options}"))
            self._socket = door.accept()[0]
        self._socket.settimeout(TIMEOUT)
        self._lines = self._socket.makefile("rw")

    def close(self):
        self._lines.close()
        self._socket.close()

    def ask(self, *words):
        print(*(word.hex() if isinstance(word, bytes) else word for word in words),
              file=self._lines, flush=True)
        answer = self._lines.readline()
        assert answer, self.process
        return answer.split()

    def numbers(self, *words):
        return [int(word) for word in self.ask(*words)]

    def do(self, *words):
        assert self.numbers(*words) == [0]

    def listen(self, backlog=8, address=None):
        return self.numbers("listen", address or self.machine.address, 0, backlog)[0]

    def event(self):
        name, *numbers, private = self.ask("event")
        return Event(name, *map(int, numbers), bytes.fromhex(private[1:]))

    def expect(self, name):
        event = self.event()
        assert event.name == name, event
        return event

    def post(self, kind, offset=0, length=0, address=0, key=0, a=0, b=0, flags=SIGNALED):
        self.do("post", WR[kind], flags, offset, length, address, key, a, b)

    def poll(self):
        return Completion(*self.numbers("poll"))

    def get(self, offset, length):
        return bytes.fromhex("".join(self.ask("get", offset, length)))

    def counters(self):
        stat = json.loads(self.host.run("verbena stat --json").stdout)
        return {each["pid"]: each["counters"] for each in stat["processes"]}[self.process.pid]


class Stage:
    """Makes actors and peers on one host, and closes them."""

    def __init__(self, host):
        self.host = host
        self.cleanup = contextlib.ExitStack()

    def actor(self, options="", machine=None):
        return self.cleanup.enter_context(contextlib.closing(Actor(self.host, options, machine)))

    def dial(self, port):
        connection = self.cleanup.enter_context(tcp_socket(self.host))
        connection.connect((self.host.address, port))
        return Peer(connection)

    def called_by(self, actor, ird=4, ord_=4, private=b""):
        """The peer that the actor has just connected to. Its Request is yet to be read."""
        with tcp_socket(self.host) as door:
            door.bind((self.host.address, 0))
            door.listen()
            actor.ask("resolve", *door.getsockname())
            actor.do("connect", ird, ord_, private)
            return Peer(self.cleanup.enter_context(door.accept()[0]))

    def connected(self, options="", depth=4, flags=CRC, machine=None):
        """An actor that has connected to a peer; the actor's `base` and `key` name its region."""
        actor = self.actor(options, machine)
        peer = self.called_by(actor, depth, depth)
        peer.crc = bool((peer.frame().flags | flags) & CRC)
        peer.markers = bool(flags & MARKERS)
        peer.socket.sendall(mpa_frame(REPLY, flags, depth, depth))
        actor.expect("ESTABLISHED")
        actor.base, actor.key = actor.numbers("region")
        return actor, peer


def join(client, server, address=None):
    """Connects two actors."""
    address = address or server.machine.address
    client.ask("resolve", address, server.listen(address=address))
    client.do("connect", 4, 4)
    server.expect("CONNECT_REQUEST")
    server.do("accept", 4, 4)
    for actor in (client, server):
        actor.expect("ESTABLISHED")
        actor.base, actor.key = actor.numbers("region")
