"""Locks, access and space: what serve and copy must not lose, leak or waste."""

import os
import signal
import stat
import struct
from pathlib import Path

import pytest

from harness import need, wait_until
from iser_helpers import IQN, MIB, Target, make_file, make_slow_file, noise

ACL = "system.posix_acl_access"
NOBODY, OTHER = 65534, 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as several users")


def serve(image):
    return f"verbena iser serve {image} --iqn {IQN} --listen iscsi://127.0.0.1:0"


def test_a_copy_locks_its_destination_until_it_ends(lo_host, workdir):
    target = Target(lo_host, images=[make_slow_file(workdir, "huge.img")])
    make_file(workdir, "b.img", size=MIB)
    copy = lo_host.start(["verbena", "iser", "copy", target.url, "b.img"])
    wait_until(lambda: list(workdir.glob(".verbena-*")), "the copy to begin")
    copy.signal(signal.SIGSTOP)
    assert stat.S_IMODE(next(workdir.glob(".verbena-*")).stat().st_mode) == 0o600
    assert "locked" in lo_host.run(serve("b.img"), status=1).stderr
    assert "locked" in target.client("copy", target.url, "b.img", status=1).stderr


def test_a_copy_locks_its_source_until_it_ends(lo_host, workdir):
    target = Target(lo_host, images=[make_file(workdir, "huge.img", noise(4096), 1 << 40)])
    assert "locked" in target.client("copy", "huge.img", target.url, status=1).stderr
    make_slow_file(workdir, "source")
    copy = lo_host.start(["verbena", "iser", "copy", "source", target.url])
    with target.image.open("rb", buffering=0) as image:
        wait_until(lambda: not any(os.pread(image.fileno(), 4096, 0)), "the copy to begin")
    copy.signal(signal.SIGSTOP)
    assert "locked" in lo_host.run(serve("source"), status=1).stderr
    lo_host.start(serve("source --read-only")).wait_for("listening")


def test_a_copy_keeps_a_file_that_appears_meanwhile(lo_host, workdir):
    target = Target(lo_host, images=[make_slow_file(workdir, "large.img", 1 << 30)])
    copy = lo_host.start(["verbena", "iser", "copy", target.url, "new"])
    wait_until(lambda: list(workdir.glob(".verbena-*")), "the copy to begin")
    made = make_file(workdir, "new", b"precious")
    assert "during the copy" in copy.wait(status=1).stderr and made.read_bytes() == b"precious"


def test_locks_meet_qemus_both_ways(lo_host, workdir):
    need("qemu-io")
    target = Target(lo_host)
    assert "lock" in lo_host.run(f"qemu-io -f raw -c flush {target.image}", status=1).stderr
    lo_host.run(f"qemu-img info -U {target.image}")
    image = make_file(workdir, "vm.img", size=MIB)
    lo_host.start(["qemu-io", "-f", "raw", "-c", "write -P 65 0 512", "-c", "sleep 60000", image])
    wait_until(lambda: image.read_bytes()[0] == 65, "QEMU's write")
    for command in (serve(image), serve(f"{image} --read-only"),
                    f"verbena iser copy {target.url} {image}",
                    f"verbena iser copy {image} {target.url}"):
        assert "locked" in lo_host.run(command, status=1).stderr


