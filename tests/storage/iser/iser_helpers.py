"""Our target as a process, tgt as a peer, and an initiator that sends whatever it is told to."""

import itertools
import os
import random
import socket
import struct

from harness import need, wait_until

IQN = "iqn.2026-01.com.example:disk"
INITIATOR = "iqn.2026-01.com.example:host"
MIB = 1 << 20
POWER_ON = 0x062900
_numbers = itertools.count()


def noise(size, seed=1):
    return random.Random(seed).randbytes(size)


def make_file(folder, name, content=b"", size=None):
    path = folder / name
    path.write_bytes(content)
    if size:
        os.truncate(path, size)
    path.chmod(0o666)
    return path


def make_slow_file(folder, name, size=16 << 30):
    """Takes little space, but a copy must read all of it: the last byte of each MiB is data."""
    path = make_file(folder, name, size=size)
    with path.open("r+b") as file:
        for end in range(MIB, size + 1, MIB):
            os.pwrite(file.fileno(), b"x", end - 1)
    return path


def tcp_socket(host):
    made = (host.open_socket(socket.AF_INET, socket.SOCK_STREAM) if host.namespace
            else socket.socket())
    made.settimeout(60)
    return made


class Target:
    """`verbena iser serve`. `device` is options of `verbena run`, or None for TCP alone."""

    def __init__(self, host, device=None, options="", images=None, env=None, prefix=(), port=0):
        self.host, self.device = host, device
        self.scheme = "iscsi" if device is None else "iser"
        self.images = images or [make_file(host.dir, f"disk{next(_numbers)}.img", size=16 * MIB)]
        self.image = self.images[0]
        listen = f"{'iscsi://' if device is None else ''}{host.address}:{port}"
        self.process = host.start([*prefix, *self.wrap(
            ["verbena", "iser", "serve", *self.images, "--iqn", IQN, "--listen", listen,
             *options.split()])], env=env)
        self.port = int(self.process.wait_for(r"listening on \S+:(\d+) ")[1])
        self.portal = f"{host.address}:{self.port}"
        self.url = f"{self.scheme}://{self.portal}/{IQN}/0"

    def wrap(self, command):
        return command if self.device is None else self.host.rdma(command, self.device)

    def client(self, *words, **options):
        return self.host.run(self.wrap(["verbena", "iser", *words]), **options)

    def connect(self):
        made = tcp_socket(self.host)
        made.connect((self.host.address, self.port))
        return Raw(made)


def start_tgt(host, device, image, thin=False):
    """Serves the image as LUN 1 over iSER, and returns its URL. The host must be a namespace."""
    need("tgtd")
    host.need_namespace()
    env = {"TGT_IPC_SOCKET": str(host.dir / f"tgt{next(_numbers)}")}
    daemon = host.start(host.rdma(f"tgtd -f --iscsi portal={host.address}:3270 "
                                  "--iser pool_sz_mb=64,buf_sz_kb=1024", device),
                        env=env, root=True)

    def admin(words, status=0):
        return host.run(f"tgtadm --lld iser {words}", env=env, root=True, status=status)

    wait_until(lambda: not daemon.running or admin("-m target -o show", None).returncode == 0,
               "tgtd")
    admin(f"-m target -o new -t 1 -T {IQN}")
    admin(f"-m logicalunit -o new -t 1 -l 1 -b {image}")
    if thin:
        admin("-m logicalunit -o update -t 1 -l 1 --params thin_provisioning=1")
    admin("-m target -o bind -t 1 -I ALL")
    admin("-m target -o bind -t 1 -Q iqn.2026-12.invalid.verbena:initiator")
    return f"iser://{host.address}:3260/{IQN}/1"


def pdu(opcode, flags, itt=0, word=0, cmd_sn=1, tail=b"", data=b"", lun=bytes(8), length=None):
    """`word` is bytes 20 to 23, and `tail` starts at byte 32. The data is not padded."""
    size = len(data) if length is None else length
    return struct.pack(">BBxxI8sIII4x16s", opcode, flags, size, lun, itt, word, cmd_sn, tail) + data


