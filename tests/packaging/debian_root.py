"""A fresh Debian 12, made by debootstrap from this machine's mirror, to run commands in."""

import os
import shlex
import shutil
from pathlib import Path

from harness import ROOT, need, need_root
from installed import run

RELEASE = "bookworm"

# Unlike chroot, pivot_root lets the tests inside make and enter namespaces of their own.
ENTER = """
root=$1; shift
mount --bind "$root" "$root"; cd "$root"
mount -t proc proc proc; mount -t sysfs sysfs sys
mount -t tmpfs tmpfs dev/shm; mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
pivot_root . mnt; umount -l mnt
exec env -i HOME=/root PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive sh -ec "$1"
"""


def bootstrap(scratch: Path) -> Path:
    """VERBENA_TEST_DEBIAN names a directory in which the untouched root is kept between runs."""
    need_root("debootstrap")
    need("debootstrap", "apt-get")
    path = Path(os.environ.get("VERBENA_TEST_DEBIAN", scratch / "debian"))
    if not (path / "etc/debian_version").exists():
        mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian",
                      "Label: Debian")
        run("debootstrap", "--variant=minbase", RELEASE, path, *mirrors.split()[:1])
    return path


class Root:
    """A copy of the untouched root. Whatever a command starts in it ends with the command."""

    def __init__(self, untouched: Path, path: Path):
        self.path = path
        run("cp", "-a", untouched, path)
        for name in "hosts", "resolv.conf":
            shutil.copy(f"/etc/{name}", path / "etc")

    def online(self, script: str) -> str:
        """With the machine's network, for apt."""
        return self._enter([], script)

    def offline(self, script: str) -> str:
        """With loopback alone."""
        return self._enter(["--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"], script)

    def _enter(self, more: list[str], script: str) -> str:
        return run("unshare", "--mount", "--pid", "--kill-child", *more, "sh", "-ec", ENTER, "sh",
                   self.path, script, timeout=4 * 3600)

    def install(self, packages: str) -> None:
        self.online(f"apt-get -qq update; apt-get -qq install --no-install-recommends {packages}")

    def clone(self) -> None:
        """Puts the last commit at /verbena."""
        self.install("git make")
        run("git", "clone", "--quiet", ROOT.as_uri(), self.path / "verbena")

    def download(self, tiers: str) -> None:
        """Fetches what those tiers of packages/ name, and installs none of it."""
        program = shlex.quote(f"$1 ~ /^({tiers})$/ {{ print $2 }}")
        self.install(f"--download-only $(awk {program} /verbena/packages/*.txt)")
