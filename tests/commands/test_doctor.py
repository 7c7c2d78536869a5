"""verbena doctor."""

import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import need, need_root


def doctor(host, *arguments, status=0):
    """The findings, as {subject: (verdict, text with the remedy)}."""
    command = host.rdma([], [])
    run = host.run([command[0], "doctor", *command[2:-1], *arguments], status=status)
    assert run.stderr == ""
    rows = re.findall(r"^(ok|warning|PROBLEM) +(\w+) +(.*(?:\n +remedy: .*)?)", run.stdout, re.M)
    assert all(("remedy: " in text) == (verdict != "ok") for verdict, _, text in rows)
    return {subject: (verdict, text) for verdict, subject, text in rows}


def compiled(workdir, source, *flags):
    subprocess.run(["cc", "-xc", "-", "-o", workdir / "program", *flags], input=source, text=True,
                   check=True, umask=0o022)
    return "./program"


def test_a_sound_host_and_program(lo_host):
    need("ibv_devinfo")
    found = doctor(lo_host, "ibv_devinfo", "-v")
    assert {found[subject][0] for subject in ("library", "device", "port", "program")} == {"ok"}
    assert "127.0.0.1 on lo" in found["address"][1] and "calls libibverbs" in found["program"][1]


def test_buffers_are_judged_by_the_kernels_limits(lo_host):
    limits = [Path(f"/proc/sys/net/core/{way}mem_max") for way in "rw"]
    small = min(int(path.read_text()) for path in limits) < 4 << 20
    verdict, text = doctor(lo_host)["buffers"]
    assert (verdict, "net.core.rmem_max" in text) == (("warning", True) if small else ("ok", False))


def test_batching_that_is_off(lo_host):
    assert doctor(lo_host, "--no-batching")["batching"][0] == "warning"


def test_a_taken_port_and_who_holds_it(veth_host):
    holder = veth_host.start(["/usr/bin/python3", "-c", "import socket, time\n"
                              "s = socket.socket(type=socket.SOCK_DGRAM)\n"
                              "s.bind(('', 4791)); time.sleep(200)"])
    veth_host.wait_port(4791, holder, "udp")
    verdict, text = doctor(veth_host, status=1)["port"]
    assert verdict == "PROBLEM" and f"python3 (pid {holder.pid}," in text and "--address" in text
    assert "port" not in doctor(veth_host, "--transport", "iwarp")


def test_a_firewall_that_drops_roce(veth_host):
    need("nft")
    veth_host.admin("nft 'add table inet wall; add chain inet wall in { type filter hook input "
                    "priority 0; }; add rule inet wall in udp dport 4791 drop'")
    assert doctor(veth_host, status=1)["connect"][0] == "PROBLEM"


def test_loopback_that_is_down(veth_host):
    veth_host.admin("ip link set eth0 down; ip link set lo down")
    assert "ip link set lo up" in doctor(veth_host, status=1)["address"][1]


def test_a_static_program_also_behind_a_script(lo_host, workdir):
    program = compiled(workdir, "int main(void) { return 0; }", "-static")
    (workdir / "script").write_text(f"#!/usr/bin/env -S A=1 {program}\n")
    (workdir / "script").chmod(0o755)
    for name in program, "./script":
        assert "statically linked" in doctor(lo_host, name, status=1)["program"][1]


def test_libibverbs_linked_into_a_dynamic_program(lo_host, workdir):
    source = "#include <infiniband/verbs.h>\nint main(void) { return !ibv_get_device_list(0); }"
    program = compiled(workdir, source, "-l:libibverbs.a", "-lnl-route-3", "-lnl-3")
    assert "has libibverbs linked into it" in doctor(lo_host, program, status=1)["program"][1]


def test_a_verb_that_we_do_not_know(lo_host, workdir):
    source = "__attribute__((weak)) int ibv_teleport(void);\n" \
             "int main(void) { return ibv_teleport ? ibv_teleport() : 0; }"
    verdict, text = doctor(lo_host, compiled(workdir, source, "-fPIC"))["program"]
    assert verdict == "warning" and "ibv_teleport" in text


@pytest.mark.ci
@pytest.mark.parametrize("mode", [0o4755, 0o4711], ids=["readable", "unreadable"])
def test_a_set_uid_program(lo_host, workdir, mode):
    need_root("a file of another user")
    program = Path(shutil.copy("/bin/true", workdir))
    shutil.chown(program, user=1)
    program.chmod(mode)
    assert "set-uid" in doctor(lo_host, program, status=1)["program"][1]


def test_a_script_with_dos_line_ends_and_a_missing_program(lo_host, workdir):
    (workdir / "script").write_bytes(b"#!/bin/sh\r\n")
    (workdir / "script").chmod(0o755)
    assert "Unix line ends" in doctor(lo_host, "./script", status=1)["program"][1]
    assert "\\x1b[2J is not found" in doctor(lo_host, "\x1b[2J", status=1)["program"][1]


def test_a_damaged_program_gets_a_verdict(lo_host, workdir):
    whole, draw = Path("/bin/true").read_bytes(), random.Random(1)
    for size in 0, 3, 63, 100, 1000, *[len(whole)] * 10:
        damaged = bytearray(whole[:size])
        for _ in range(20 if size == len(whole) else 0):
            damaged[draw.choice([draw.randrange(32, 200), -draw.randrange(1, 2000)])] = 0xff
        (workdir / "damaged").write_bytes(damaged)
        (workdir / "damaged").chmod(0o755)
        assert "program" in doctor(lo_host, "--transport=iwarp", "./damaged", status=None)
