"""Against initiators and targets that others wrote: libiscsi, QEMU, tgt and Linux."""

import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, need, wait_until
from iser_helpers import INITIATOR, IQN, MIB, Target, make_file, noise, start_tgt

TRANSPORTS = pytest.mark.parametrize("device", ["--transport roce", "--transport iwarp"],
                                     ids=["roce", "iwarp"])

# What the suite may skip for, and the words for it under "Not supported" in the manual.
SKIPS = {
    "PERSISTENT RESERVE IN|PROUT": "PERSISTENT RESERVE",
    "RESERVE6": "RESERVE (6)",
    "EXTENDEDCOPY": "EXTENDED COPY",
    "RECEIVE_?COPY_?RESULT": "RECEIVE COPY RESULTS",
    "READDEFECTDATA": "READ DEFECT DATA",
    "WRITEATOMIC16": "WRITE ATOMIC",
    "allow-sanitize": "SANITIZE",
    "not removable": "removable",
    "LBPPB < 2": "physical block",
    "does not support 0-blocks": "WRITE SAME of zero blocks",
    "not write-protected": "--read-only",
}


def conformance(target, tests, urls=1):
    need("iscsi-test-cu")
    output = target.host.run(["iscsi-test-cu", "--dataloss", "--fail", "-t", tests,
                              *[target.url] * urls], timeout=600).stdout
    total, ran, passed, failed = map(int, re.search(r"tests" + r" +(\d+)" * 4, output).groups())
    assert ran == passed > 0 == failed
    return set(re.findall(r"\[SKIPPED\] (.*)", output))


# The suite flushes thousands of times, which only memory does quickly.
@pytest.mark.parametrize("block_size, folder", [
    (512, "/dev/shm"), pytest.param(512, "/tmp", marks=pytest.mark.slow),
    pytest.param(4096, "/tmp", marks=pytest.mark.slow)])
def test_libiscsi_finds_no_failure_in_the_scsi_family(lo_host, block_size, folder):
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        image = make_file(Path(folder), file.name, size=block_size << 17)
        target = Target(lo_host, options=f"--block-size {block_size} --quiet", images=[image])
    manual = " ".join((ROOT / "docs/iser.md").read_text().split())
    for reason in conformance(target, "SCSI", urls=2):
        assert any(re.search(pattern, reason) and words in manual
                   for pattern, words in SKIPS.items()), reason


def test_libiscsi_cannot_write_to_a_read_only_disk(lo_host):
    skipped = conformance(Target(lo_host, options="--read-only"), "SCSI.ReadOnly")
    assert not any("write-protected" in reason for reason in skipped)


@pytest.mark.slow
def test_libiscsi_finds_no_failure_in_the_iscsi_family(lo_host):
    conformance(Target(lo_host), "iSCSI")


def test_libiscsi_does_mutual_chap_and_header_digests(lo_host):
    need("iscsi-inq")
    chap = {"USERNAME": "me", "PASSWORD": "initiator secret", "TARGET_USERNAME": "it",
            "TARGET_PASSWORD": "target secret"}
    target = Target(lo_host, env={f"VERBENA_CHAP_{key}": value for key, value in chap.items()})
    env = {f"LIBISCSI_CHAP_{key}": value for key, value in chap.items()}
    inquiry = lo_host.run(["iscsi-inq", target.url + "?header_digest=crc32c"], env=env)
    assert "VERBENA" in inquiry.stdout
    assert lo_host.run(["iscsi-inq", target.url], status=None).returncode


@pytest.mark.ci
@TRANSPORTS
@pytest.mark.watched
def test_qemu_img_converts_both_ways(two_hosts, workdir, device):
    need("qemu-img")
    data = noise(6 * MIB) + bytes(4 * MIB) + noise(2 * MIB, 2)
    target = Target(two_hosts[0], device, images=[make_file(workdir, "a.img", noise(len(data), 3))])
    client = two_hosts[1]
    make_file(workdir, "source", data)
    client.run(client.rdma(f"qemu-img convert -n -f raw -O raw source {target.url}", device))
    assert target.image.read_bytes() == data
    client.run(client.rdma(f"qemu-img convert -f raw -O qcow2 {target.url} back.qcow2", device))
    client.run("qemu-img compare -f raw -F qcow2 source back.qcow2")


