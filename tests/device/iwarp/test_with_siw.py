"""What stock programs do not try against the kernel's siw: every byte, and the errors."""

import errno
import random
import re

import pytest
from iwarp_peer import (LOC_LEN_ERR, QP_ACCESS_ERR, REGION_SIZE, REM_ACCESS_ERR, SUCCESS, Stage,
                        join)

pytestmark = pytest.mark.ci
DATA = random.Random(11).randbytes(70_000)


@pytest.fixture
def actors(siw_lab):
    """Ours and the guest's, not yet connected."""
    stage = Stage(siw_lab.host)
    with stage.cleanup:
        yield stage.actor(), stage.actor(machine=siw_lab.guest)


def test_every_byte_arrives_both_ways(actors):
    join(*actors)
    for sender, target in (actors, actors[::-1]):
        sender.ask("put", 0, DATA)
        at = 0x100000
        for size in (0, 1, 3, 1423, 1424, 1425, len(DATA)):
            target.do("recv", at, size)
            sender.post("write", 0, size, target.base + at + size, target.key)
            sender.post("send", 0, size)
            sender.post("read", at + 2 * size, size, target.base + at + size, target.key)
            assert [sender.poll().status for _ in range(3)] == [SUCCESS] * 3
            assert target.poll()[:3] == (SUCCESS, 128, size)
            assert target.get(at, 2 * size) == DATA[:size] * 2
            assert sender.get(at + 2 * size, size) == DATA[:size]
            at += 3 * size
        for actor in actors:
            actor.ask("put", 0x100000, bytes(at - 0x100000))


def test_siw_obeys_our_send_with_invalidate_and_we_read_its_terminate(actors):
    ours, siw = actors
    join(ours, siw)
    (key,) = siw.numbers("register", 7, 0)
    siw.do("recv", 0, 10)
    ours.post("send_inv", 0, 1, a=key)
    assert siw.poll()[:3] == (SUCCESS, 128, 1)
    ours.post("write", 0, 1, siw.base, key)
    assert ours.numbers("async") == [QP_ACCESS_ERR]
    ours.expect("DISCONNECTED")
    assert "DDP: invalid STag" in ours.process.stderr


def test_a_read_that_siw_refuses_fails_with_its_reason(actors):
    ours, siw = actors
    join(ours, siw)
    ours.post("read", 0, 2, siw.base + REGION_SIZE - 1, siw.key)
    assert ours.poll().status == REM_ACCESS_ERR
    assert "RDMAP: base or bounds violation" in ours.process.stderr


def test_siw_hears_of_a_send_that_is_too_long(actors):
    ours, siw = actors
    join(siw, ours)
    ours.do("recv", 0, 3)
    siw.post("send", 0, 4)
    assert ours.poll().status == LOC_LEN_ERR
    siw.expect("DISCONNECTED")
    # siw reads the layer and the type from each other's place on a little-endian host.
    log = siw.machine.run(["sh", "-c", "dmesg | grep TERMINATE"]).stdout
    assert re.search("(layer 1, type 2|layer 2, type 1), code 5", log)


def test_rejections_are_alike_both_ways(actors):
    events = []
    for client, server in (actors, actors[::-1]):
        client.ask("resolve", server.machine.address, server.listen())
        client.do("connect", 1, 1, b"knock")
        assert server.expect("CONNECT_REQUEST").private == b"knock"
        server.do("reject", b"no")
        events.append(client.expect("REJECTED"))
    assert events[0].status == events[1].status == -errno.ECONNRESET
    assert events[0].private == b"no"
