"""Stock programs under `trace` on the kernel's rxe and siw, with no Verbena device."""

import json
import re

import pytest

from harness import need, wait_until

KINDS = ("send", "write", "read", "atomic", "receive")
JOB = "/sys/fs/cgroup/system.slice/slurmstepd.scope/job_4242/step_0/user/task_0"


def perftest(kind):
    def said(output):
        size, count = map(int, re.search(r"^ (\d+) +(\d+) +[\d.]+ +[\d.]+", output, re.M).groups())
        return {kind: (count, count * size)}
    return said


def rping(output):
    """For each ping, the client names a buffer twice, in 16 bytes, and is answered twice."""
    messages = 2 * output.count("ping data: ")
    return dict.fromkeys(("send", "receive"), (messages, 16 * messages))


def rping_server(output):
    pings = output.count("server ping data: ")
    return {"read": (pings, 100 * pings), "write": (pings, 100 * pings),
            "send": (2 * pings, 32 * pings)}


def fi_pingpong(output):
    """It ends with one more message each way, of four bytes."""
    size, sent = map(int, re.search(r"^(\d+) +(\d+) +=\d+ ", output, re.M).groups())
    return dict.fromkeys(("send", "receive"), (sent + 1, sent * size + 4))


def perftest_commands(command):
    return f"{command} -F -n 200 -p {{port}}", f"{command} -F -n 200 -p {{port}} {{address}}"


RPING = "rping -v -C 20 -S 100 -a {address} -p {port}"
FI_PINGPONG = "fi_pingpong -p verbs -e msg -I 50 -S 512"

# The server, the client, the end that is looked at, and what that end says it did.
PROGRAMS = {
    "ib_write_bw": (*perftest_commands("ib_write_bw -R -s 3000"), "client", perftest("write")),
    "ib_read_bw": (*perftest_commands("ib_read_bw -R -s 3000"), "client", perftest("read")),
    "ib_send_bw": (*perftest_commands("ib_send_bw -x 1 -s 3000"), "client", perftest("send")),
    "ib_atomic_bw": (*perftest_commands("ib_atomic_bw -x 1"), "client", perftest("atomic")),
    "rping": (f"{RPING} -s", f"{RPING} -c", "client", rping),
    "rping server": (f"{RPING} -s", f"{RPING} -c", "server", rping_server),
    "fi_pingpong": (f"{FI_PINGPONG} -B {{port}}", f"{FI_PINGPONG} -P {{port}} {{address}}",
                    "client", fi_pingpong),
}
IN_CI = ("ib_write_bw", "rping server", "fi_pingpong")
NOT_ON_IWARP = ("ib_send_bw", "ib_atomic_bw")


def cases():
    for driver in "rxe", "siw":
        for program in PROGRAMS:
            if driver == "rxe" or program not in NOT_ON_IWARP:
                yield pytest.param(driver, program,
                                   marks=pytest.mark.ci if program in IN_CI else pytest.mark.slow)


def in_a_job(build, report, release, command):
    """Runs the command traced, in a cgroup such as Slurm makes, and holds it at its end."""
    return ["sh", "-ec", f"""
        mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
        mkdir -p {JOB}; echo $$ >{JOB}/cgroup.procs
        HOLD_UNTIL={release} exec {build.verbena} trace --json {report} -- sh -c \\
            'LD_PRELOAD="{build.program("libhold_at_end.so")} $LD_PRELOAD" exec {command}'"""]


def wait_for_listener(guest, port):
    """On TCP or in the CM. The loop runs in the guest, where each command of ours is costly."""
    guest.run(["sh", "-c", f"""for try in $(seq 300); do
        {{ rdma res show cm_id; ss -ltn; }} | grep LISTEN | grep -q :{port} && exit; sleep 0.3
        done; exit 1"""], timeout=120)


def run_and_hold(lab, build, server, client, end):
    """Returns the traced process, its pid, what stat and export show at its end, and its report."""
    guest, port = lab.guest, lab.guest.free_port()
    report, release = lab.share / f"traced-{port}.json", lab.share / f"traced-{port}.go"
    commands = {"server": server, "client": client}
    processes = {}
    for role, command in commands.items():
        command = command.format(address=guest.address, port=port)
        need(command.split()[0])
        if role == "client" and end == "server":
            command = f"env LD_PRELOAD={build.program('liblate_disconnect.so')} {command}"
        processes[role] = guest.start(
            in_a_job(build, report, release, command) if role == end else command)
        if role == "server":
            wait_for_listener(guest, port)
    pid = int(processes[end].wait_for(r"held (\d+)\n", 120)[1])
    stat, metrics = guest.run(["sh", "-c", f"{build.verbena} stat --json; {build.verbena} export "
                                           f"--once; touch {release}"]).stdout.split("\n", 1)
    for process in processes.values():
        process.wait(120)
    return processes[end], pid, json.loads(stat), metrics, json.loads(report.read_text())


