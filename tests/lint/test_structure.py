"""The checks of .ci/lint on includes and statics, tried on small trees that break their rules."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import need

CI = Path(__file__).parents[2] / ".ci"
TREE = {
    "include/verbena/wire.h": "",
    "src/wire/CMakeLists.txt": "verbena_folder(wire SOURCES a.c)",
    "src/common/util/CMakeLists.txt": "verbena_folder(util SOURCES a.c)",
    "src/device/engine/CMakeLists.txt": "verbena_folder(engine SOURCES a.c) # USES verbs",
    "src/device/verbs/CMakeLists.txt": "verbena_folder(verbs SOURCES a.c\n USES engine wire)",
    "src/device/roce/CMakeLists.txt": "verbena_folder(roce SOURCES a.c USES verbs)",
    **{f"src/{folder}/a.h": "" for folder in [
        "cli", "inspect", "monitor", "wire", "common/util", "device/engine", "device/verbs",
        "device/roce/ring", "device/roce/udp"]},
}


def check(script, root, files, *options):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, CI / script, root, *options], capture_output=True,
                          text=True)


@pytest.mark.parametrize("file, header, objection", [
    ("src/cli/b.c", '"device/verbs/a.h"', None),
    ("src/monitor/b.c", '"inspect/a.h"', None),
    ("src/device/verbs/b.c", "<verbena/wire.h>", None),
    ("src/device/engine/b.c", '"common/util/a.h"', None),
    ("src/inspect/b.c", '"monitor/a.h"', "inspect may not use monitor"),
    ("src/inspect/b.c", '"../cli/a.h"', "inspect may not use cli"),
    ("src/wire/b.h", "<common/util/a.h>", "wire may not use common"),
    ("include/verbena/wire/b.h", '"common/util/a.h"', "wire may not use common"),
    ("src/device/engine/b.c", '"device/verbs/a.h"', "device/verbs is not among the USES"),
    ("src/device/engine/b.c", "<verbena/wire.h>", "wire is not among the USES"),
    ("src/device/roce/b.c", '"device/engine/a.h"', "device/engine is not among the USES"),
    ("src/device/roce/udp/b.c", '"device/roce/ring/a.h"', "device/roce/udp may not use"),
])
def test_an_include_is_held_to_its_folders_rules(tmp_path, file, header, objection):
    run = check("includes.py", tmp_path, {**TREE, file: f"\n#include {header}\n"})
    assert run.returncode == bool(objection), run.stderr
    assert run.stderr.startswith(f"{file}:2: {objection}" if objection else "")


def test_a_ninth_folder_is_refused(tmp_path):
    more = {f"src/{folder}/a.h": "" for folder in ["storage", "watch"]}
    assert check("includes.py", tmp_path, {**TREE, **more}).returncode == 0
    assert "src has 9 folders" in check("includes.py", tmp_path, {"src/more/a.h": ""}).stderr


@pytest.mark.parametrize("flags", ["", "-flto -ffat-lto-objects"], ids=["plain", "lto"])
def test_only_the_writable_statics_of_linked_objects_count(tmp_path, flags):
    need("gcc", "objdump")
    sources = {
        "verbena-preload": "int next(void); int data = 1; int (*const table[])(void) = {next};",
        "vb_used": "__thread int own; int next(void) { static int calls; return ++calls; }",
        "vb_unused": "int spare;",
    }
    entries = []
    for target, text in sources.items():
        folder = tmp_path / f"src/device/CMakeFiles/{target}.dir"
        folder.mkdir(parents=True)
        (folder / "a.c").write_text(text)
        entries.append({"directory": str(folder), "file": str(folder / "a.c"),
                        "command": f"gcc -O2 -fPIC {flags} -o a.o -c a.c"})
        subprocess.run(entries[-1]["command"].split(), cwd=folder, check=True)
    run = check("statics.py", tmp_path, {"compile_commands.json": json.dumps(entries)},
                "--list", "--limit=3")
    assert run.returncode == 0 and "has 3 " in run.stdout and "calls.0 own\n" in run.stdout
    assert check("statics.py", tmp_path, {}, "--limit=2").returncode == 1
