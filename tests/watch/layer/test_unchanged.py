"""The device's own tests pass under the layer, and each completion finds its request."""

import pytest

from harness import ROOT
from layers import audit, library, paired


def under(host, layer, command, options=""):
    return host.run(host.rdma(command, options), env={"LD_PRELOAD": str(layer)}, timeout=300)


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_conformance(lo_host, build, transport):
    command = [build.program("verbs_conformance"), "-multicast.*"]
    assert paired(under(lo_host, audit(build), command, f"--transport {transport}").stderr) > 500


@pytest.mark.ci
def test_conformance_under_trace(lo_host, build):
    command = ["verbena", "trace", "--calls", "-o", "timeline.json", "--",
               build.program("verbs_conformance"), "-multicast.*"]
    assert "no known request" not in lo_host.run(lo_host.rdma(command), timeout=300).stderr


@pytest.mark.parametrize("case", [
    "fork_reads_memory", "fork_starts_afresh", "fork_uses_the_context",
    "fork_closes_every_descriptor", "children_inherit_nothing", "handler_set_after",
    "blocked_signals_wait", "old_structures_are_not_overrun"])
def test_the_process_stays_the_programs(lo_host, build, case):
    assert under(lo_host, library(build), [build.program("preload_guest"), case]).output \
        == "passed\n"


def test_a_fork_and_a_rule_take_their_locks_in_one_order(lo_host, build):
    lo_host.run(lo_host.rdma(["verbena", "check", "--", build.program("watch_guest"),
                              "fork_beside_a_sleeper"]), timeout=20)


@pytest.mark.parametrize("command", ["trace --calls", "check"])
def test_the_smallest_stack_is_enough(lo_host, build, command):
    program = ["verbena", *command.split(), "--", build.program("preload_small_stack"), 60]
    assert lo_host.run(lo_host.rdma(program), status=None).stdout == "passed\n"


def test_the_chosen_call_fails_and_no_other(lo_host, build):
    under(lo_host, library(build), [build.program("preload_guest"), "second_and_third_posts_fail"],
          "--fault fail=ibv_post_send:2,fail=ibv_post_send:3")


@pytest.mark.parametrize("verb", ["device", "port"])
def test_the_layers_own_queries_are_not_the_ones_that_fail(lo_host, build, verb):
    command = lo_host.rdma("ibv_devinfo", f"--fault fail=ibv_query_{verb}:1")
    plain = lo_host.run(command, status=None)
    traced = lo_host.run(command, env={"LD_PRELOAD": str(library(build))}, status=None)
    assert "Failed" in plain.stderr and traced.output == plain.output


def test_a_fault_is_injected_later(lo_host, build):
    program = lo_host.start(lo_host.rdma([build.program("watch_guest"), "post_until_refused"]),
                            env={"LD_PRELOAD": str(audit(build))})
    program.wait_for("posting")
    lo_host.run(f"verbena inject --pid {program.pid} fail=ibv_post_send:3")
    failed = int(program.wait_for(r"post (\d+): ENOMEM")[1])
    assert paired(program.wait().stderr) == failed - 1


def test_the_device_still_knows_librdmacms_pd(lo_host, build):
    script = """if True:
        import ctypes, socket, sys
        cm, made = ctypes.CDLL("librdmacm.so.1"), ctypes.c_void_p()
        address = socket.AF_INET.to_bytes(2, sys.byteorder) + bytes([0, 0, 127, 0, 0, 1] + [0] * 8)
        assert not cm.rdma_create_id(None, ctypes.byref(made), None, 0x106)
        assert not cm.rdma_resolve_addr(made, None, address, 60000)"""
    command = ["/usr/bin/python3", "-c", script]
    assert under(lo_host, library(build), command, "--explain").output == ""


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["rxe", "siw"])
def test_stock_programs_on_the_kernels_drivers(request, build, driver):
    guest = request.getfixturevalue(f"{driver}_lab").guest
    env, port = {"LD_PRELOAD": str(audit(build))}, guest.free_port()
    # The synchronous calls of the CM. Each side sends one message and receives one.
    server = guest.start(f"stdbuf -oL rdma_server -s {guest.address} -p {port}", env=env)
    client = guest.run(["sh", "-c", "for i in $(seq 200); do "
                        f"rdma_client -s {guest.address} -p {port} >/run/client 2>&1 && break; "
                        "sleep 0.05; done; cat /run/client"], env=env)
    assert paired(client.output) == paired(server.wait().output) == 2


@pytest.mark.slow
def test_conformance_on_soft_roce(rxe_lab, build):
    lines = (ROOT / "tests/device/verbs/rxe-departures.txt").read_text().splitlines()
    excluded = [f"-{line}" for line in lines if line and not line.startswith("#")]
    run = rxe_lab.guest.run([build.program("verbs_conformance"), *excluded], timeout=600,
                            env={"LD_PRELOAD": str(audit(build))})
    assert paired(run.output) > 500
