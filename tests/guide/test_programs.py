"""The guide's programs on every transport that has what they need, and on the kernel's devices."""

import pytest

from harness import pair

TARGET = "iqn.2026-01.example:disk"

# What the server and the client must print.
PROGRAMS = {
    "connect": ('says "hello from the client"', 'says "hello from the server"'),
    "send": ("received 10000 bytes", f"the sum is {100 * sum(range(100))}"),
    "memory": ('holds "REMOTE DIRECT MEMORY ACCESS"', 'read "remote direct memory access"'),
    "atomics": ("ends at 7", "it was 40\nswap 42 for 7: it was 42, so done\n"
                             "swap 42 for 7: it was 7, so not done"),
    "events": ("".join(f'received "part {n}"\n' for n in range(6)), "request 5 are done"),
    "datagrams": ('"ping" from', '"pong" from'),
    "errors": ("listening", "1: success\nrequest 2: remote access error\n"
                            "request 3: Work Request Flushed Error"),
    "recovery": ("received 10000 bytes", "every byte came back"),
    "transports": ('"portable" with tag 1234', "the transport is"),
}
# --strict forgives nothing that an adapter would not.
DEVICES = {"ring": "--strict", "wire": "--strict --wire", "iwarp": "--strict --transport iwarp"}
LACKS = {("datagrams", "iwarp")}

# The kernel's iSER target. Its TCP portal would collide with siw's, but for the namespace.
LIO = """
modprobe -a iscsi_target_mod target_core_file ib_isert; mount -t configfs none /sys/kernel/config
echo 'hello, disk' >/run/disk; truncate -s 1M /run/disk; cd /sys/kernel/config/target
disk=$PWD/core/fileio_0/d; group=iscsi/{target}/tpgt_1; mkdir -p $disk $group/lun/lun_0
echo fd_dev_name=/run/disk,fd_dev_size=1048576 >$disk/control; echo 1 >$disk/enable
cd $group; ln -s $disk lun/lun_0/d; echo 1 >attrib/generate_node_acls
echo 0 >attrib/authentication
unshare -n mkdir np/0.0.0.0:3260; echo 1 >np/0.0.0.0:3260/iser; echo 1 >enable
""".format(target=TARGET)


def example(build, name):
    return build.dir / "examples/guide" / name


def run_pair(build, machine, name, options=""):
    place = [machine.address, machine.free_port()]
    server, client = ([example(build, name), role, *place] for role in ("server", "client"))
    ends = pair(machine, machine.rdma(server, options), machine, machine.rdma(client, options),
                ready="listening")
    for process, expected in zip(ends, PROGRAMS[name]):
        assert expected in process.stdout, process
    return ends


@pytest.mark.parametrize("name, device", [(name, device) for name in PROGRAMS for device in DEVICES
                                          if (name, device) not in LACKS])
@pytest.mark.watched(warnings=["has no atomic operations"])
def test_a_pair_works_and_leaves_nothing_to_explain(build, lo_host, name, device):
    for process in run_pair(build, lo_host, name, f"--explain {DEVICES[device]}"):
        assert name == "errors" or not process.stderr, process


@pytest.mark.parametrize("device", ["ring", "wire"])
@pytest.mark.watched(warnings=[])
def test_objects(build, lo_host, device):
    process = lo_host.run(lo_host.rdma([example(build, "objects")], f"--explain {DEVICES[device]}"))
    assert 'received "hello, verbs"' in process.stdout and not process.stderr


@pytest.mark.parametrize("options", DEVICES.values(), ids=DEVICES)
@pytest.mark.watched(warnings=[])
def test_storage(build, lo_host, options):
    (lo_host.dir / "disk").write_bytes(b"hello, disk".ljust(4096, b"\0"))
    serve = f"verbena iser serve disk --read-only --iqn {TARGET} --listen 127.0.0.1:0"
    port = lo_host.start(lo_host.rdma(serve, options)).wait_for(r"127.0.0.1:(\d+)")[1]
    client = lo_host.rdma([example(build, "storage"), "127.0.0.1", port, TARGET], options)
    assert lo_host.run(client).stdout == 'block 0 begins "hello, disk"\n'


def read_from_the_kernels_target(build, guest):
    guest.run(["sh", "-ec", LIO])
    client = guest.run([example(build, "storage"), guest.address, 3260, TARGET])
    assert 'block 0 begins "hello, disk"' in client.stdout


@pytest.mark.ci
class TestOnSoftRoceAlone:
    @pytest.mark.parametrize("name", PROGRAMS)
    def test_pair(self, build, rxe_lab, name):
        run_pair(build, rxe_lab.guest, name)

    def test_objects(self, build, rxe_lab):
        assert 'received "hello, verbs"' in rxe_lab.guest.run([example(build, "objects")]).stdout

    def test_storage(self, build, rxe_lab):
        read_from_the_kernels_target(build, rxe_lab.guest)


@pytest.mark.slow
class TestOnSoftIwarpAlone:
    """siw has neither datagrams nor atomics."""

    @pytest.mark.parametrize("name", ["connect", "send", "memory", "events", "transports"])
    def test_pair(self, build, siw_lab, name):
        run_pair(build, siw_lab.guest, name)

    def test_storage(self, build, siw_lab):
        read_from_the_kernels_target(build, siw_lab.guest)
