"""The live view, in tmux."""

import pytest

from harness import need, wait_until
from harness.sysfs import mlx5_tree
from made_up_cluster import port, write_port
from monitor_helpers import Exporter, hold_qps, output


class Terminal:
    def __init__(self, host, command):
        need("tmux")
        self.host = host
        host.run(["tmux", "-u", "-S", "tmux.socket", "new-session", "-d", "-x", 80, "-y", 24,
                  f"timeout --foreground 300 {command}; echo status $?; sleep 60"],
                 env={"SHELL": "/bin/sh"})

    def tmux(self, *words):
        return output(self.host, ["tmux", "-u", "-S", "tmux.socket", *words])

    def shows(self, *texts, without="\0"):
        def look():
            screen = self.tmux("capture-pane", "-p")
            return all(text in screen for text in texts) and without not in screen and screen
        return wait_until(look, f"{texts} on the screen")

    def press(self, *keys):
        self.tmux("send-keys", *keys)
        return self


@pytest.mark.ci
def test_from_cluster_to_host_to_process_to_qp(veth_host, build, workdir):
    process = hold_qps(veth_host, build, 3)
    tree = mlx5_tree(workdir / "sys", 2)
    alpha = Exporter(veth_host, "--host-name", "alpha", "--details", "--sysfs", tree)
    beta = Exporter(veth_host, "--host-name", "beta")
    terminal = Terminal(veth_host,
                        f"verbena top -i 0.2 --exporter {alpha.instance} {beta.instance}")
    screen = terminal.shows("alpha", "beta", "TX b/s", "STATUS", "q quit")
    assert screen.index("alpha") < screen.index("beta")
    terminal.press("r", "Down").shows("2/2")
    terminal.press("Enter").shows("top alpha", "mlx5_1/1", "verbena0/1", without="NETDEV")
    terminal.tmux("resize-window", "-x", 130, "-y", 30)
    terminal.shows("NETDEV", "eth1")
    terminal.press("/", "VERB", "Enter").shows("verbena0/1", without="mlx5_1")
    terminal.press("Enter").shows("hold_qps", str(process.pid), without="NETDEV")
    terminal.press("Enter").shows("RESET", "1/3")
    terminal.press("2").shows("beta")
    terminal.press("/", "beta", "Enter").shows("1/1")
    terminal.press("Enter").shows("top beta", "the exporter lacks --details")
    beta.process.stop()
    terminal.press("2").shows("beta", "DOWN: Connection refused")
    terminal.press("q").shows("status 0")


@pytest.mark.ci
def test_from_a_remote_job_to_its_traced_qps(veth_host, build, workdir):
    for job, peer in (4242, "10.0.0.2"), (77, "10.0.0.3"):
        veth_host.start([build.program("count_as_layer"), "mlx5_0", f"qp:{job}:{peer}",
                         f"cgroup:/slurm/uid_1/job_{job}", f"hold:{job}"]).wait_for("ready")
    exporter = Exporter(veth_host, "--host-name", "alpha", "--details", "--sysfs",
                        mlx5_tree(workdir / "sys", 1))
    terminal = Terminal(veth_host, f"verbena top -i 0.2 --exporter {exporter.instance}")
    terminal.shows("8 Jobs", "10.0.0.2", "3 us", "trace")
    terminal.press("Enter").shows("top alpha")
    terminal.press("8", "/", "4242", "Enter").shows("PROCESSES", "1/1")
    terminal.press("Enter").shows("count_as_layer", "OPS/s", "1/1")
    terminal.press("Enter").shows("10.0.0.2", "0x001092", without="10.0.0.3")


def test_a_long_reason_is_shown_whole(lo_host, workdir):
    odd = {"gbps": 100, "mtu": 1500, "speed": 2.5, "lanes": 4}
    instances = []
    for name, changes in ("alpha", odd), ("beta", {}):
        write_port(workdir / name, 0, port(**changes), 0)
        instances.append(Exporter(lo_host, "--host-name", name, "--sysfs", workdir / name).instance)
    terminal = Terminal(lo_host, f"verbena top -i 0.2 --exporter {' '.join(instances)}")
    terminal.shows("alpha", "beta")
    terminal.tmux("resize-window", "-x", 50, "-y", 24)
    terminal.press("1").shows("narrow PCIe link", "1500)")
