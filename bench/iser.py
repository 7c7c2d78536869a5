"""Our target beside tgt: the same initiator, device and cached image."""

import os
import random

from frame import Bench
from harness import Host, need, wait_until

IQN = "iqn.2026-01.com.example:bench"
INITIATOR = "iqn.2026-12.invalid.verbena:initiator"
IMAGE_MIB = 256
SECONDS = 1.5
DEVICES = {"RoCE, ring": "", "RoCE, UDP": "--wire", "iWARP": "--transport iwarp"}


def start_ours(host: Host, device: str) -> str:
    server = host.start(host.rdma(f"verbena iser serve image --iqn {IQN} --quiet "
                                  f"--listen {host.address}:3261", device), root=True)
    server.wait_for("listening on")
    return f"iser://{host.address}:3261/{IQN}/0"


def start_tgt(host: Host, device: str) -> str:
    env = {"TGT_IPC_SOCKET": str(host.dir / "tgt")}
    # Its buffers must be as large as the largest command.
    host.start(host.rdma(f"tgtd -f --iscsi portal={host.address}:3270 "
                         "--iser pool_sz_mb=256,buf_sz_kb=1024", device), env=env, root=True)
    wait_until(lambda: host.run("tgtadm --lld iser -m target -o show", env=env, root=True,
                                status=None).returncode == 0, "tgtd")
    for words in (f"target -o new -t 1 -T {IQN}", "logicalunit -o new -t 1 -l 1 -b image",
                  "target -o bind -t 1 -I ALL", f"target -o bind -t 1 -Q {INITIATOR}"):
        host.run(f"tgtadm --lld iser -m {words}", env=env, root=True)
    return f"iser://{host.address}:3260/{IQN}/1"


def compare_on(bench: Bench, name: str, device: str) -> None:
    works = [(f"{name}: 4 KiB random reads, 32 deep", "read", 4096, 32, 1.2),
             (f"{name}: 1 MiB reads, 4 deep", "read", 1 << 20, 4, 1.0),
             (f"{name}: 1 MiB writes, 4 deep", "write", 1 << 20, 4, 1.0)]
    if not any(bench.wants(work[0]) for work in works):
        return
    with bench.attempt(name), bench.network() as network:
        need("tgtd")
        host = network.host()
        with open(host.dir / "image", "wb") as image:
            for _ in range(IMAGE_MIB):
                image.write(random.randbytes(1 << 20))
            os.fsync(image.fileno())
        ours, theirs = start_ours(host, device), start_tgt(host, device)
        for work, mode, size, depth, target in works:
            def measure(url: str) -> float:
                load = [bench.build.program("iser_load"), url, mode, size, depth, SECONDS, 1]
                rate = float(host.run(host.rdma(load, device), root=True).stdout.split()[0])
                return rate if size == 4096 else rate * size / 1e6

            bench.compare(work, lambda: measure(ours), "tgt", lambda: measure(theirs),
                          "reads/s" if size == 4096 else "MB/s", at_least=target)


def run(bench: Bench) -> None:
    for name, device in DEVICES.items():
        compare_on(bench, name, device)
