"""The build under test, copied to where every user can read it."""

import os
import shutil
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def open_directory(mode: int = 0o777) -> Path:
    """Makes a temporary directory that the unprivileged user can reach. The caller removes it."""
    path = Path(tempfile.mkdtemp(prefix="verbena-test-", dir="/tmp"))
    path.chmod(mode)
    return path


class Build:
    """`tree` is the build tree ($VERBENA_TEST_BUILD, or build/); `dir` is the readable copy."""

    def __init__(self) -> None:
        self.tree = Path(os.environ.get("VERBENA_TEST_BUILD", ROOT / "build")).resolve()
        if not (self.tree / "bin/verbena").exists():
            raise FileNotFoundError(f"{self.tree} holds no build: run make first")
        self.dir = open_directory(0o755)
        self.verbena = self.dir / "bin/verbena"
        for name in ("bin", "lib", "programs", "examples"):
            if (self.tree / name).is_dir():
                shutil.copytree(self.tree / name, self.dir / name, symlinks=True,
                                ignore=shutil.ignore_patterns("CMakeFiles", "*.a"))
        for path in self.dir.rglob("*"):
            if not path.is_symlink():
                path.chmod(0o755)

    def program(self, name: str) -> Path:
        """The path of a program that CMake built with `verbena_test_program`."""
        path = self.dir / "programs" / name
        if not path.exists():
            raise FileNotFoundError(f"{self.tree}/programs/{name} is not built")
        return path

    def close(self) -> None:
        shutil.rmtree(self.dir, ignore_errors=True)
