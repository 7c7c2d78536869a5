"""verbena cluster and verbena on: the hosts, their network, and their end."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from harness import need, wait_until
from harness.cluster import in_cluster, need_cluster, start_cluster


def one_line(process):
    assert process.stdout == "" and process.stderr.startswith("verbena: "), process
    assert process.stderr.count("\n") == 1, process
    return process.stderr


def members(namespace):
    """The live processes of a PID namespace."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(entry / "ns/pid") == namespace and os.readlink(entry / "exe"):
                found.append(int(entry.name))
    return found


def test_hosts_have_their_own_identity_and_the_users(lo_host):
    who = lo_host.run("sh -c 'id -u; id -g; pwd'").stdout.split()
    run = in_cluster(lo_host, """
        touch /dev/shm/mark
        for host in host1 host2 host3; do
            on $host sh -c 'echo $(id -u; id -g; pwd; hostname; cat /proc/sys/kernel/random/boot_id
                                   readlink /proc/self/ns/ipc; ls /sys/class/net
                                   getent hosts host3 host2-eth1 | cut -d" " -f1; ls /dev/shm)'
        done""", "--hosts 3 --rails 2")
    rows = [line.split() for line in run.stdout.splitlines()]
    assert [row[:4] for row in rows] == [[*who, f"host{n}"] for n in (1, 2, 3)]
    assert len({word for row in rows for word in row[4:6]}) == 6
    common = ["eth0", "eth1", "lo", "10.0.0.3", "10.0.1.2"]
    assert [row[6:] for row in rows] == [[*common, "mark"], common, common]


DATAGRAMS = """
import os, socket, subprocess, sys
def udp(address):
    made = socket.socket(type=socket.SOCK_DGRAM)
    made.bind(address)
    return made
if len(sys.argv) > 1:
    for source, target, text in (("0.1", "1.2", b"across"), ("1.1", "0.2", b"across"),
                                 ("1.1", "1.2", bytes(8972))):
        sender = udp(("10.0." + source, 0))
        sender.setsockopt(socket.IPPROTO_IP, 10, 2)  # IP_MTU_DISCOVER: never fragment
        sender.sendto(text, ("10.0." + target, 7000))
else:
    receiver = udp(("", 7000))
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # which keeps the datagrams in order
    subprocess.run(["verbena", "on", "host1", sys.executable, __file__, "send"], check=True)
    print(len(receiver.recv(9000)))
"""


def test_rails_carry_jumbo_frames_and_do_not_connect(lo_host, workdir):
    (workdir / "datagrams.py").write_text(DATAGRAMS)
    assert in_cluster(lo_host, "on host2 python3 datagrams.py", "--rails 2").stdout == "8972\n"


def test_there_is_no_way_out_and_the_user_manages_the_network(veth_host):
    run = in_cluster(veth_host, f"""
        ip route get {veth_host.address} 2>&1 || true
        on host2 ip link set eth0 down
        on host2 cat /sys/class/net/eth0/operstate""")
    assert "unreachable" in run.stdout and run.stdout.endswith("down\n")


def test_the_largest_cluster_needs_no_learnt_neighbours(lo_host):
    run = in_cluster(lo_host, "on host128 ip -4 neighbour", "--hosts 128")
    assert run.stdout.count("PERMANENT") == 127


def test_status_input_and_signals_are_the_commands(lo_host):
    need_cluster(lo_host)
    command = ["verbena", "cluster", "verbena", "on", "host2"]
    assert lo_host.run([*command, "cat; exit 7"], stdin=b"in", status=7).stdout == "in"
    lo_host.run([*command, "kill -USR1 $$"], status=-signal.SIGUSR1)
    run = lo_host.start([*command, "trap 'exit 9' TERM; echo ready; sleep 100 & wait"])
    run.wait_for("ready")
    run.signal(signal.SIGTERM)
    run.wait(status=9)
    assert "not found" in one_line(lo_host.run("verbena cluster no-such-program", status=127))


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_command(lo_host, workdir, end):
    run = start_cluster(lo_host, """
        on host2 setsid -f sh -c 'trap "" TERM; touch stubborn; sleep 100'
        on host2 setsid -f sh -c 'trap "touch told; exit" TERM; touch polite; sleep 100 & wait'
        await test -e stubborn -a -e polite
        readlink /proc/self/ns/pid
        exec sleep 100""")
    namespace = run.wait_for(r"pid:\[\d+\]")[0]
    # An open namespace keeps its number from passing to another.
    with open(f"/proc/{members(namespace)[0]}/ns/pid"):
        assert len(members(namespace)) >= 4
        run.signal(end)
        run.wait(status=-end)
        if end == signal.SIGKILL:
            wait_until(lambda: not members(namespace), "the cluster's end", 30)
        assert not members(namespace)
    assert (workdir / "told").exists() == (end == signal.SIGTERM)