def verified_io(build, host, device, url):
    """Returns the data that the LUN now starts with."""
    host.run(host.rdma([build.program("iser_load"), url, "verify", 262144, 16, 1], device))
    data = noise(2 * MIB + 512)
    make_file(host.dir, "source", data)
    host.run(host.rdma(["verbena", "iser", "copy", "source", url], device))
    back = host.run(host.rdma(["verbena", "iser", "copy", url, "-"], device)).stdout_bytes
    assert back[:len(data)] == data
    return data


@pytest.mark.ci
@TRANSPORTS
@pytest.mark.watched
def test_our_initiator_works_with_tgt(build, two_hosts, workdir, device):
    image = make_file(workdir, "tgt.img", size=8 * MIB)
    url = start_tgt(two_hosts[0], device, image)
    client = two_hosts[1]
    assert url in client.run(client.rdma(["verbena", "iser", "ls", url[:-2]], device)).stdout
    data = verified_io(build, client, device, url)
    assert image.read_bytes().startswith(data)


def test_a_copy_skips_the_holes_of_tgt(two_hosts, workdir):
    """The hole is longer than the 2^32 blocks that an extent can state."""
    image = make_file(workdir, "thin.img", b"near", 3 << 40)
    with image.open("r+b") as file:
        os.pwrite(file.fileno(), b"far", 5 << 39)
    url = start_tgt(two_hosts[0], "--transport iwarp", image, thin=True)
    two_hosts[1].run(["verbena", "iser", "copy", "--transport", "iwarp", url, "back"])
    with (workdir / "back").open("rb") as back:
        assert [os.pread(back.fileno(), 4, at) for at in (0, 5 << 39)] == [b"near", b"far\0"]


# The kernel, in the lab

@pytest.fixture(params=["rxe", "siw"])
def lab(request):
    """The lab, and the options that make our device speak to it."""
    return (request.getfixturevalue(f"{request.param}_lab"),
            "--transport roce" if request.param == "rxe" else "--transport iwarp")


# On a busy machine the guest can stall for longer than open-iscsi's defaults allow.
PATIENT = [(f"node.conn[0].timeo.{name}_timeout", 120) for name in ("login", "logout", "noop_out")]
PATIENT += [(f"node.session.err_timeo.{name}_timeout", 120) for name in ("abort", "lu_reset")]


def linux_makes_a_file_system(lab, portal, settings=(), depth=32):
    """Logs in with ib_iser, writes, remounts and compares. Returns what it wrote."""
    need("iscsiadm", "mkfs.ext4", "sg_reset")
    data = noise(3 * MIB + 17)
    (lab.share / "payload").write_bytes(data)
    updates = "".join(f" -n '{name}' -v {value}" for name, value
                      in [*PATIENT, ("node.session.queue_depth", depth), *settings])
    lab.guest.run(["sh", "-exc", f"""
        modprobe -a ib_iser sd_mod ext4
        echo InitiatorName={INITIATOR} >/etc/iscsi/initiatorname.iscsi
        setsid iscsid -f >/run/iscsid.log 2>&1 & daemon=$!
        node="iscsiadm -m node -T {IQN} -p {portal} -I iser"
        trap 'set +e; umount /run/disk; $node -u; $node -o delete; kill $daemon; wait' EXIT
        for i in $(seq 300); do grep -q ISCSIADM /proc/net/unix && break; sleep .1; done
        iscsiadm -m discovery -t sendtargets -p {portal} -I iser | grep {IQN}
        $node -o update {updates}
        $node -l
        for i in $(seq 600); do [ -b /dev/sda -a -d /sys/block/sda/mq ] && break; sleep .1; done
        echo {depth} >/sys/block/sda/device/queue_depth
        mkfs.ext4 -qF /dev/sda
        mkdir -p /run/disk; mount /dev/sda /run/disk
        cp $LAB_SHARE/payload /run/disk; umount /run/disk
        sg_reset --device --no-esc /dev/sda
        blockdev --flushbufs /dev/sda
        mount /dev/sda /run/disk; cmp $LAB_SHARE/payload /run/disk/payload
        """], timeout=300)
    return data


