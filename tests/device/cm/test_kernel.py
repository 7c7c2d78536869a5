"""The connection manager against the kernel's, over rxe and siw."""

import json
import signal

import pytest

from cm_helpers import await_listener, run_stock
from harness.cm import TCP, UDP, Shell

pytestmark = pytest.mark.ci


@pytest.mark.parametrize("guest_serves", [True, False], ids=["to-rxe", "from-rxe"])
@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("name", ["rping", "ucmatose", *(
    pytest.param(name, marks=pytest.mark.slow) for name in ("udaddy", "rdma_server", "rstream"))])
def test_stock_programs(rxe_lab, name, ipv6, guest_serves):
    server, client = (rxe_lab.guest, rxe_lab.host)[::1 if guest_serves else -1]
    run_stock(name, server, client, server.address6 if ipv6 else server.address)


def test_the_kernel_hears_the_brokers_rejection_and_disconnect(rxe_lab):
    host, guest = rxe_lab.host, rxe_lab.guest
    server = Shell(host)
    port = server.listener(host.address)[1]
    refused = guest.run(f"rping -c -a {host.address} -p {port + 1}", status=None)
    assert "RDMA_CM_EVENT_REJECTED, error 8" in refused.output
    server.process.stop()

    port = host.free_port()
    doomed = host.start(host.rdma(f"rping -s -a {host.address} -p {port}"))
    await_listener(host, port, doomed)
    client = guest.start(f"stdbuf -oL rping -c -d -a {host.address} -p {port}")
    client.wait_for("recv completion")
    doomed.signal(signal.SIGKILL)
    client.wait_for("DISCONNECT EVENT")


def script(address, roce):
    """Commands for one cm_shell that plays both ends. Listeners are on channel 1."""
    lines, ids = ["channel", "channel"], iter(range(100))

    def new(channel=0, space=TCP):
        lines.append(f"id {channel} {space}")
        return next(ids)

    def routed(port):
        made = new()
        lines.extend([f"resolve {made} {address} {port} 5000 - 0", "event 0 20000",
                      f"route {made}", "event 0 20000", f"qp {made}"])
        return made

    def request(made, length=0):
        lines.extend([f"connect {made} {length} 1 1", "event 1 20000"])
        passive = next(ids)
        lines.append(f"qp {passive}")
        return passive

    idle = new()
    lines.extend([f"bind {idle} {address} 0", f"route {idle}", f"disconnect {idle}",
                  f"reject {idle} 0", f"establish {idle}", f"option {idle} 0 1 4",
                  f"option {idle} 9 1 4", f"resolve {new()} 10.99.0.1 1 100 - 0",
                  f"resolve {new()} 10.77.0.99 1 200 - 0", "event 0 20000",
                  f"option {new(0, UDP)} 3 1 1"])
    listener = new(1)
    lines.extend([f"bind {listener} {address} 7100", f"bind {listener} {address} 7101",
                  f"listen {listener} 1", f"listen {listener} 1", f"bind {new()} {address} 7100"])
    # siw connects inside rdma_connect, so there a missing listener is an errno and not an event.
    if roce:
        lines.extend([f"connect {routed(7199)} 0 1 1", "event 0 20000",
                      f"connect {routed(7199)} 57 1 1"])
    lines.extend([f"reject {request(routed(7100), 10)} 12", "event 0 20000"])
    active = routed(7100)
    passive = request(active, 56)
    lines.extend([f"accept {passive} 100 1 1", "event 0 20000", "event 1 20000",
                  f"disconnect {active}", "event 1 20000", f"disconnect {passive}", "event 0 20000",
                  f"destroy {active}", f"destroy {passive}"])
    # The second request meets a full backlog.
    first, second = routed(7100), routed(7100)
    lines.extend([f"connect {first} 0 1 1", "readable 1 20000", f"connect {second} 0 1 1",
                  f"event 0 {1000 if roce else 20000}"])
    return lines


@pytest.mark.parametrize("driver, transport", [("rxe", "roce"), ("siw", "iwarp")])
def test_events_and_errors_are_the_kernels(request, build, driver, transport):
    lab = request.getfixturevalue(f"{driver}_lab")

    def outcomes(machine):
        lines = script(machine.address, transport == "roce")
        command = machine.rdma([build.program("cm_shell")], f"--transport {transport}")
        output = machine.run(["sh", "-c", 'text=$1; shift; echo "$text" | tr , "\\n" | "$@"', "sh",
                              ",".join(lines), *command]).stdout
        answers = [json.loads(line) for line in output.splitlines()]
        assert len(answers) == len(lines), output
        return [(line.split()[0], *map(answer.get, ("errno", "event", "status", "private")))
                for line, answer in zip(lines, answers)]

    assert outcomes(lab.host) == outcomes(lab.guest)


def test_beside_a_kernel_device(rxe_lab, build):
    guest = rxe_lab.guest

    def run(command, options=""):
        return [build.verbena, "run", *options.split(), "--", *command.split()]

    listing = guest.run(run("ibv_devices")).stdout
    assert "verbena0" in listing and "rxe" not in listing

    port = guest.free_port()
    rping = f"rping -V -C 5 -a {guest.address} -p {port}"
    server = guest.start(run(f"{rping} -s", "--transport iwarp"))
    guest.wait_port(port, server)
    assert "rdma-ping-4" in guest.run(run(f"{rping} -c -v", "--transport iwarp")).stdout
    server.wait()

    output = guest.run(run(f"rping -c -a {rxe_lab.host.address}"), status=None).output
    (line,) = [line for line in output.splitlines() if line.startswith("verbena:")]
    assert "4791" in line and "--transport iwarp" in line