def login_pdu(flags=0x87, **keys):
    pairs = {"InitiatorName": INITIATOR, "TargetName": IQN, **keys}
    text = "".join(f"{key}={value}\0" for key, value in pairs.items() if value is not None)
    return pdu(0x43, flags, data=text.encode(), lun=b"\x80" + os.urandom(5) + bytes(2))


def data_out(itt, ttt, number, offset, data, final):
    return pdu(0x05, 0x80 * final, itt, ttt, 0, struct.pack(">4xII", number, offset), data)


def cdb10(opcode, lba, blocks, flags=0):
    return struct.pack(">BBIxHx", opcode, flags, lba, blocks)


TEST_UNIT_READY = pdu(0x41, 0x81)


class Answer:
    def __init__(self, header, data):
        self.header, self.data = header, data
        self.opcode, self.flags, self.response, self.status = header[:4]
        (self.itt, self.ttt, self.stat_sn, self.exp_cmd_sn, self.max_cmd_sn, self.data_sn,
         self.offset, self.residual) = struct.unpack(">8I", header[16:48])
        self.login_status = self.data_sn >> 16

    @property
    def keys(self):
        return dict(pair.split("=", 1) for pair in self.data.decode().split("\0") if pair)

    @property
    def sense(self):
        """As 0xKKCCQQ, from the fixed format."""
        return self.data[4] << 16 | self.data[14] << 8 | self.data[15] if self.status == 2 else 0


class Raw:
    """iSCSI over TCP, written from RFC 7143."""

    def __init__(self, connected):
        self.socket, self.file = connected, connected.makefile("rb")
        self.cmd_sn = 1

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.file.close()
        self.socket.close()

    def send(self, message):
        self.socket.sendall(message + bytes(-len(message) % 4))

    def receive(self):
        """None when the peer has closed the connection."""
        try:
            header = self.file.read(48)
        except ConnectionResetError:
            return None
        length = int.from_bytes(header[5:8], "big")
        return Answer(header, self.file.read(length + -length % 4)[:length]) if header else None

    def login(self, flags=0x87, **keys):
        """A session that begins also takes LUN 0's power-on unit attention."""
        self.send(login_pdu(flags, **keys))
        answer = self.receive()
        if answer.flags & 0x83 == 0x83 and "SessionType" not in keys:
            self.send(TEST_UNIT_READY)
            assert self.receive().sense == POWER_ON
        return answer

    def command(self, cdb, flags=0x81, expected=0, data=b"", lun=0):
        """Sends a command, and returns its tag."""
        self.send(pdu(0x01, flags, self.cmd_sn, expected, self.cmd_sn, cdb, data,
                      bytes([0, lun]) + bytes(6)))
        self.cmd_sn += 1
        return self.cmd_sn - 1

    def execute(self, cdb, data=b"", reads=0, lun=0):
        self.command(cdb, 0xa1 if data else 0xc1 if reads else 0x81, len(data) or reads, data, lun)
        return self.receive()


def control(message, read_stag=0, write_stag=0):
    flags = 0x10 | 8 * bool(write_stag) | 4 * bool(read_stag)
    return (struct.pack(">B3xIQIQ", flags, write_stag, 4096, read_stag, 4096) + message).hex()


def talk(target, *messages):
    """Logs in over iSER, and returns the answers to the messages; None for a disconnection."""
    login = control(login_pdu(RDMAExtensions="Yes", InitialR2T="No", FirstBurstLength=65536,
                              TaggedBufferForSolicitedDataOnly="No"))
    lines = target.host.run(target.wrap([target.host.build.program("iser_raw"), target.host.address,
                                         target.port, login, control(TEST_UNIT_READY),
                                         *messages])).stdout.split()
    return [None if line == "closed" else bytes.fromhex(line) for line in lines[2:]]
