"""Living in other people's processes: fork, signals, and the faults that --fault makes."""

import signal

import pytest

from harness import need


def guest(host, case, options="", **more):
    return host.run(host.rdma([host.build.program("preload_guest"), case], options), **more)


@pytest.mark.parametrize("case", [
    "fork_reads_memory", "fork_starts_afresh", "fork_uses_the_context",
    "fork_closes_every_descriptor", "children_inherit_nothing", "handler_set_before",
    "handler_set_after", "handler_set_by_signal", "blocked_signals_wait"])
def test_the_process_stays_the_programs(lo_host, link, case):
    assert guest(lo_host, case, link).output == "passed\n"


def test_a_crash_of_the_program_is_still_a_crash(lo_host):
    guest(lo_host, "crash", status=-signal.SIGSEGV)


def test_callers_structures_keep_their_own_size(lo_host):
    guest(lo_host, "old_structures_are_not_overrun")


def test_the_port_goes_down_and_comes_back(lo_host):
    run = guest(lo_host, "outage", "--explain --fault down=100ms+50ms")
    assert run.stderr.index("the port goes down") < run.stderr.index("the port comes up")


def test_a_port_that_is_down_from_the_start_says_so(lo_host):
    need("ibv_devinfo")
    assert "PORT_DOWN" in lo_host.run(lo_host.rdma("ibv_devinfo", "--fault down=0s+1000s")).stdout


def test_the_chosen_call_fails_and_no_other(lo_host):
    run = guest(lo_host, "third_registration_fails", "--explain --fault fail=ibv_reg_mr:3")
    assert run.stderr.count("\n") == 1 and "ibv_reg_mr" in run.stderr
    guest(lo_host, "second_and_third_posts_fail",
          "--fault fail=ibv_post_send:2,fail=ibv_post_send:3")


def test_each_process_gets_its_own_log_and_capture(lo_host, workdir):
    run = guest(lo_host, "fork_uses_the_context", "--log %h.%p.log --capture %p.pcap")
    assert len(list(workdir.glob("*.log"))) == len(list(workdir.glob("*.pcap"))) == 21
    assert (workdir / f"{run.pid}.pcap").exists()
    assert all(path.stat().st_size > 20000 for path in workdir.glob("*.pcap"))


def test_a_child_that_closes_everything_still_logs_and_records(lo_host, workdir):
    guest(lo_host, "fork_closes_every_descriptor", "--explain --log log --capture c.pcap")
    assert (workdir / "log").read_text().count("ibv_create_cq") == 20


WITH_AN_ID = """
import ctypes, os, socket, stat, sys
cm, libc = ctypes.CDLL("librdmacm.so.1"), ctypes.CDLL(None)
made = ctypes.c_void_p()
assert not cm.rdma_create_id(None, ctypes.byref(made), None, 0x106)
address = socket.AF_INET.to_bytes(2, sys.byteorder) + bytes([0, 0, 127, 0, 0, 1]) + bytes(8)
assert not cm.rdma_resolve_addr(made, None, address, 60000)
context = ctypes.c_void_p.from_address(made.value)
"""


def with_an_id(host, script, options=""):
    return host.run(host.rdma(["/usr/bin/python3", "-c", WITH_AN_ID + script], options))


@pytest.mark.parametrize("options", ["--explain", "--explain --strict"])
def test_the_pd_that_librdmacm_keeps_is_not_the_programs_leak(lo_host, options):
    assert with_an_id(lo_host, "", options).stderr == ""
    assert with_an_id(lo_host, "libc.ibv_alloc_pd(context)", options).stderr \
        == "verbena: at exit, the program leaked 1 PD\n"


REUSE = """
fd = ctypes.c_int.from_address(ctypes.c_void_p.from_address(made.value + 8).value).value
assert stat.S_ISCHR(os.fstat(fd).st_mode)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    os.closerange(fd, fd + 1)
else:
    os.close(fd)
for make, is_right in ((lambda: os.memfd_create("own"), stat.S_ISREG),
                       (lambda: socket.socket().detach(), stat.S_ISSOCK)):
    assert fd in [make() for _ in range(fd)] and is_right(os.fstat(fd).st_mode)
    os.closerange(fd, fd + 1)
"""


def test_a_file_that_gets_an_event_channels_number_is_itself(lo_host):
    """After a child's close, and after close_range, neither of which ends the channel for us."""
    with_an_id(lo_host, REUSE)


COUNT_AFTER_FORK = """
libc.ibv_alloc_pd.restype = ctypes.c_void_p
def outcomes():
    return [bool(libc.ibv_alloc_pd(context)) for _ in range(4)]
assert outcomes() == [True, False, True, True]  # librdmacm made the first call
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
else:
    assert outcomes() == [True, True, False, True]
"""


def test_a_child_counts_its_own_calls(lo_host):
    with_an_id(lo_host, COUNT_AFTER_FORK, "--fault fail=ibv_alloc_pd:3")
