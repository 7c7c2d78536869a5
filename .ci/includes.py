"""Checks the folders of src/, and each #include against what its folder may use."""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Iterator, Optional

MOST_FOLDERS = 8

# What each folder of src/ may include besides itself.
BASE = {"common", "wire"}
LAYERS: dict[str, set[str]] = {
    "cli": BASE | {"device", "inspect", "monitor", "storage", "watch"},
    "device": BASE,
    "inspect": BASE,
    "monitor": BASE | {"inspect"},
    "storage": BASE,
    "watch": BASE,
    "common": set(),
    "wire": set(),
}

# A folder inside these includes only itself, util, and the USES of its CMakeLists.txt.
HELD_TO_USES = ("common", "device")
UTIL = "common/util"

# Rules for the parts of one library: what each may not include, whatever the library USES.
FORBIDDEN = {
    "device/roce/protocol": ["device/roce/udp", "device/roce/ring", "device/roce/packet",
                             "device/fault", "device/capture", "device/broker"],
    "watch/layer": ["watch/rules", "watch/report", "watch/collector", "watch/trace", "watch/why"],
    "device/roce/packet": ["device/roce/protocol", "device/roce/udp", "device/roce/ring"],
    "device/roce/ring": ["device/roce/protocol", "device/roce/udp"],
    "device/roce/udp": ["device/roce/protocol", "device/roce/ring", "device/fault",
                        "device/capture"],
}

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^">]+)')
LIBRARY = re.compile(r"verbena_folder\(\s*(\w+)")
USES = re.compile(r"\bUSES((?:\s+[a-z]\w*)+)")


def within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


class Tree:
    """A place is a file's path below src/. A public header's is its library's folder."""

    def __init__(self, root: Path) -> None:
        self.src, self.public = root / "src", root / "include"
        lists = {str(path.parent.relative_to(self.src)): re.sub("#.*", "", path.read_text())
                 for path in self.src.rglob("CMakeLists.txt")}
        self.libraries = {name: folder for folder, text in lists.items()
                          for name in LIBRARY.findall(text)}
        self.uses = {folder: {self.libraries.get(name, name)
                              for names in USES.findall(text) for name in names.split()}
                     for folder, text in lists.items()}

    def place(self, file: Path) -> str:
        if file.is_relative_to(self.src):
            return str(file.relative_to(self.src))
        name = file.relative_to(self.public / "verbena").parts[0].removesuffix(".h")
        return self.libraries.get(name, name)

    def library_folder(self, place: str) -> str:
        return max((folder for folder in self.uses if within(place, folder)), key=len,
                   default=os.path.dirname(place))

    def includes(self, file: Path) -> Iterator[tuple[int, Path]]:
        """The project's own headers that a file includes, found as the compiler finds them."""
        for number, line in enumerate(file.read_text().splitlines(), 1):
            if match := INCLUDE.match(line):
                folders = [file.parent] * (match[1] == '"') + [self.public, self.src]
                paths = ((folder / match[2]).resolve() for folder in folders)
                header = next((path for path in paths if path.is_file()), None)
                if header and {self.src, self.public} & set(header.parents):
                    yield number, header

    def objection(self, user: str, used: str) -> Optional[str]:
        top, used_top = user.split("/")[0], used.split("/")[0]
        if used_top != top and used_top not in LAYERS.get(top, ()):
            return f"{top} may not use {used_top}"
        for part, others in FORBIDDEN.items():
            for other in others:
                if within(user, part) and within(used, other):
                    return f"{part} may not use {other}"
        folder, used_folder = self.library_folder(user), self.library_folder(used)
        if top in HELD_TO_USES and used_folder not in {folder, UTIL, *self.uses.get(folder, ())}:
            return f"{used_folder} is not among the USES of src/{folder}/CMakeLists.txt"
        return None

    def problems(self) -> Iterator[str]:
        folders = sorted(path.name for path in self.src.iterdir() if path.is_dir())
        if len(folders) > MOST_FOLDERS:
            yield f"src has {len(folders)} folders, and may have {MOST_FOLDERS}"
        for folder in folders:
            if folder not in LAYERS:
                yield f"src/{folder} is not among the LAYERS of .ci/includes.py"
        for file in sorted([*self.src.rglob("*.[ch]"), *self.public.rglob("*.h")]):
            for number, header in self.includes(file):
                if objection := self.objection(self.place(file), self.place(header)):
                    yield f"{file.relative_to(self.src.parent)}:{number}: {objection}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parents[1])
    problems = list(Tree(parser.parse_args().root.resolve()).problems())
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