def test_zeros_stay_holes_in_both_directions(lo_host, workdir):
    data = (noise(4096) + bytes(MIB // 2 - 4096)) * 16 + bytes(100)
    before = noise(MIB, 2)
    target = Target(lo_host, "--transport roce", images=[make_file(workdir, "a", before, 9 * MIB)])
    target.client("copy", make_file(workdir, "source", data), target.url)
    target.client("copy", target.url, "back")
    for path in (target.image, workdir / "back"):
        assert path.read_bytes() == data.ljust(9 * MIB, b"\0")
        assert path.stat().st_blocks * 512 < MIB // 4


@pytest.mark.parametrize("block_size", [512, 4096])
def test_holes_at_both_ends_are_not_read(lo_host, workdir, block_size):
    """To read 8 TiB would take an hour."""
    size = 8 << 40
    data = {0: b"first", 3 * MIB - 2: b"across", 5 << 40: noise(5 * MIB), size - 9 * MIB: b"last"}
    stale = {2 * MIB: b"old", 7 * MIB + 1: noise(2 * MIB, 2), 6 << 40: b"old", size - 200: b"old"}

    def sparse(name, length, pieces):
        with make_file(workdir, name, size=length).open("r+b") as file:
            for offset, piece in pieces.items():
                os.pwrite(file.fileno(), piece, offset)
        return workdir / name

    first, second = (Target(lo_host, "--transport roce", f"--block-size {block_size}",
                            [sparse(name, size, stale)]) for name in "ab")
    first.client("copy", sparse("source", size - 100, data), first.url)
    first.client("copy", first.url, second.url)
    first.client("copy", second.url, "back")
    for path in (first.image, second.image, workdir / "back"):
        assert path.stat().st_size == size and path.stat().st_blocks * 512 < 6 * MIB
        with path.open("rb") as file:
            for offset, piece in {**{at: bytes(len(old)) for at, old in stale.items()},
                                  **data}.items():
                assert os.pread(file.fileno(), len(piece), offset) == piece


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_a_login_without_descriptors_names_the_limit(lo_host, transport):
    target = Target(lo_host, f"--transport {transport}")
    for limit in range(8, 64):
        result = lo_host.run(["prlimit", f"--nofile={limit}", *target.wrap(
            ["verbena", "iser", "info", target.url])], status=None)
        if not result.returncode:
            break
        assert "Too many open files" in result.stderr, limit
    assert not result.returncode


def test_no_output_replaces_an_input(lo_host, workdir):
    target = Target(lo_host)
    kept = make_file(workdir, "kept", b"precious")
    os.link(kept, workdir / "alias")
    secret = "--chap-user me --chap-secret-file kept"
    for words in (f"copy kept {target.url} --capture alias", f"copy {target.url} kept --log kept",
                  f"copy {target.url} alias {secret}", f"ls {target.url} {secret} --capture kept",
                  f"serve kept --iqn {IQN} --capture kept", f"serve kept --iqn {IQN} --log alias"):
        assert "which this command uses" in lo_host.run(f"verbena iser {words}", status=2).stderr
        assert kept.read_bytes() == b"precious"


def test_limits_give_errors_and_no_signal(lo_host, workdir):
    target = Target(lo_host, images=[make_file(workdir, "a.img", noise(2 * MIB))])
    kept = make_file(workdir, "kept", b"precious")
    copy = f"verbena iser copy {target.url}"
    for script, words in [(f"prlimit --fsize=4096 {copy} kept", "too large"),
                          (f"prlimit --nofile=6 {copy} kept", "open files"),
                          (f"{copy} /dev/full", "No space"),
                          (f"verbena iser info {target.url} >/dev/full", "No space"),
                          (f"{copy} - | true", "Broken pipe")]:
        assert words in lo_host.run(["bash", "-o", "pipefail", "-c", script], status=1).stderr
    assert kept.read_bytes() == b"precious" and not list(workdir.glob(".verbena-*"))


def test_secrets_stay_out_of_ps_and_messages(lo_host, workdir):
    target = Target(lo_host, images=[make_slow_file(workdir, "huge.img")])
    url = target.url.replace("//", "//me%hidden@")
    copy = lo_host.start(f"verbena iser copy {url} out")
    wait_until(lambda: list(workdir.glob(".verbena-*")), "the copy to begin")
    assert "me%******@" in Path(f"/proc/{copy.pid}/cmdline").read_text()
    for words in (f"info {url}x?target_user=it&target_password=a@hidden",
                  f"serve out --iqn {IQN} --listen me%hidden@127.0.0.1"):
        assert "hidden" not in lo_host.run(f"verbena iser {words}", status=2).stderr


def acl(user, group, mask):
    """user::rw-, user:1234 and the rest as given, and other::---, as the kernel stores them."""
    entries = [(1, 6, -1), (2, user, 1234), (4, group, -1), (0x10, mask, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@as_root
@pytest.mark.parametrize("root, owner, mode, entries, expected", [
    (True, (OTHER, OTHER), 0o640, None, (OTHER, OTHER, 0o640, None)),
    (True, (0, OTHER), 0o660, acl(6, 0, 6), (0, OTHER, 0o660, acl(6, 0, 6))),
    (False, (NOBODY, OTHER), 0o664, None, (NOBODY, NOBODY, 0o644, None)),
    (False, (NOBODY, OTHER), 0o604, None, (NOBODY, NOBODY, 0o600, None)),
    (False, (NOBODY, OTHER), 0o660, acl(0, 6, 6), (NOBODY, NOBODY, 0o600, None))],
    ids=["owner", "acl", "foreign group", "denied group", "acl and foreign group"])
def test_a_copy_never_widens_access(lo_host, workdir, root, owner, mode, entries, expected):
    target = Target(lo_host, images=[make_file(workdir, "a.img", size=MIB)])
    old = make_file(workdir, "old")
    os.chown(old, *owner)
    old.chmod(mode)
    if entries:
        os.setxattr(old, ACL, entries)
    os.setxattr(workdir, "system.posix_acl_default", acl(6, 6, 6))
    target.client("copy", target.url, old, root=root)
    new = old.stat()
    assert (new.st_uid, new.st_gid, stat.S_IMODE(new.st_mode),
            os.getxattr(old, ACL) if ACL in os.listxattr(old) else None) == expected


@as_root
@pytest.mark.parametrize("scheme, ours, theirs", [
    ("iscsi", "--transport roce", ""), ("iser", "--transport iwarp", "--transport iwarp"),
    ("iser", "--transport roce", None), ("iser", "--wire", None),
    ("iser", "--wire --address 127.0.0.1", "--wire --address 127.0.0.2")],
    ids=["tcp", "iwarp", "ring", "wire", "two addresses"])
def test_by_default_only_our_user_and_root_are_admitted(lo_host, scheme, ours, theirs):
    lo_host.need_namespace()
    make_file(lo_host.dir, "a.img", size=MIB)
    server = lo_host.start(f"verbena iser serve a.img --iqn {IQN} {ours}")
    server.wait_for("only this user and root")
    info = f"verbena iser info --timeout 2 {scheme}://127.0.0.1/{IQN}/0 "
    other = f"setpriv --reuid {OTHER} --regid {OTHER} --clear-groups "
    refused = lo_host.run(other + info + (ours if theirs is None else theirs), root=True, status=1)
    info += "--timeout 60 " + (ours if theirs is None else theirs)
    # On the whole host's port 4791, another user's device cannot reach ours at all.
    if theirs is not None:
        assert "does not admit this user" in refused.stderr
        server.wait_for("another user's")
        lo_host.run(info.replace("127.0.0.2", "127.0.0.3"), root=True)
    lo_host.run(info.replace("127.0.0.2", "127.0.0.4"))


def test_only_listen_opens_the_disks_to_the_network(two_hosts):
    host = two_hosts[0]
    command = f"verbena iser serve {make_file(host.dir, 'a.img', size=MIB)} --iqn {IQN}"
    for failed in (host.run(f"{command} --address {host.address}", status=2),
                   host.run(command, env={"VERBENA_ADDRESS": host.address6}, status=2)):
        assert "--address" in failed.stderr and "add --listen" in failed.stderr
