"""A pod: containers with one network namespace, and their own PIDs, mounts and IPC."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from harness import need, need_root, wait_until
from harness.device import sent, stat
from harness.host import NOBODY

pytestmark = [pytest.mark.ci, pytest.mark.watched]


def container(host, command, options):
    """Killing the process that this returns kills everything in the container."""
    nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups",
              "--pdeathsig=KILL"]
    script = 'mount -t tmpfs none /dev/shm; mount -t tmpfs none /run; exec "$@"'
    return host.start(["unshare", "--pid", "--mount-proc", "--ipc", "--kill-child", "sh", "-ec",
                       script, "sh", *nobody, *host.rdma(command, options)], root=True)


def brokers(host):
    network = os.readlink(f"/proc/{host.need_namespace().pid}/ns/net")
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "ns/net") == network and \
                    (process / "comm").read_text() == "verbena-broker\n":
                found.add(process.name)
    return found


def test_the_others_carry_on_when_the_container_with_the_broker_is_killed(veth_host, build, link):
    need_root("PID and mount namespaces")
    need("rping")
    host, stream = veth_host, build.program("verbs_stream")

    def server(port):
        process = container(host, [stream, host.address, port], link)
        process.wait_for("listening")
        return process

    def client(port, *flags):
        return container(host, [stream, *flags, host.address, port, host.address], link)

    first, doomed = server(1800), client(1800)
    wait_until(lambda: sent(doomed), "traffic in the first two containers")
    (broker,) = brokers(host)
    second, survivor = server(1801), client(1801)
    wait_until(lambda: sent(survivor), "traffic in the next two")
    rping = ["rping", "-V", "-v", "-C", 5, "-a", host.address]
    listener = container(host, [*rping, "-s"], link)
    wait_until(lambda: any(end["state"] == "LISTEN" for end in stat(host)["endpoints"]), "rping")

    first.signal(signal.SIGKILL)
    doomed.signal(signal.SIGKILL)
    wait_until(lambda: broker not in brokers(host), "the broker to die with its container")
    before = sent(survivor)
    wait_until(lambda: sent(survivor) > before, "traffic to go on")
    third = server(1802)
    client(1802, "-n", 200).wait()
    third.wait_for("200 messages verified, done")
    assert container(host, [*rping, "-c"], link).wait().stdout.count("ping data: ") == 5
    listener.wait()
    assert survivor.running and second.running
