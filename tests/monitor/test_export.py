"""The exporter as an HTTP server, and the options of the three commands."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from harness.sysfs import mlx5_tree
from monitor_helpers import Exporter, get, hold_qps

SLOW_CLIENTS = """
import socket, sys, time
host, port = sys.argv[1].split(":")
held = []
for i in range(300):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect((host, int(port)))
    client.send([b"", b"GET /metr", b"GET /metrics HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n" * 20][
        2 if i < 8 else i % 2])
    held.append(client)
print("holding", flush=True)
time.sleep(300)
"""


# Each asks for a page of its own, and reads no more than its start.
STALLED_READERS = """
import socket, sys, time
host, port = sys.argv[1].split(":")
held = []
for i in range(int(sys.argv[2])):
    held.append(socket.socket())
    held[-1].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    held[-1].connect((host, int(port)))
    held[-1].send(b"GET /stat HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")
    size = int(held[-1].recv(999).split(b"Content-Length: ")[1].split()[0])
print("holding", size * len(held), flush=True)
time.sleep(300)
"""


def test_routes(lo_host, workdir):
    url = f"http://{Exporter(lo_host, '--details', '--sysfs', mlx5_tree(workdir, 1)).instance}"
    assert "text/plain; version=0.0.4" in get(lo_host, f"{url}/metrics", "-I")
    assert get(lo_host, f"{url}/health") == "ok\n"
    assert json.loads(get(lo_host, f"{url}/stat"))["ports"][0]["device"] == "mlx5_0"
    assert " 404 " in get(lo_host, f"{url}/nothing", "-i")
    assert " 405 " in get(lo_host, f"{url}/metrics", "-i", "-d", "x")


@pytest.mark.parametrize("options, served", [
    ("", False), ("--details", True), ("--details --no-details", False),
    ("--no-details --details", False)])
def test_single_programs_are_served_only_with_details(lo_host, build, options, served):
    shutil.copy(build.program("hold_qps"), lo_host.dir / "secretjob")
    exporter = Exporter(lo_host, *options.split())
    lo_host.start(lo_host.rdma("./secretjob 2")).wait_for("ready")
    metrics, stat = exporter.scrape(), get(lo_host, f"http://{exporter.instance}/stat", "-i")
    once = lo_host.run(f"verbena export --once {options}").stdout
    assert ["secretjob" in text for text in (metrics.text, stat, once)] == [served] * 3
    assert metrics.values("port_processes") == [1]
    assert served or " 404 " in stat and "--details" in stat


@pytest.mark.ci
def test_stalled_readers_hold_bounded_memory(lo_host, build):
    exporter = Exporter(lo_host, "--details")
    hold_qps(lo_host, build, 5000)
    readers = lo_host.start(["python3", "-c", STALLED_READERS, exporter.instance, 60])
    assert int(readers.wait_for(r"holding (\d+)\n")[1]) > 200 << 20
    status = Path(f"/proc/{exporter.process.pid}/status").read_text()
    if "libasan" not in Path(f"/proc/{exporter.process.pid}/maps").read_text():
        assert int(re.search(r"VmRSS:\s*(\d+)", status)[1]) < 150 << 10
    assert len(json.loads(get(lo_host, f"http://{exporter.instance}/stat"))["qps"]) == 5000


def test_few_descriptors_lock_nobody_out(lo_host, workdir):
    export = f"verbena export --listen {lo_host.address}:0 --sysfs {mlx5_tree(workdir)}"
    assert "ulimit -n" in lo_host.run(f"prlimit --nofile=16 {export}", status=1).stderr
    instance = lo_host.start(f"prlimit --nofile=32 {export}").wait_for(r"http://(\S+)/metrics")[1]
    lo_host.start(["python3", "-c", SLOW_CLIENTS, instance]).wait_for("holding")
    # Sooner than the server gives up on the slow ones.
    assert get(lo_host, f"http://{instance}/health", "--max-time", "25") == "ok\n"
    assert 'verbena_port_transmit_bytes_total{device="mlx5_7"' in get(
        lo_host, f"http://{instance}/metrics", "--max-time", "25")


def test_slow_clients_block_nobody(lo_host, workdir):
    exporter = Exporter(lo_host, "--sysfs", mlx5_tree(workdir))
    lo_host.start(["python3", "-c", SLOW_CLIENTS, exporter.instance]).wait_for("holding")
    # Sooner than the server gives up on the slow ones.
    assert "mlx5_7" in get(lo_host, f"http://{exporter.instance}/metrics", "--max-time", "25")
    exporter.process.signal(signal.SIGTERM)
    exporter.process.wait()


def test_a_web_proxy_does_not_hide_the_exporters(lo_host):
    proxy = {"http_proxy": f"http://127.0.0.1:{lo_host.free_port()}", "no_proxy": ""}
    report = lo_host.run(["verbena", "top", "--json", "--interval", "0.1", "--timeout", "60",
                          "--exporter", Exporter(lo_host).instance], env=proxy)
    assert [host["up"] for host in json.loads(report.stdout)["hosts"]] == [True]


def test_a_taken_port_is_named(lo_host):
    taken = Exporter(lo_host).instance
    refusal = lo_host.run(["verbena", "export", "--listen", taken], status=1).stderr
    assert f"{taken}: Address already in use" in refusal


@pytest.mark.parametrize("command, status, message", [
    ("stat --sysfs /no/such", 1, "/no/such: No such file"),
    ("stat --interval soon", 2, "'soon'"),
    ("stat --device-exclude [", 2, "--device-exclude '['"),
    ("export --listen 127.0.0.1:99999", 2, "--listen"),
    ("export --once --sflow 127.0.0.1:0", 2, "--once"),
    ("top --at 14:05", 2, "needs --prometheus"),
    ("top --prometheus 127.0.0.1:1 --at teatime", 2, "'teatime'"),
    ("top --prometheus 127.0.0.1:1 --exporter 127.0.0.1:1", 2, "either"),
    ("top --exporter ftp://127.0.0.1", 2, "only http"),
])
def test_bad_options_name_their_cause(lo_host, command, status, message):
    assert message in lo_host.run(f"verbena {command}", status=status).stderr
