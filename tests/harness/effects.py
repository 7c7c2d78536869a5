"""Evidence that an option of `verbena run` took effect."""

import re
import socket
from contextlib import contextmanager
from typing import Iterator

from .host import Host
from .needs import need
from .process import TIMEOUT


@contextmanager
def expect_faults(host: Host) -> Iterator[None]:
    """Fails unless the programs that run meanwhile spoil packets. An exporter outlives them."""
    exporter = host.start(["verbena", "export", "--listen", f"{host.address}:0"])
    port = int(exporter.wait_for(r"http://\S+:(\d+)/metrics")[1])
    yield
    with (host.open_socket(socket.AF_INET, socket.SOCK_STREAM) if host.namespace
          else socket.socket()) as client:
        client.settimeout(TIMEOUT)
        client.connect((host.address, port))
        client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        metrics = client.makefile().read()
    counts = re.findall(r"^verbena_port_faults_injected_total\b.* (\d+)$", metrics, re.M)
    assert sum(map(int, counts)) > 0, "no fault was injected"


class Arrivals:
    """Counts the RoCE datagrams that reach a host, of more than `size` bytes.

    A veth or `lo` hands over a batch in one piece, so one that exceeds the MTU is a batch.
    """

    def __init__(self, host: Host, size: int = 0) -> None:
        need("nft")
        self.host = host
        host.admin("nft 'table inet arrivals { chain input { type filter hook input priority 0; "
                   f"udp dport 4791 meta length > {size} counter; }}; }}'")

    def count(self) -> int:
        rules = self.host.admin("nft list table inet arrivals").stdout
        return sum(map(int, re.findall(r"counter packets (\d+)", rules)))