def test_on_takes_words_unchanged_and_command_lines_as_ssh_does(lo_host, workdir):
    (workdir / "my echo").symlink_to("/bin/echo")
    run = in_cluster(lo_host, r"""
        on host2 printf '<%s>' 'a b' '"c"' '$HOME' '' -n '|'; echo
        on host2 './my echo' '$d'
        on host2 'hostname | tr a-z A-Z'
        on -x -o BatchMode=yes -p 22 me@host2 -q '"/bin/echo"' '"e  f"' '$(hostname)'
        verbena-on 10.0.0.2 echo g '|' tr g h
        echo lost | on -n HOST2 cat
        mkdir below; cd below; A=1 on host2 on_=1 'sh -c "echo \$A \${PWD##*/}"'
        on host2 verbena on localhost hostname
        env -i "$(command -v verbena)" on host2 printenv VERBENA_STRICT
        on host2 cd /proc '&&' pwd
        on host2 exit 3 || echo $?
        on host2 -- 'echo i' 2>/dev/null || echo $?""", "--strict")
    assert run.stdout.splitlines() == ['<a b><"c"><$HOME><><-n><|>', "$d", "HOST2", "e  f host2",
                                       "h", "1 below", "host2", "1", "/proc", "3", "127"]


@pytest.mark.parametrize("command, status, text", [
    ("cluster --hosts 0 true", 2, "from 1 to 128"),
    ("cluster --hosts 129 true", 2, "from 1 to 128"),
    ("cluster --hosts 2x true", 2, "from 1 to 128"),
    ("cluster --hosts= true", 2, "from 1 to 128"),
    ("cluster --rails -1 true", 2, "from 1 to 8"),
    ("cluster --hosts 4", 2, "name a command"),
    ("cluster --address 127.0.0.2 true", 2, "each have their own"),
    ("cluster --device numa=0 --device address=10.0.1.1 true", 2, "each have their own"),
    ("cluster --capture /dev/shm/a.pcap true", 1, "--capture is in /dev/shm"),
    ("on", 2, "name a host"),
    ("on host2", 2, "name a program"),
    ("on -L 1:a:2 host2 true", 2, "unknown option -L"),
    ("on host2 true", 1, "only inside a cluster"),
])
def test_wrong_usage(lo_host, command, status, text):
    assert text in one_line(lo_host.run(f"verbena {command}", status=status))


@pytest.mark.parametrize("script, text", [
    ("on host3 true", "unknown host 'host3': this cluster has host1 to host2"),
    ("on 10.0.0.3 true", "unknown host"),
    ("verbena cluster true", "do not nest"),
])
def test_mistakes_inside(lo_host, script, text):
    assert text in one_line(in_cluster(lo_host, script, status=1))


@pytest.mark.parametrize("make", ["mkdir", "mkdir elsewhere; ln -s $PWD/elsewhere"])
def test_a_folder_that_any_user_can_make_is_no_cluster(lo_host, make):
    """The /dev/shm is the test's own."""
    need_cluster(lo_host)
    script = f"""
        mount -t tmpfs tmpfs /dev/shm
        {make} /dev/shm/.verbena-cluster
        ln -s 1 /dev/shm/.verbena-cluster/net-$(stat -Lc %i /proc/self/ns/net)
        verbena on localhost true"""
    run = lo_host.run(["unshare", "-Urm", "sh", "-ec", script], status=1)
    assert "only inside a cluster" in one_line(run)


def test_where_user_namespaces_are_denied(lo_host):
    """The limit is that of a user namespace made here, and binds only what is inside it."""
    need("unshare")
    need_cluster(lo_host)
    script = "echo 0 > /proc/sys/user/max_user_namespaces && verbena cluster true"
    line = one_line(lo_host.run(["unshare", "--map-root-user", "sh", "-c", script], status=1))
    assert "user namespaces" in line and "--address" in line
