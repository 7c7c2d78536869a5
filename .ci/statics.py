"""Counts the writable statics of the objects that libverbena-preload.so links.

It reads the objects and not the library, in which link-time optimisation merges and drops symbols.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

# The objects of the library itself, and those of the archives that it can draw on.
OWN = re.compile(r"/CMakeFiles/verbena-preload\.dir/")
ARCHIVED = re.compile(r"/src/(common|device|wire)/(.*/)?CMakeFiles/vb_\w+\.dir/")

SYMBOL = re.compile(r"^\w+ (?P<flags>.{7}) (?P<section>\S+)\t(?P<size>\w+) (?:\.\w+ )?(?P<name>.+)",
                    re.M)
# .data.rel.ro holds constant tables of pointers, which are read-only once they are relocated.
WRITABLE = re.compile(r"(?!\.data\.rel\.ro)\.[lst]?(data|bss)\b|\*COM\*")


@dataclass
class Object:
    source: str
    defines: set[str] = field(default_factory=set)
    needs: set[str] = field(default_factory=set)
    statics: list[str] = field(default_factory=list)


def read_object(source: str, path: Path) -> Object:
    if not path.exists():
        sys.exit(f"{path} is missing: build first")
    table = subprocess.run(["objdump", "-t", path], check=True, stdout=subprocess.PIPE, text=True)
    found = Object(source)
    for symbol in SYMBOL.finditer(table.stdout):
        name = symbol["name"]
        if name == "__gnu_lto_slim":
            sys.exit(f"{path} holds no machine code: compile it with -ffat-lto-objects")
        if symbol["section"] == "*UND*":
            found.needs.add(name)
        elif symbol["flags"][0] != "l":
            found.defines.add(name)
        if WRITABLE.match(symbol["section"]) and int(symbol["size"], 16):
            found.statics.append(name)
    return found


def linked_objects(build: Path) -> list[Object]:
    """As the linker does, takes from the archives only the objects that something refers to."""
    linked: list[Object] = []
    archived: list[Object] = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        path = Path(entry["directory"], words[words.index("-o") + 1])
        if OWN.search(str(path)):
            linked.append(read_object(entry["file"], path))
        elif ARCHIVED.search(str(path)):
            archived.append(read_object(entry["file"], path))
    if not linked:
        sys.exit(f"{build} does not build libverbena-preload.so")
    for user in linked:  # the list grows meanwhile
        linked += [each for each in archived if each.defines & user.needs]
        archived = [each for each in archived if not each.defines & user.needs]
    return linked


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--limit", type=int, help="fail if there are more")
    parser.add_argument("--list", action="store_true", help="name them, by file")
    arguments = parser.parse_args()
    objects = [each for each in linked_objects(arguments.build) if each.statics]
    if arguments.list:
        for each in sorted(objects, key=lambda each: each.source):
            print(f"{len(each.statics):3} src/{each.source.rpartition('/src/')[2]}:",
                  *sorted(each.statics))
    count = sum(len(each.statics) for each in objects)
    print(f"the device's library has {count} writable statics")
    if arguments.limit is not None and count > arguments.limit:
        print(f"it may have {arguments.limit}: keep state in the object that it belongs to "
              "(.ci/statics.py --list BUILD names them)", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
