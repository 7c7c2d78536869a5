"""Simulates a cluster's exporters from one real exporter's text.

    fabric_sim.py TEMPLATE serve HOSTS FAULT            host N at /N/metrics, for ten minutes
    fabric_sim.py TEMPLATE record HOSTS FAULT END FILE  two minutes of it, as OpenMetrics

A fifth of the hosts are idle. The others carry unequal traffic with some pause, congestion and
loss, and have old errors in their totals. mlx5_7 is a slower storage adapter on every host. The
fault is on mlx5_5 of node137.
"""

import http.server
import random
import re
import sys
import threading
import time

CULPRIT = (137, "mlx5_5")
LINK_INFO = {"rate": "link_rate_bytes_per_second", "mtu": "mtu_bytes", "lanes": "pcie_lanes"}
FAULTS = {
    "none": {},
    "slow link": {"link_rate_bytes_per_second": (25e9, 0)},
    "pause storm": {"pause_sent_seconds_total": (10, 0.6)},
    "wrong MTU": {"mtu_bytes": (1500, 0)},
    "sequence errors": {"sequence_errors_total": (0, 800)},
    "narrow PCIe": {"pcie_lanes": (8, 0)},
}


def behaviour(host, device, fault):
    """Each metric's value at the start, and its growth in a second."""
    dice = random.Random(f"{host} {device}")
    packets = 0 if host % 5 == 0 else dice.uniform(1e6, 9e6)
    busy = packets > 0
    result = {
        "transmit_bytes_total": (1e13, packets * 4100),
        "receive_bytes_total": (1e13, packets * 4000),
        "transmit_packets_total": (3e9, packets), "receive_packets_total": (3e9, packets),
        "sequence_errors_total": (dice.choice([0, 40, 1e7 * busy]), dice.choice([0, 0, 4]) * busy),
        "pause_sent_seconds_total": (5, dice.uniform(0, 0.03) * busy),
        "pause_received_seconds_total": (5, dice.uniform(0, 0.03) * busy),
        "cnps_received_total": (1e6, packets * dice.uniform(0.001, 0.003)),
    }
    if device == "mlx5_7":
        result["link_rate_bytes_per_second"] = (12.5e9, 0)
    result.update(FAULTS[fault] if (host, device) == CULPRIT else {})
    return {**result, "errors_total": result["sequence_errors_total"]}


def read_template(path):
    with open(path) as file:
        samples = re.findall(r"^(\w+)\{(.*)\} (\S+)$", file.read(), re.MULTILINE)
    # Only ethtool gives pause, and a made-up tree has no ethtool.
    samples += [(f"verbena_port_pause_{way}_seconds_total", f'{labels},priority="3"', "0")
                for way in ("sent", "received")
                for name, labels, _ in samples if name == "verbena_port_up"]
    return [(name, labels, float(value), "".join(re.findall(r'device="(\w+)"', labels)))
            for name, labels, value in samples]


def series(template, host, fault):
    """(name, labels, start, growth) for each of a host's series."""
    devices = {device: behaviour(host, device, fault) for device in {row[3] for row in template}}
    for name, labels, value, device in template:
        if name == "verbena_host_info":
            labels = f'nodename="node{host}"'
        elif name == "verbena_port_address_info":
            labels = labels.replace('.0.1"', f'.{host // 250}.{host % 250 + 1}"')
        elif name == "verbena_port_link_info":
            for label, gauge in LINK_INFO.items():
                if gauge in devices[device]:
                    labels = re.sub(rf'\b{label}="\w+"',
                                    f'{label}="{devices[device][gauge][0]:.0f}"', labels)
        yield name, labels, *devices[device].get(name.removeprefix("verbena_port_"), (value, 0))


def serve(template, hosts, fault):
    began = time.monotonic()
    pages = []
    for host in range(hosts):
        rows = list(series(template, host, fault))
        pages.append(("".join(f"{name}{{{labels}}} {start:.15g}\n"
                              for name, labels, start, growth in rows if not growth),
                      [row for row in rows if row[3]]))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fixed, moving = pages[int(self.path.split("/")[1])]
            age = time.monotonic() - began
            body = fixed + "".join(f"{name}{{{labels}}} {start + growth * age:.15g}\n"
                                   for name, labels, start, growth in moving)
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())

    http.server.HTTPServer.request_queue_size = 4096
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("port", server.server_port, flush=True)
    time.sleep(600)


def record(template, hosts, fault, end, path):
    with open(path, "w") as file:
        for host in range(hosts):
            target = f'instance="node{host}:9791",job="verbena"'
            for name, labels, start, growth in series(template, host, fault):
                # A constant needs only its last sample; the drivers' own figures are never read.
                ages = range(0, 121, 15) if name.endswith("_total") else [120]
                if name != "verbena_port_driver_value":
                    file.writelines(f"{name}{{{labels},{target}}} {start + growth * age:.15g} "
                                    f"{end - 120 + age}\n" for age in ages)
            file.write(f"up{{{target}}} 1 {end}\n")
        file.write("# EOF\n")


if __name__ == "__main__":
    common = read_template(sys.argv[1]), int(sys.argv[3]), sys.argv[4]
    if sys.argv[2] == "serve":
        serve(*common)
    else:
        record(*common, int(sys.argv[5]), sys.argv[6])
