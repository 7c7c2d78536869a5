"""Long streams over UDP, whose batches are lent to the kernel and not copied into it."""

import os
import signal

import pytest

from harness import need, wait_until
from harness.device import Stream, sent, status_field

MESSAGES = 600  # of 64 KiB: many times round the memory that is lent


def traced_client(stream, host, inject=""):
    """Runs a client to its end under strace, and returns its calls of splice and vmsplice."""
    need("strace")
    trace = host.dir / "calls"
    command = [host.build.program("verbs_stream"), "-n", MESSAGES, "-s", 65536, host.address,
               stream.port, stream.host.address]
    host.run(["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", "trace=splice,vmsplice",
              *(["-e", f"inject={inject}"] if inject else []), *host.rdma(command, "--wire")])
    stream.server.wait()
    assert stream.verified() == [MESSAGES]
    return [line for line in trace.read_text().splitlines() if "splice(" in line]


@pytest.mark.ci
def test_a_lent_stream_arrives_intact_at_another_host(two_hosts):
    server, client = two_hosts
    calls = traced_client(Stream(server), client)
    assert calls and not [call for call in calls if "= -1" in call]


@pytest.mark.ci
@pytest.mark.parametrize("inject", ["vmsplice:error=EPERM", "splice:error=ENOSYS",
                                    "vmsplice:retval=4096"])
def test_where_the_kernel_refuses_the_stream_is_copied(veth_host, inject):
    calls = traced_client(Stream(veth_host, "--wire"), veth_host, inject)
    assert "(INJECTED)" in calls[-1]


@pytest.mark.ci
@pytest.mark.parametrize("inject", ["splice:error=EINTR:when=5", "splice:error=ENOBUFS:when=5",
                                    "vmsplice:error=ENOMEM:when=2"])
def test_lending_goes_on_after_a_passing_failure(veth_host, inject):
    calls = traced_client(Stream(veth_host, "--wire"), veth_host, inject)
    failed = [index for index, call in enumerate(calls) if "(INJECTED)" in call]
    assert failed and failed[0] < len(calls) - 10


def test_a_reader_that_stalls_again_and_again_finds_every_packet_unchanged(veth_host):
    stream = Stream(veth_host, "--wire")
    client = stream.client("-s 65536 -t 16")
    client.wait_for("sent")
    for _ in range(3):
        before = sent(client)
        wait_until(lambda: sent(client) > before + 200, "more messages")
        pipes = [fd for fd in os.listdir(f"/proc/{client.pid}/fd")
                 if int(fd) > 2 and "pipe:" in os.readlink(f"/proc/{client.pid}/fd/{fd}")]
        assert pipes, "nothing is being lent"
        stream.server.signal(signal.SIGSTOP)
        wait_until(lambda: status_field(client.pid, "RssAnon") < 2048, "the lent memory to go")
        stream.server.signal(signal.SIGCONT)
    client.signal(signal.SIGUSR1)
    client.wait()
    stream.server.wait()
    assert len(stream.verified()) == 1