@pytest.mark.parametrize("driver, program", cases())
def test_trace_and_stat_count_what_the_program_says(request, build, driver, program):
    lab = request.getfixturevalue(f"{driver}_lab")
    server, client, end, reading = PROGRAMS[program]
    process, pid, stat, metrics, report = run_and_hold(lab, build, server, client, end)
    device, address, said = f"{driver}0", lab.guest.address, reading(process.stdout)
    assert all(count and size for count, size in said.values()), process

    # With -R, perftest has a second QP, for its settings.
    def busiest(qps, count):
        return max(qps, key=lambda qp: sum(count(qp["operations"][kind]) for kind in KINDS))

    traced = busiest(report["qps"], lambda operation: operation["count"])
    operations = traced["operations"]
    assert {kind: (operations[kind]["count"], operations[kind]["bytes"]) for kind in said} == said
    assert (traced["device"], traced["peer"], traced["pid"]) == (device, address, pid)

    own = [qp for qp in stat["qps"] if qp["pid"] == pid]
    qp = busiest(own, int)
    assert [row["qp"] for row in stat["qps"]].count(qp["qp"]) == 1
    assert qp.items() >= {
        "device": device, "qp": traced["qp"], "peer": address, "command": server.split()[0],
        "job": "4242", "traced": True, "tx_bytes": None,
        "operations": {kind: operations[kind]["count"] for kind in KINDS},
        "tx_payload_bytes": operations["send"]["bytes"] + operations["write"]["bytes"],
        "rx_payload_bytes": operations["receive"]["bytes"] + operations["read"]["bytes"]}.items()
    assert qp["latency"]["count"] == traced["latency_us"]["count"]
    assert [(row["device"], row["qps"]) for row in stat["processes"] if row["pid"] == pid] == [
        (device, len(own))]
    sent = sum(row["tx_payload_bytes"] for row in own)
    assert [(row["job"], row["processes"], row["tx_payload_bytes"])
            for row in stat["jobs"]] == [("4242", 1, sent)]
    assert [(row["device"], row["source"], row["tx_payload_bytes"])
            for row in stat["ports"]] == [(device, "adapter", None)]
    assert f'peer_transmit_payload_bytes_total{{device="{device}",peer="{address}"}} {sent}\n' \
        in metrics


@pytest.mark.slow
def test_datagrams_count_for_their_destination(rxe_lab, build):
    command = "ibv_ud_pingpong -g 1 -e -s 700 -n 30 -p {port}"
    _, pid, stat, metrics, _ = run_and_hold(rxe_lab, build, command, command + " {address}",
                                            "client")
    assert [(qp["type"], qp["peer"], qp["tx_payload_bytes"], qp["rx_payload_bytes"])
            for qp in stat["qps"] if qp["pid"] == pid] == [("UD", None, 21000, 21000)]
    assert ('peer_transmit_payload_bytes_total{device="rxe0",'
            f'peer="{rxe_lab.guest.address}"}} 21000\n') in metrics


@pytest.mark.slow
def test_a_qp_that_a_thread_made_belongs_to_its_process(rxe_lab, build):
    """A persistent rping server has a thread for each client, which is what the kernel names."""
    need("rping")
    guest = rxe_lab.guest
    port = guest.free_port()
    command = f"rping -a {guest.address} -p {port} -C 1000000"
    guest.start(f"{build.verbena} trace -- {command} -s -P")
    wait_for_listener(guest, port)
    guest.start(f"{command} -c")

    def busy():
        stat = json.loads(guest.run([build.verbena, "stat", "--json"]).stdout)
        return any(qp["tx_payload_bytes"] for qp in stat["qps"]) and stat
    stat = wait_until(busy, "traffic")
    for rows in stat["processes"], stat["qps"]:
        assert sorted(row["traced"] for row in rows if row["command"] == "rping") == [False, True]
