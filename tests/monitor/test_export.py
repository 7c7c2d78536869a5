"""The exporter as an HTTP server, and the options of the three commands."""

import json
import signal

import pytest

from harness.sysfs import mlx5_tree
from monitor_helpers import Exporter, get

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


def test_routes(lo_host, workdir):
    url = f"http://{Exporter(lo_host, '--sysfs', mlx5_tree(workdir, 1)).instance}"
    assert "text/plain; version=0.0.4" in get(lo_host, f"{url}/metrics", "-I")
    assert get(lo_host, f"{url}/health") == "ok\n"
    assert json.loads(get(lo_host, f"{url}/stat"))["ports"][0]["device"] == "mlx5_0"
    assert " 404 " in get(lo_host, f"{url}/nothing", "-i")
    assert " 405 " in get(lo_host, f"{url}/metrics", "-i", "-d", "x")
    discreet = Exporter(lo_host, "--no-details")
    assert " 404 " in get(lo_host, f"http://{discreet.instance}/stat", "-i")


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
