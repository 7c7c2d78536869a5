"""What an installation must be able to do, however it was made."""

import os
import subprocess
from pathlib import Path

from harness import need
from harness.needs import PATH

LIBRARIES = ("verbena-wire", "verbena-iser")

# It is both C and C++, and calls into both libraries.
USER_PROGRAM = """
#include <stdio.h>
#include <verbena/iser.h>
#include <verbena/wire.h>

int main(void)
{
    struct verbena_iser_session *session = verbena_iser_session_new();

    printf("%s %d\\n", verbena_opcodes[4].name, verbena_iser_login(session, "nonsense"));
    verbena_iser_session_free(session);
    return 0;
}
"""
USER_OUTPUT = "RC_SEND_ONLY -22\n"


def run(*argv, cwd=None, env=None, timeout=3600):
    """Runs a build tool, free of the make and the CMake settings that started the tests."""
    base = {name: value for name, value in os.environ.items()
            if not name.startswith(("MAKE", "CMAKE_", "PYTEST_", "VERBENA_", "DESTDIR"))}
    done = subprocess.run(list(map(str, argv)), cwd=cwd, env={**base, "PATH": PATH, **(env or {})},
                          stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, umask=0o22,
                          stderr=subprocess.STDOUT, errors="replace", timeout=timeout)
    assert done.returncode == 0, f"{argv}:\n{done.stdout[-12000:]}"
    return done.stdout


def check_demo(host, prefix: Path):
    """As an ordinary user, with no path to the libraries of the build."""
    demo = host.run(["env", "-u", "LD_LIBRARY_PATH", prefix / "bin/verbena", "demo"])
    assert "RC_WRITE" in demo.stdout


def check_pkg_config(prefix: Path, directory: Path, compiler: str, suffix: str):
    need(compiler, "pkg-config")
    source = directory / f"user.{suffix}"
    source.write_text(USER_PROGRAM)
    flags = run("pkg-config", "--cflags", "--libs", *LIBRARIES,
                env={"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")})
    run(compiler, "-Wall", "-Wextra", "-Werror", source, "-o", directory / "user", *flags.split())
    assert run(directory / "user") == USER_OUTPUT
