"""What a test needs from the machine. A lack is a visible skip, and a failure in CI."""

import importlib
import os
import shutil
import unittest
from pathlib import Path
from types import ModuleType

from .build import ROOT

PATH = os.environ.get("PATH", "/usr/bin:/bin") + ":/usr/sbin:/sbin"


class Unavailable(unittest.SkipTest):
    """This machine lacks something. pytest reports it as a skip."""


def need(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program, path=PATH):
            raise Unavailable(f"needs the program {program}")


def need_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Unavailable(f"needs the Python module {name}") from None


def need_root(purpose: str) -> None:
    if os.geteuid() != 0:
        raise Unavailable(f"needs root, for {purpose}")


def shared(name: str) -> Path:
    """A path in the reference data that is kept outside the repository."""
    path = Path(os.environ.get("VERBENA_TEST_SHARED", ROOT.parent / "shared")) / name
    if not path.exists():
        raise Unavailable(f"needs the reference data in ../shared/{Path(name).parts[0]}")
    return path
