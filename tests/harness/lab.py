"""The lab of tests/lab: QEMU guests with the kernel's rxe or siw, and our host beside them."""

import itertools
import os
from pathlib import Path
from typing import Mapping, Optional

from .build import ROOT
from .host import Command, Host, Machine, Network, words
from .namespaces import Namespace
from .needs import PATH, need_root
from .process import Process

SCRIPT = str(ROOT / "tests/lab/lab")


class Guest(Machine):
    """Commands run as root, with stderr merged into stdout, and see our files read-only."""

    _jobs = itertools.count()

    def __init__(self, env: Mapping[str, str], number: int) -> None:
        super().__init__()
        self._env = env
        self._number = number
        self._pid_files: dict[Process, str] = {}
        self.address, self.address6 = f"10.77.0.{number}", f"fd77::{number}"

    def _spawn(self, argv: list[str], label: list[str]) -> Process:
        return Process(["env", "-C", "/", SCRIPT, "guest", str(self._number), *argv],
                       ["guest:", *label], self._env)

    def start(self, command: Command, *, env: Optional[Mapping[str, str]] = None,
              root: bool = True, stdin: Optional[bytes] = None) -> Process:
        if stdin:
            raise ValueError("a guest's commands have no input")
        argv = words(command)
        if env:
            argv = ["env", *(f"{name}={value}" for name, value in env.items()), *argv]
        pid_file = f"/run/job{next(self._jobs)}"
        # The parent is the lab's `timeout`, which leads the command's process group.
        process = self._spawn(["sh", "-c", f'echo $PPID >{pid_file}; exec "$@"', "sh", *argv], argv)
        self._pid_files[process] = pid_file
        self.processes.append(process)
        return process

    def rdma(self, command: Command, options: Command = ()) -> list[str]:
        return words(command)

    def _socket_table(self, protocol: str) -> str:
        argv = ["cat", f"/proc/net/{protocol}", f"/proc/net/{protocol}6"]
        process = self._spawn(argv, argv).wait()
        process.stop()
        return process.stdout

    def stop_processes(self) -> None:
        kills = [f"kill -KILL -$(cat {path})" for process, path in self._pid_files.items()
                 if process.running or process.returncode == -9]
        if kills:
            self._spawn(["sh", "-c", "; ".join(kills)], kills).wait(status=None).stop()
        self._pid_files.clear()
        super().stop_processes()


class Lab:
    """One guest, and `host` at 10.77.0.254 and fd77::254 on `br0`. Both can write to `share`."""

    host: Host

    def __init__(self, driver: str, cpus: int = 1) -> None:
        need_root("the lab")
        self.driver = driver
        self.name = f"verbena-{driver}-{os.getpid()}"
        self._env = {"LAB_CPUS": str(cpus), **os.environ, "PATH": PATH, "LAB_NAME": self.name}
        self.guest = Guest(self._env, 1)
        try:
            self._script("up", driver, "1")
        except BaseException:
            self.close()
            raise
        self.share = Path(self._script("share").strip())
        self.share.chmod(0o777)

    def _script(self, *arguments: str) -> str:
        argv = [SCRIPT, *arguments]
        process = Process(argv, argv, self._env)
        try:
            return process.wait(timeout=900).stdout
        finally:
            process.stop()

    def join(self, network: Network) -> "Lab":
        """Makes `host` anew, as one of the network's."""
        self.host = network.add(Namespace(self.name))
        self.host.address, self.host.address6 = "10.77.0.254", "fd77::254"
        self.host.interface = "br0"
        return self

    def close(self) -> None:
        self.guest.stop_processes()
        self._script("down")
