"""Child processes whose every wait has a limit."""

import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import IO, Callable, Mapping, Optional, Sequence, TypeVar

TIMEOUT = 120.0
T = TypeVar("T")


def wait_until(condition: Callable[[], Optional[T]], what: str, timeout: float = TIMEOUT) -> T:
    """Returns the first true value of `condition`, or fails the test."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def _is_stopped(pid: int) -> bool:
    """One thread takes the signal, and the others run on until it has had a CPU."""
    for stat in Path(f"/proc/{pid}/task").glob("*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if stat.read_bytes().rpartition(b")")[2].split()[0] not in b"TtZX":
                return False
    return True


def _contents(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)


class Process:
    """A process group. Its output goes to files, so it never blocks and can be read at any time."""

    def __init__(self, argv: Sequence[str], label: Sequence[str], env: Mapping[str, str],
                 stdin: Optional[bytes] = None) -> None:
        self.label = shlex.join(label)
        self.returncode: Optional[int] = None
        self._files = [tempfile.TemporaryFile("a+b") for _ in range(2)]
        with tempfile.TemporaryFile() as source:
            source.write(stdin or b"")
            source.seek(0)
            for file in (source, *self._files):
                os.fchmod(file.fileno(), 0o666)  # another user may reopen /dev/stdout
            self._child = subprocess.Popen(argv, env=env, stdin=source, stdout=self._files[0],
                                           stderr=self._files[1], start_new_session=True)
        self.pid = self._child.pid

    @property
    def stdout_bytes(self) -> bytes:
        return _contents(self._files[0])

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return _contents(self._files[1]).decode(errors="replace")

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    @property
    def running(self) -> bool:
        return not self._ends_within(0)

    def _ends_within(self, timeout: float) -> bool:
        """The child stays a zombie until `stop`, so that its id cannot pass to a stranger."""
        if self.returncode is not None:
            return True
        descriptor = os.pidfd_open(self.pid)
        watch = select.poll()
        watch.register(descriptor, select.POLLIN)
        ended = watch.poll(timeout * 1000)
        os.close(descriptor)
        if not ended:
            return False
        info = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert info
        self.returncode = info.si_status if info.si_code == os.CLD_EXITED else -info.si_status
        return True

    def wait(self, timeout: float = TIMEOUT, status: Optional[int] = 0) -> "Process":
        """Waits for the end, and checks the exit status unless `status` is None."""
        if not self._ends_within(timeout):
            self.stop()
            raise AssertionError(f"still running after {timeout:g} s: {self}")
        if status is not None and self.returncode != status:
            raise AssertionError(f"expected exit status {status}: {self}")
        return self

    def wait_for(self, pattern: str, timeout: float = TIMEOUT) -> "re.Match[str]":
        """Waits until stdout or stderr matches. C programs may need `stdbuf -oL` for stdout."""
        def match() -> Optional["re.Match[str]"]:
            running = self.running
            found = re.search(pattern, self.output, re.MULTILINE)
            if not found and not running:
                raise AssertionError(f"ended without printing {pattern!r}: {self}")
            return found
        return wait_until(match, f"{pattern!r} from {self.label}", timeout)

    def signal(self, number: int) -> None:
        """Signals the process itself, and none of its children. Waits for SIGSTOP's effect."""
        if self._child.returncode is None:
            os.kill(self.pid, number)
            if number == signal.SIGSTOP:
                wait_until(lambda: _is_stopped(self.pid), f"{self.label} to stop")

    def stop(self) -> None:
        """Kills the whole group, if anything is left of it."""
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.returncode = self._child.wait()

    def __del__(self) -> None:
        for file in self._files:
            file.close()

    def __repr__(self) -> str:
        state = "running" if self.running else f"exit status {self.returncode}"
        return f"$ {self.label}  [{state}]\n{self.stdout[-6000:]}{self.stderr[-6000:]}"
