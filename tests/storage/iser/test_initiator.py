"""Our initiator, against a target that misbehaves as it is told to."""

import struct

import pytest

from iser_helpers import IQN, MIB, Raw, Target, make_file, noise, pdu, tcp_socket

NO_TAG = 0xffffffff
ILLEGAL = 0x052000


class Scripted:
    """A thin disk of 1 MiB for one command of ours, from RFC 7143 and SBC-3. No WRITE SAME."""

    def __init__(self, host, *words):
        with tcp_socket(host) as listener:
            listener.bind((host.address, 0))
            listener.listen()
            url = f"iscsi://{host.address}:{listener.getsockname()[1]}/{IQN}/0"
            self.client = host.start(["verbena", "iser", *(url if word == "URL" else word
                                                           for word in words)])
            self.raw = Raw(listener.accept()[0])
        self.disk, self.written = bytearray(MIB), 0
        for flags, text in ((0x81, b"AuthMethod=None\0"),
                            (0x87, b"MaxRecvDataSegmentLength=65536\0")):
            self.send(0x23, flags, self.raw.receive().itt, text)

    def send(self, opcode, flags, itt, data=b"", status=0, tail=b""):
        header = bytearray(pdu(opcode, flags, itt, tail=struct.pack(">I", 9999) + tail, data=data))
        header[3] = status
        self.raw.send(bytes(header))

    def fail(self, request, sense):
        data = struct.pack(">HBxB4xB4xH4x", 18, 0x70, sense >> 16, 10, sense & 0xffff)
        self.send(0x21, 0x80, request.itt, data, 2)

    def answer(self, request):
        cdb = request.header[32:]
        start, length = (512 * field for field in struct.unpack(">2xIxH", cdb[:9]))
        replies = {0x12: b"", 0x1a: b"", 0x28: self.disk[start:start + length],
                   0x9e: struct.pack(">QIxxB", MIB // 512 - 1, 512, 0xc0)}
        if request.opcode == 0x46:
            self.send(0x26, 0x80, request.itt)
        elif cdb[0] in replies and cdb[:2] != b"\x9e\x12":  # nor GET LBA STATUS
            data = bytes(replies[cdb[0]]).ljust(32, b"\0")
            for at in range(0, len(data), 65536):
                self.send(0x25, 0x81 if at + 65536 >= len(data) else 0, request.itt,
                          data[at:at + 65536], tail=struct.pack(">II", at // 65536, at))
        elif cdb[0] in (0x2a, 0x35):
            self.disk[start:start + length] = request.data
            self.written += length
            self.send(0x21, 0x80, request.itt)
        else:
            self.fail(request, ILLEGAL)

    def serve(self, intercept=lambda request, opcode: False, status=0):
        """`intercept` returns whether it has answered. Returns the command's standard error."""
        with self.raw:
            while request := self.raw.receive():
                if not intercept(request, request.header[32] if request.opcode == 1 else None):
                    self.answer(request)
        return self.client.wait(status=status).stderr


@pytest.mark.parametrize("status", [0x08, 0x28], ids=["busy", "task set full"])
def test_a_busy_target_gets_the_command_again(lo_host, status):
    data, refusals = noise(4096), []
    target = Scripted(lo_host, "copy", make_file(lo_host.dir, "a", data), "URL")

    def refuse(request, opcode):
        if opcode == 0x2a and len(refusals) < 10:
            refusals.append(target.send(0x21, 0x80, request.itt, status=status))
            return True

    target.serve(refuse)
    assert target.disk[:4096] == data and len(refusals) == 10


def test_a_target_that_stays_busy_is_given_up_without_spinning(lo_host):
    target, tries = Scripted(lo_host, "info", "--timeout", "1", "URL"), []

    def refuse(request, opcode):
        if opcode is not None:
            tries.append(target.send(0x21, 0x80, request.itt, status=0x08))
            return True

    assert "the device is busy" in target.serve(refuse, status=1) and len(tries) < 30


def test_it_finishes_its_commands_and_logs_out_when_the_target_asks(lo_host):
    target, seen = Scripted(lo_host, "info", "URL"), []

    def ask(request, opcode):
        if not seen:
            target.send(0x32, 0x80, NO_TAG, tail=struct.pack(">B5xH", 1, 60))
        seen.append(request.opcode)

    assert "asked us to log out" in target.serve(ask, status=1)
    assert seen == [0x01, 0x46]


def test_the_largest_value_of_read_capacity_10_is_not_a_size(lo_host):
    target = Scripted(lo_host, "copy", "URL", "out")

    def old_disk(request, opcode):
        if opcode == 0x9e:
            target.fail(request, ILLEGAL)
        elif opcode == 0x25:
            target.send(0x25, 0x81, request.itt, struct.pack(">II", 0xffffffff, 512))
        return opcode in (0x9e, 0x25)

    assert "size is unknown" in target.serve(old_disk, status=1)


def test_a_copy_fails_if_the_cache_is_lost_before_its_flush(lo_host):
    target = Scripted(lo_host, "copy", make_file(lo_host.dir, "a", noise(4096)), "URL")
    attentions = [0x062901]

    def restart(request, opcode):
        if opcode == 0x35 and attentions:
            target.fail(request, attentions.pop())
            return True

    assert "lost the writes" in target.serve(restart, status=1)


def test_without_write_same_only_blocks_that_hold_data_are_zeroed(lo_host):
    data = bytes(32768) + noise(4096)
    target = Scripted(lo_host, "copy", make_file(lo_host.dir, "a", data), "URL")
    target.disk[8192:8195] = b"old"
    target.serve()
    assert target.disk[:len(data)] == data and target.written == 8192


@pytest.mark.parametrize("descriptor", [None, (0, 2048, 0), (0, 2048, 3), (2048, 8, 1), (0, 0, 1)],
                         ids=["refused", "mapped", "unknown", "other blocks", "no blocks"])
def test_blocks_are_read_unless_they_are_plainly_deallocated(lo_host, descriptor):
    target = Scripted(lo_host, "copy", "URL", "out")
    target.disk[:] = noise(MIB)

    def lba_status(request, opcode):
        if (opcode, request.header[33]) != (0x9e, 0x12):
            return False
        if descriptor:
            target.send(0x25, 0x81, request.itt, struct.pack(">I4xQIB3x", 20, *descriptor))
        else:
            target.fail(request, ILLEGAL)
        return True

    target.serve(lba_status)
    assert (lo_host.dir / "out").read_bytes() == target.disk


@pytest.mark.parametrize("action, rights", [("read", "3"), ("write", "4")])
def test_memory_gets_only_the_right_that_a_command_needs(build, lo_host, action, rights):
    """1 is IBV_ACCESS_LOCAL_WRITE, 2 REMOTE_WRITE and 4 REMOTE_READ."""
    target = Target(lo_host, "--transport roce")
    flags = lo_host.run(target.wrap([build.program("iser_rights"), target.url, action])).stdout
    assert flags.split() == ["0", rights, rights]
