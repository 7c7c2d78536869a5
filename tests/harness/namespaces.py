"""Network namespaces, made as root or inside an unprivileged user namespace."""

import contextlib
import functools
import os
import signal
import subprocess
from pathlib import Path
from typing import Optional, Sequence

from .needs import PATH, Unavailable


class Holder:
    """A process that keeps namespaces alive. It ends with its input, and so with the tests."""

    def __init__(self, prefix: Sequence[str], setup: str = ":") -> None:
        self._child = subprocess.Popen([*prefix, "sh", "-c", f"{setup}; echo; exec cat"],
                                       stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                                       stderr=subprocess.PIPE, env={"PATH": PATH}, cwd="/",
                                       start_new_session=True)
        self.pid = self._child.pid
        assert self._child.stdout
        if not self._child.stdout.readline():
            reason = self._child.communicate()[1].decode().strip()
            raise Unavailable(f"needs a network namespace ({reason})")

    def close(self) -> None:
        self._child.communicate(timeout=60)


@functools.cache
def _user_namespace() -> Optional[Holder]:
    """All hosts share one, so that a veth can join any two of them."""
    return Holder(["unshare", "--map-root-user"]) if os.geteuid() else None


def _enter_user_namespace() -> list[str]:
    holder = _user_namespace()
    return [f"--user=/proc/{holder.pid}/ns/user", "--preserve-credentials"] if holder else []


class Namespace(Holder):
    """A new network namespace, or the one that `ip netns` knows as `name`, with its own /sys."""

    def __init__(self, name: Optional[str] = None) -> None:
        if os.environ.get("VERBENA_TEST_NO_NAMESPACES"):
            raise Unavailable("needs a network namespace (VERBENA_TEST_NO_NAMESPACES is set)")
        if name:
            super().__init__(["ip", "netns", "exec", name])
        else:
            super().__init__(["nsenter", *_enter_user_namespace(), "unshare", "--net", "--mount"],
                             "mount -t sysfs sysfs /sys; ip link set lo up || exit")
        self.enter = ["nsenter", *_enter_user_namespace(), "-t", str(self.pid), "--net", "--mount"]

    def pids(self) -> list[int]:
        """The processes that were started in here, daemons included."""
        own = os.readlink(f"/proc/{self.pid}/ns/mnt")
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(entry / "ns/mnt") == own and int(entry.name) != self.pid:
                    found.append(int(entry.name))
        return found

    def close(self) -> None:
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        super().close()