@pytest.mark.ci
def test_linux_uses_our_target(lab):
    lab, device = lab
    target = Target(lab.host, device + " --capture iser.pcap",
                    env={"VERBENA_CHAP_USERNAME": "me", "VERBENA_CHAP_PASSWORD": "a-long-secret"})
    auth = "node.session.auth"
    chap = [(f"{auth}.authmethod", "CHAP"), (f"{auth}.username", "me"),
            (f"{auth}.password", "a-long-secret")]
    # rxe's ACK timeout cannot be set, and it survives one only with a single request under way:
    # see the lab's README.
    on_rxe = lab.driver == "rxe"
    no_pings = [("node.conn[0].timeo.noop_out_interval", 0)] if on_rxe else []
    data = linux_makes_a_file_system(lab, target.portal, chap + no_pings, depth=1 if on_rxe else 32)
    target.process.signal(signal.SIGTERM)
    assert target.process.wait().stderr.count("logged in over iSER") == 1
    assert lab.host.run(["debugfs", "-R", "cat payload", target.image]).stdout_bytes == data
    dump = lab.host.run("verbena dump -r iser.pcap --json -c 2000").stdout
    assert re.search(r'"op": ?"[^"]*inv', dump, re.IGNORECASE), "no Send with Invalidate"
    if on_rxe:
        writes = lab.host.run("verbena dump -r iser.pcap op write").stdout
        assert " dma_len 0 " in writes, "no empty Write to confirm an IPv4 id"


@pytest.mark.slow
def test_linux_writes_when_it_offers_no_immediate_data(lab):
    lab, device = lab
    target = Target(lab.host, device)
    data = linux_makes_a_file_system(lab, target.portal,
                                     [("node.session.iscsi.ImmediateData", "No")])
    assert lab.host.run(["debugfs", "-R", "cat payload", target.image]).stdout_bytes == data


@pytest.mark.ci
def test_our_initiator_uses_lio(build, lab):
    lab, device = lab
    port = lab.guest.free_port()
    places = f"""cd /sys/kernel/config/target; disk=$PWD/core/rd_mcp_0/d; tpg=iscsi/{IQN}/tpgt_1
                 portal=np/0.0.0.0:{port}"""
    # LIO also listens on TCP, where it would collide with siw, unless that is in another namespace.
    lab.guest.run(["sh", "-exc", f"""
        modprobe -a iscsi_target_mod ib_isert
        mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
        {places}
        mkdir -p $disk $tpg/lun/lun_0; echo rd_pages=1024 >$disk/control; echo 1 >$disk/enable
        cd $tpg; ln -s $disk lun/lun_0/d
        echo 1 >attrib/generate_node_acls; echo 0 >attrib/demo_mode_write_protect
        printf me >auth/userid; printf a-long-secret >auth/password
        printf it >auth/userid_mutual; printf another-secret >auth/password_mutual
        unshare -n mkdir $portal; echo 1 >$portal/iser; echo 1 >enable"""])
    try:
        verified_io(build, lab.host, device,
                    f"iser://me%a-long-secret@{lab.guest.address}:{port}/{IQN}/0"
                    "?target_user=it&target_password=another-secret")
    finally:
        lab.guest.run(["sh", "-c", f"""{places}
            echo 0 >$tpg/enable; rm $tpg/lun/lun_0/d
            rmdir $tpg/$portal $tpg/lun/lun_0 $tpg iscsi/{IQN} $disk core/rd_mcp_0"""])


@pytest.mark.ci
def test_our_target_runs_on_the_kernels_rxe(build, rxe_lab):
    guest = rxe_lab.guest
    portal = f"{guest.address}:{guest.free_port()}"
    guest.run("truncate -s 4M /run/served.img")
    server = guest.start([build.verbena, "iser", "serve", "/run/served.img", "--iqn", IQN,
                          "--listen", portal])
    wait_until(lambda: "listening on" in server.output or not server.running, "the target")
    assert "Verbena's own" not in server.output
    data = verified_io(build, rxe_lab.host, "", f"iser://{portal}/{IQN}/0")
    (rxe_lab.share / "expected").write_bytes(data)
    guest.run(["cmp", "-n", len(data), rxe_lab.share / "expected", "/run/served.img"])
