"""QEMU: its iSER initiator against tgt, and live migration."""

import json
import random
import signal
import socket

import pytest

from harness import need, wait_until
from harness.device import stat

pytestmark = pytest.mark.ci
IQN = "iqn.2000-01.test.example:disk"
SIZE = 8 << 20


def open_file(path, data):
    path.write_bytes(data)
    path.chmod(0o666)
    return path


@pytest.mark.watched
def test_tgt_serves_iser_to_qemu_img(two_hosts, workdir):
    need("tgtd", "qemu-img")
    target, initiator = two_hosts
    data = random.Random(1).randbytes(SIZE)
    open_file(workdir / "source", data)
    disk = open_file(workdir / "disk", bytes(SIZE))
    env = {"TGT_IPC_SOCKET": str(workdir / "control")}
    daemon = target.start(target.rdma("tgtd -f"), env=env)
    wait_until(lambda: not daemon.running or target.run(
        "tgtadm --mode sys --op show", env=env, status=None).returncode == 0, "tgtd")
    for step in (f"--mode target --op new -T {IQN}",
                 f"--mode logicalunit --op new --lun 1 -b {disk}",
                 "--mode target --op bind -I ALL",
                 f"--mode target --op bind -Q {IQN}-user"):
        target.run(f"tgtadm --lld iser --tid 1 {step}", env=env)
    # libiscsi crashes on iSER transfers over 256 KiB, whatever the target.
    image = ("driver=blkdebug,max-transfer=256k,image.driver=iscsi,image.transport=iser,"
             f"image.portal={target.address}:3260,image.target={IQN},image.lun=1,"
             f"image.initiator-name={IQN}-user")
    initiator.run(initiator.rdma(f"qemu-img convert -n -f raw source --target-image-opts {image}"))
    assert disk.read_bytes() == data
    initiator.run(initiator.rdma(f"qemu-img convert --image-opts {image} -O raw copy"))
    assert (workdir / "copy").read_bytes() == data
    (port,) = stat(target)["ports"]
    assert min(port["tx_bytes"], port["rx_bytes"]) > SIZE


class Machine:
    """A virtual machine, and its QMP socket."""

    def __init__(self, host, name, more):
        path = str(host.dir / name)
        self.process = host.start(host.rdma(
            "qemu-system-x86_64 -machine pc,accel=tcg -m 64 -nodefaults -display none "
            f"-qmp unix:{path},server=on,wait=off {more}"))
        self.socket = socket.socket(socket.AF_UNIX)
        wait_until(lambda: self.socket.connect_ex(path) == 0, "QEMU")
        self.socket.settimeout(120)
        self.lines = self.socket.makefile()
        self.ask("qmp_capabilities")

    def ask(self, command, **arguments):
        self.socket.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        for reply in map(json.loads, self.lines):
            assert "error" not in reply, (reply, self.process)
            if "return" in reply:
                return reply["return"]
        raise AssertionError(f"ended: {self.process}")

    def close(self):
        self.lines.close()
        self.socket.close()
        self.process.signal(signal.SIGTERM)
        self.process.wait()

    def migration_ended(self):
        status = self.ask("query-migrate").get("status")
        return status if status in ("completed", "failed") else None


def migrate(here, there, workdir, running=False):
    need("qemu-system-x86_64")
    guest = "-bios bios" if running else ""
    data, address = random.Random(2).randbytes(SIZE), 16 << 20
    open_file(workdir / "memory", data)
    uri = f"rdma:{there.address}:{there.free_port()}"
    destination = Machine(there, "destination", f"{guest} -S -incoming defer")
    destination.ask("migrate-incoming", uri=uri)
    source = Machine(here, "source",
                     f"{guest} -S -device loader,file=memory,addr={address},force-raw=on")
    if running:
        source.ask("cont")
    source.ask("migrate", uri=uri)
    for machine in source, destination:
        assert wait_until(machine.migration_ended, "the migration") == "completed", machine.process
    destination.ask("pmemsave", val=address, size=SIZE, filename="arrived")
    assert (workdir / "arrived").read_bytes() == data
    for machine in source, destination:
        machine.close()
    (workdir / "arrived").unlink()


@pytest.mark.watched
def test_qemu_migrates_over_rdma(two_hosts, workdir):
    migrate(*two_hosts, workdir)


@pytest.mark.slow
@pytest.mark.watched
def test_qemu_migrates_a_guest_that_keeps_changing_its_memory(two_hosts, workdir):
    # At the reset vector: inc byte [bx]; inc bx; and round again.
    open_file(workdir / "bios", bytes(0xfff0) + b"\xfe\x07\x43\xeb\xfb".ljust(16, b"\0"))
    migrate(*two_hosts, workdir, running=True)


@pytest.mark.slow
def test_qemu_allows_no_rnr_retry_and_passes_100_times(two_hosts, workdir):
    for _ in range(100):
        migrate(*two_hosts, workdir)
