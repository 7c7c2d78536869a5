"""A driver that never answers costs only its own figures."""

import json
import os
import signal

import pytest

from harness import wait_until
from harness.sysfs import mlx5_tree
from monitor_helpers import Metrics, get


@pytest.mark.parametrize("folder, has_traffic", [("/mlx5_1/ports/1/hw_counters/", False),
                                                 ("/eth1/", True)])
def test_a_hung_driver(lo_host, build, workdir, folder, has_traffic):
    env = {"LD_PRELOAD": build.program("libhung_driver.so"), "HUNG_FOLDER": folder,
           "ASAN_OPTIONS": "verify_asan_link_order=0"}
    tree = mlx5_tree(workdir / "sys", 3)
    (workdir / "hung").touch()
    exporter = lo_host.start(f"verbena export --listen {lo_host.address}:0 --sysfs {tree}", env=env)
    instance = exporter.wait_for(r"http://(\S+)/metrics")[1]

    def devices_with(metric):
        metrics = Metrics(get(lo_host, f"http://{instance}/metrics"))
        return [n for n in range(3) if metrics.values(metric, device=f"mlx5_{n}")]

    assert get(lo_host, f"http://{instance}/health") == "ok\n"
    for _ in range(10):
        assert devices_with("port_mtu_bytes") == [0, 2]
    assert (1 in devices_with("port_transmit_bytes_total")) == has_traffic
    assert len(os.listdir(f"/proc/{exporter.pid}/task")) < 10
    report = json.loads(lo_host.run(f"verbena top --json -i 0.1 --exporter {instance}").stdout)
    assert any("does not answer" in line and "mlx5_1" in line for line in report["not_seen"])

    (workdir / "hung").unlink()
    wait_until(lambda: devices_with("port_mtu_bytes") == [0, 1, 2], "the driver's return")
    (workdir / "hung").touch()
    assert devices_with("port_mtu_bytes") == [0, 2]
    exporter.signal(signal.SIGTERM)
    exporter.wait()
