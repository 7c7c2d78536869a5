"""verbena iser serve, ls, info and copy."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import wait_until
from iser_helpers import (INITIATOR, IQN, MIB, Raw, Target, cdb10, control, login_pdu, make_file,
                          make_slow_file, noise, pdu, talk, tcp_socket)

DEVICES = {"tcp": None, "roce": "--transport roce", "iwarp": "--transport iwarp"}


@pytest.fixture(params=DEVICES.values(), ids=DEVICES)
def device(request):
    return request.param


def test_copies_go_both_ways_and_between_luns(lo_host, workdir, device):
    before, data = noise(6 * MIB, 2), noise(5 * MIB + 100)
    images = [make_file(workdir, "a.img", before), make_file(workdir, "b.img", size=8 * MIB)]
    target = Target(lo_host, device, images=images)
    assert "100%" in target.client("copy", make_file(workdir, "source", data), target.url).stderr
    expected = data + before[len(data):]
    assert images[0].read_bytes() == expected
    other = target.url[:-1] + "1"
    target.client("copy", target.url, other)
    target.client("copy", other, "back")
    assert (workdir / "back").read_bytes() == expected + bytes(2 * MIB)
    assert (workdir / "back").stat().st_blocks * 512 < 7 * MIB
    piped = target.client("copy", "--quiet", target.url, "-")
    assert piped.stdout_bytes == expected and not piped.stderr
    target.process.signal(signal.SIGTERM)
    target.process.wait()


def test_several_initiators_at_once(build, lo_host, workdir, device):
    images = [make_file(workdir, f"{lun}.img", size=8 * MIB) for lun in range(3)]
    target = Target(lo_host, device, images=images)
    loads = [lo_host.start(target.wrap([build.program("iser_load"), f"{target.url[:-1]}{lun}",
                                        "verify", 131072, 32, 0.3])) for lun in range(3)]
    for load in loads:
        load.wait()


@pytest.mark.slow
@pytest.mark.watched(warnings=["memlock"])
@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_copies_and_then_several_initiators(build, lo_host, workdir, transport):
    test_copies_go_both_ways_and_between_luns(lo_host, workdir, DEVICES[transport])
    test_several_initiators_at_once(build, lo_host, workdir, DEVICES[transport])


def test_ls_and_info_describe_the_luns(lo_host, workdir, device):
    images = [make_file(workdir, "a.img", size=MIB), make_file(workdir, "b.img", size=3 * MIB + 5)]
    target = Target(lo_host, device, "--read-only --block-size 4096", images)
    assert "b.img: its last 5 bytes" in target.process.stderr
    scheme = "iser" if device == DEVICES["iwarp"] else "iscsi"
    lines = target.client("ls", target.portal).stdout.splitlines()
    assert [line.split() for line in lines] == [
        [IQN, "at", target.portal],
        ["LUN", "0", "disk", "1", "MiB", "ro", f"{scheme}://{target.portal}/{IQN}/0"],
        ["LUN", "1", "disk", "3", "MiB", "ro", f"{scheme}://{target.portal}/{IQN}/1"]]
    assert target.url in target.client("ls", f"{target.scheme}://{target.portal}").stdout
    text = target.client("info", "--initiator-name", INITIATOR, target.url[:-1] + "1").stdout
    info = {key: value.strip() for key, value in (line.split(":", 1) for line in text.splitlines())}
    assert (info["blocks"], info["block size"], info["read-only"]) == ("768", "4096", "yes")
    assert INITIATOR in target.process.stderr


def test_mistakes_are_named_and_overwrite_nothing(lo_host, workdir, device):
    content = noise(MIB)
    target = Target(lo_host, device, images=[make_file(workdir, "a.img", content)])
    kept = make_file(workdir, "kept", b"precious")
    for url, status, words in [
            (target.url.replace(IQN, IQN + "x"), 1, "target not found"),
            (target.url[:-1] + "7", 1, "no such LUN"),
            (target.url.replace(str(target.port), str(lo_host.free_port())), 1, "cannot connect"),
            (target.url[:-2], 2, "names no LUN"),
            (target.url.replace(f":{target.port}/", ":99999/"), 2, "the port is not a number"),
            (target.url.replace(target.portal, "[::1:3260"), 2, "an IPv6 address is written"),
            (target.url.replace(target.portal, ":3260"), 2, "names no host"),
            (target.url.replace(target.scheme, "http"), 2, "must start with iser://"),
            (target.url.replace("//", "/"), 2, "not valid")]:
        assert words in target.client("copy", url, kept, status=status).stderr
        assert words in target.client("copy", kept, url, status=status).stderr
    large = make_file(workdir, "large", size=MIB + 1)
    assert "too small" in target.client("copy", large, target.url, status=1).stderr
    assert "being served" in target.client("copy", target.url, target.image, status=1).stderr
    assert (kept.read_bytes(), target.image.read_bytes()) == (b"precious", content)
    assert not list(workdir.glob(".verbena-*"))


def test_a_copy_goes_where_a_link_points(lo_host, workdir):
    content = noise(MIB)
    target = Target(lo_host, images=[make_file(workdir, "a.img", content)])
    link = workdir / "link"
    link.symlink_to("real")
    assert "does not exist" in target.client("copy", target.url, link, status=1).stderr
    real = make_file(workdir, "real", b"old")
    target.client("copy", target.url, link)
    assert link.is_symlink() and real.read_bytes() == content
    make_file(workdir, "log", b"precious")
    lo_host.run(["sh", "-c", '"$@" >> log', "sh", lo_host.build.verbena, "iser", "copy", target.url,
                 "/dev/stdout"])
    assert (workdir / "log").read_bytes() == b"precious" + content


def test_serve_refuses_what_it_cannot_serve(lo_host, workdir):
    target = Target(lo_host, options="--read-only")
    make_file(workdir, "empty")
    make_file(workdir, "ok", size=MIB)
    os.mkfifo(workdir / "fifo")
    tcp = f"--iqn {IQN} --listen iscsi://{lo_host.address}"
    for words, status, reason in [
            (f"missing {tcp}:0", 1, "No such file"), (f"empty {tcp}:0", 1, "it is empty"),
            (f"fifo --read-only {tcp}:0", 1, "neither a regular file"),
            (f"{target.image} {tcp}:0", 1, "served already"),
            (f"ok {tcp}:{target.port}", 1, "already in use"), (f"ok {tcp}:65536", 2, "port"),
            ("ok", 2, "needs --iqn"), ("ok --iqn disk", 2, "not an iSCSI name"), (tcp, 2, "images"),
            (f"ok {tcp}:0 --chap-user me", 2, "both a user and a secret"),
            (f"ok {tcp}:0 --chap-user me --chap-secret-file empty", 1, "secret alone"),
            (f"ok {tcp}:0 --block-size 1000", 2, "--block-size"),
            (f"ok {tcp}:0 --fault loss=lots", 2, "loss")]:
        assert reason in lo_host.run(f"verbena iser serve {words}", status=status).stderr
    unset = {"VERBENA_CHAP_USERNAME": "", "VERBENA_CHAP_PASSWORD": ""}
    assert "is empty" in lo_host.run(f"verbena iser serve ok {tcp}:0", env=unset, status=2).stderr
    assert "read-only" in target.client("copy", "ok", target.url, status=1).stderr


def test_chap_in_both_directions(lo_host, workdir, device):
    make_file(workdir, "windows", "\ufeffinitiator secret \r\n\r\n".encode())
    make_file(workdir, "plain", b"target secret")
    target = Target(lo_host, device, "--chap-user me --chap-secret-file windows "
                                     "--chap-target-user it --chap-target-secret-file plain")
    one_way = {"LIBISCSI_CHAP_USERNAME": "me", "LIBISCSI_CHAP_PASSWORD": "initiator secret"}
    mutual = {**one_way, "LIBISCSI_CHAP_TARGET_USERNAME": "it",
              "LIBISCSI_CHAP_TARGET_PASSWORD": "target secret"}
    target.client("info", target.url, env=one_way)
    assert "LUN 0" in target.client("ls", target.url[:-len(IQN) - 3], env=mutual).stdout
    target.client("info", target.url.replace("//", "//me%initiator secret@"))
    for env, words in [({}, "requires a CHAP"),
                       ({**one_way, "LIBISCSI_CHAP_USERNAME": "you"}, "refused"),
                       ({**mutual, "LIBISCSI_CHAP_TARGET_PASSWORD": "guess"}, "target's own")]:
        assert words in target.client("info", target.url, env=env, status=1).stderr
    failed = target.client("info", target.url.replace("//", "//me%guess@"), status=1)
    assert "authentication failed" in failed.stderr and "guess" not in failed.stderr
    assert "initiator secret" not in target.process.output


@pytest.mark.parametrize("victim, number, words", [
    ("target", signal.SIGKILL, "cannot read"),
    pytest.param("target", signal.SIGSTOP, "did not answer within 5 s", marks=pytest.mark.slow),
    ("copy", signal.SIGINT, "interrupted")], ids=["killed", "stopped", "interrupted"])
def test_a_broken_copy_leaves_the_old_file(lo_host, workdir, device, victim, number, words):
    target = Target(lo_host, device, images=[make_slow_file(workdir, "huge.img")])
    kept = make_file(workdir, "kept", b"precious")
    timeout = 5 if number == signal.SIGSTOP else 60
    copy = lo_host.start(target.wrap(f"verbena iser copy --timeout {timeout} {target.url} kept"))
    wait_until(lambda: list(workdir.glob(".verbena-*")) or not copy.running, "the copy to begin")
    (copy if victim == "copy" else target.process).signal(number)
    assert re.search(words, copy.wait(status=-number if victim == "copy" else 1).stderr)
    assert kept.read_bytes() == b"precious" and not list(workdir.glob(".verbena-*"))


def test_a_failed_verb_or_completion_is_named(lo_host, workdir):
    target = Target(lo_host, "--wire", images=[make_slow_file(workdir, "a.img", 64 * MIB)])
    kept = make_file(workdir, "kept", b"precious")
    command = f"verbena iser copy --timeout 100 {target.url} kept"
    failed = lo_host.run(lo_host.rdma(command, "--fault fail=ibv_post_send:12"), status=1)
    assert "ibv_post_send failed" in failed.stderr and kept.read_bytes() == b"precious"
    # The target's RDMA Write fails, since no memory has this STag.
    assert talk(target, control(pdu(0x01, 0xc1, 1, 512, 1, cdb10(0x28, 0, 1)), 0x1234)) == [None]
    target.process.wait_for("completed with an error: remote access error")


def test_copies_are_identical_under_loss(two_hosts, workdir):
    data = noise(8 * MIB)
    target = Target(two_hosts[0], "--fault loss=2%,seed=1",
                    images=[make_file(workdir, "a.img", size=len(data))])
    copy = ["verbena", "iser", "copy", "--fault", "loss=2%,seed=2"]
    two_hosts[1].run([*copy, make_file(workdir, "source", data), target.url])
    two_hosts[1].run([*copy, target.url, "back"])
    assert target.image.read_bytes() == data == (workdir / "back").read_bytes()


def test_without_a_device_verbenas_is_used(lo_host, workdir):
    lo_host.need_namespace()
    make_file(workdir, "a.img", size=MIB)
    bare = not any(Path("/sys/class/infiniband").glob("*"))
    option = "" if bare else "--transport roce"
    server = lo_host.start(f"verbena iser serve a.img --iqn {IQN} {option}")
    server.wait_for(r"listening on 127.0.0.1:3260 \(iSER and iSCSI\)")
    client = lo_host.run(f"verbena iser info iser://localhost/{IQN}/0 {option}")
    for process in (server, client):
        assert process.stderr.count("Verbena's own is used") == bare
    assert not lo_host.run(f"verbena iser info iscsi://127.0.0.1/{IQN}/0").stderr
    assert "needs --transport roce" in lo_host.run(
        f"verbena iser info --transport iwarp iser://127.0.0.1:1/{IQN}/0", status=1).stderr


def test_the_initiator_follows_a_redirection(lo_host):
    target = Target(lo_host)
    with tcp_socket(lo_host) as listener:
        listener.bind((lo_host.address, 0))
        listener.listen()
        url = target.url.replace(str(target.port), str(listener.getsockname()[1]))
        client = lo_host.start(["verbena", "iser", "info", url])
        with Raw(listener.accept()[0]) as raw:
            assert raw.receive().keys["TargetName"] == IQN
            raw.send(pdu(0x23, 0, tail=bytes(4) + b"\1\1",
                         data=f"TargetAddress={target.portal},1\0".encode()))
            assert "VERBENA" in client.wait().stdout


@pytest.mark.parametrize("action, path", [("ls", ""), ("ls", IQN), ("info", f"{IQN}/0")])
def test_every_login_prefers_the_digest_that_the_url_asks_for(lo_host, action, path):
    with tcp_socket(lo_host) as listener:
        listener.bind((lo_host.address, 0))
        listener.listen()
        url = f"iscsi://{lo_host.address}:{listener.getsockname()[1]}/{path}?header_digest=crc32c"
        lo_host.start(["verbena", "iser", action, url])
        with Raw(listener.accept()[0]) as raw:
            raw.send(pdu(0x23, 0x81, raw.receive().itt, data=b"AuthMethod=None\0"))
            assert raw.receive().keys["HeaderDigest"].startswith("CRC32C")


def test_serve_says_whether_it_wants_chap_and_limits_its_sessions(lo_host):
    target = Target(lo_host)
    assert "1 LUN, no CHAP" in target.process.stderr
    script = ("import os, socket, sys\n"
              "login, held = bytes.fromhex(sys.argv[3]), []\n"
              "for _ in range(256):\n"
              "    held.append(socket.create_connection(tuple(sys.argv[1:3])))\n"
              "    held[-1].send(login[:9] + os.urandom(5) + login[14:] + bytes(-len(login) % 4))\n"
              "    assert held[-1].recv(999)\n"
              "assert not socket.create_connection(tuple(sys.argv[1:3])).recv(1)")
    lo_host.run(["/usr/bin/python3", "-c", script, lo_host.address, target.port, login_pdu().hex()])
    assert "more are refused" in target.process.stderr
    wait_until(lambda: not target.client("info", target.url, status=None).returncode, "a place")


@pytest.mark.parametrize("descriptors", [20, 1024])
def test_connections_that_never_log_in_keep_nobody_out(lo_host, descriptors):
    target = Target(lo_host, prefix=["prlimit", f"--nofile={descriptors}"])
    script = ("import signal, socket, sys; held = [socket.create_connection(tuple(sys.argv[1:])) "
              "for _ in range(260)]; print('held', flush=True); signal.pause()")
    lo_host.start(["/usr/bin/python3", "-c", script, lo_host.address, target.port]).wait_for("held")
    target.client("info", "--timeout", "20", target.url)


@pytest.mark.slow
def test_idle_peers_are_kept_only_while_they_live_and_have_logged_in(two_hosts, network, workdir):
    third = network.host()
    target = Target(two_hosts[0], "")
    # Each copy logs in, and then waits for a reader.
    for host, name in ((two_hosts[1], "alive"), (third, "gone")):
        os.mkfifo(workdir / name)
        (workdir / name).chmod(0o666)
        host.start(host.rdma(f"verbena iser copy {target.url} {name}"))
        target.process.wait_for(rf"at {host.address}:\d+: logged in")
    third.admin("ip link set eth0 down")
    with target.connect() as silent, target.connect() as discovery:
        discovery.login(SessionType="Discovery")
        assert silent.receive() is None and discovery.receive() is None
    target.process.wait_for(rf"at {third.address}:\d+: the connection was lost")
    assert two_hosts[1].run("cat alive").stdout_bytes == target.image.read_bytes()


def test_serial_numbers_are_those_of_the_first_release(lo_host, workdir):
    target = Target(lo_host, images=[make_file(workdir, name, size=MIB) for name in "ab"])
    for lun, serial in enumerate(["3f066a363c279600", "3f066a363c279601"]):
        text = target.client("info", f"{target.url[:-1]}{lun}").stdout
        assert re.search(r"serial: +(\S+)", text)[1] == serial
    with target.connect() as raw:
        raw.login()
        assert raw.execute(b"\x12\1\x83\0\xff", reads=255).data[8:16].hex() == "3f066a363c279600"


def test_ls_reads_a_piped_secret_once(lo_host):
    lo_host.need_namespace()
    make_file(lo_host.dir, "a.img", size=MIB)
    server = lo_host.start(
        f"verbena iser serve a.img --iqn {IQN} --transport roce --listen iser://127.0.0.1",
        env={"VERBENA_CHAP_USERNAME": "me", "VERBENA_CHAP_PASSWORD": "piped"})
    server.wait_for("listening on")
    for option in ("--chap-secret-file /dev/stdin", "--chap-secret-file=/dev/stdin"):
        command = f"echo piped | verbena iser ls 127.0.0.1 {option} --chap-user me --transport roce"
        assert "LUN 0" in lo_host.run(["sh", "-c", command]).stdout
