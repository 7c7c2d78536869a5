"""Common mistakes, and the lines that --explain gives for them."""

import re

import pytest

from harness import Network, need
from harness.device import Stream
from harness.host import pair

A, B = "verbena: QP 0x{a:06x}", "verbena: QP 0x{b:06x}"
KEY, START = "0x{key:08x}", "{start:#x}"

# For each mistake of mistakes.c, every line that it must give: the cause and the values in it.
EXPLANATIONS = {
    "none": [],
    "missing_attribute": [(A, "INIT to RTR", "needs IBV_QP_MIN_RNR_TIMER")],
    "extra_attribute": [(A, "RESET to INIT", "RC", "does not take IBV_QP_QKEY")],
    "skipped_state": [(A, "no transition from INIT to RTS")],
    "send_before_rts": [(A, "state RTR", "RTS first")],
    "receive_in_reset": [(A, "ibv_post_recv", "RESET", "INIT first")],
    "queue_too_deep": [("ibv_create_qp", "max_send_wr is 7654321", "allows {limit}")],
    "send_queue_full": [(A, "4242", "full with {limit}", "max_send_wr", "signalled")],
    "list_too_long": [(A, "4242", "99 SGEs", "allows {limit}", "max_send_sge")],
    "inline_too_long": [(A, "4242", "7777 bytes", "allows {limit}", "max_inline_data")],
    "remote_write_without_local_write": [
        ("ibv_reg_mr", "IBV_ACCESS_REMOTE_WRITE needs IBV_ACCESS_LOCAL_WRITE")],
    "address_without_grh": [("ibv_create_ah", "needs a GRH", "is_global is 0")],
    "pd_still_in_use": [("ibv_dealloc_pd", "still used by 1 ")],
    "stale_local_key": [(A, "4242", "local protection error", KEY, "deregistered")],
    "local_range_too_long": [
        (A, "4242", f"1234 bytes at {START}", "outside", KEY, f"1000 bytes at {START}")],
    "local_key_of_another_pd": [(A, "4242", KEY, "another protection domain")],
    "receive_buffer_not_writable": [(B, "receive 4242", KEY, "lacks IBV_ACCESS_LOCAL_WRITE"),
                                    (A, "send 4242", "remote operation error")],
    "wrong_remote_key": [(B, "RDMA Write", "rkey 0x12345678", "names no memory region"),
                         (A, "4242", "remote access error", "0x12345678")],
    "remote_range_too_long": [
        (B, f"1234 bytes at {START}", "outside", KEY, f"1000 bytes at {START}"),
        (A, "4242", "remote access error", KEY, "1234", START)],
    "region_lacks_the_right": [(B, KEY, "lacks IBV_ACCESS_REMOTE_READ"),
                               (A, "RDMA Read 4242", "remote access error", KEY)],
    "qp_lacks_the_right": [(B, "qp_access_flags lack IBV_ACCESS_REMOTE_WRITE"),
                           (A, "4242", "remote invalid request error")],
    "misaligned_atomic": [(B, "{address:#x}", "not aligned to 8"),
                          (A, "4242", "remote invalid request error")],
    "receive_too_short": [(B, "receive 4242", "holds 100 bytes", "sent 777"),
                          (A, "send 4242", "remote invalid request error", "777")],
    "no_receive": [(A, "4242", "an adapter would fail it now", "--strict"),
                   (A, "send 4242", "RNR", "0x{b:06x}", "no receive", "rnr_retry is 0")],
    "nobody_answers": [(A, "4242", "retry counter exceeded", "{host}", "0x{b:06x}")],
    "wrong_psn": [(B, "first PSN is {sent}", "rq_psn is {expected}"),
                  (A, "4242", "PSN {sent}", "expects PSN {expected}", "rq_psn")],
    "cq_overrun": [("CQ", "overran", "holds {limit}", "QP 0x{a:06x}")],
    "datagram_too_long": [(A, "4242", "7777 bytes", "MTU of {limit}")],
    "no_room_for_the_grh": [(B, "receive 4242", "holds 500 bytes", "40", "GRH")],
    "wrong_qkey": [(B, "Q_Key", "0x12345678", "0x11223344")],
    "many_flushed": [(B, "0x12345678"), (A, "4242"), (A, "flushed", "23 receives")],
    "leak": [("leaked", "2 QPs", "4 CQs", "3 MRs", "1 PD")],
}
# A QP that drops a packet, or waits for a receive, may say so too.
ASIDES = {"nobody_answers": B, "send_queue_full": "has no receive posted"}


@pytest.fixture(scope="module")
def host(build):
    with Network(build) as network:
        yield network.loopback_host()


def make(host, name, options):
    return host.run(host.rdma([host.build.program("verbs_mistakes"), name], options))


@pytest.mark.parametrize("name", EXPLANATIONS)
def test_a_mistake_gets_one_line_on_each_side(host, link, name):
    process = make(host, name, f"--explain {link}")
    values = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", process.stdout)}
    lines = process.stderr.splitlines()
    assert all(line.startswith("verbena: ") for line in lines), process
    for fragments in EXPLANATIONS[name]:
        wanted = [fragment.format(host=host.address, **values) for fragment in fragments]
        found = [line for line in lines if all(fragment in line for fragment in wanted)]
        assert len(found) == 1, f"{wanted} in {process}"
        lines.remove(found[0])
    aside = ASIDES.get(name, "").format(**values)
    assert not [line for line in lines if not aside or aside not in line], process


@pytest.mark.parametrize("name", ["missing_attribute", "wrong_remote_key", "leak"])
def test_nothing_is_said_unasked(host, name):
    assert not make(host, name, "").stderr


def test_equal_lines_are_counted(host):
    first, last = make(host, "lid_for_an_address", "--explain").stderr.splitlines()
    assert "dlid 1" in first and "lid-address" in first
    assert last == f"{first} (999 more times)"


@pytest.mark.parametrize("seed", range(1, 5))
def test_lost_packets_are_not_blamed_on_the_program(host, seed):
    stream = Stream(host, f"--explain --fault loss=20%,seed={seed}")
    for process in (stream.client("-n 3"), stream.server):
        assert "psn" not in process.wait(status=None).stderr


@pytest.mark.parametrize("command", ["ibv_rc_pingpong -g 0 -e", "ibv_srq_pingpong -g 0",
                                     "ib_send_bw -F -n 200", "ib_read_bw -F -n 200"])
def test_a_healthy_run_is_quiet(host, command):
    need(command.split()[0])
    port = host.free_port()
    server = host.rdma(f"{command} -p {port}", "--explain")
    for process in pair(host, server, host, [*server, host.address], port=port):
        assert "verbena:" not in process.stderr


def test_the_lines_can_go_to_a_file(host):
    process = make(host, "receive_too_short", "--explain --log why-%p.txt")
    assert not process.stderr
    assert "holds 100 bytes" in (host.dir / f"why-{process.pid}.txt").read_text()
