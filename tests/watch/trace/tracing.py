"""Running `verbena trace`, and checking its timeline."""

import contextlib
import json
import os
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

from harness.host import words


def trace(host, command, options=""):
    """The command line. A setting keeps it on Verbena's device, and on this host's address."""
    address = [] if host.namespace else ["--address", host.address]
    return ["verbena", "trace", "--transport", "roce", *address, *words(options), "--",
            *words(command)]


def work(host, arguments):
    return [host.build.program("trace_work"), *words(arguments)]


def mock(host, mode, argument=1):
    return [host.build.program("trace_journals"), mode, argument]


def summary(host, command, options="", **arguments):
    """Returns the JSON summary and the process."""
    done = host.run(trace(host, command, f"--json summary.json {options}"), **arguments)
    return read_summary(host), done


def read_summary(host):
    return json.loads((host.dir / "summary.json").read_text())


def files_of(command, name):
    """{link: target} of the descriptors with that in their name. Others come and go meanwhile."""
    found = {}
    for link in Path(f"/proc/{command.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if name in (target := os.readlink(link)):
                found[link] = target
    return found


def moved(tally):
    """{operation: (count, bytes)} of a QP or of the total."""
    return {name: (operation["count"], operation["bytes"])
            for name, operation in tally["operations"].items() if operation["count"]}


FIELDS = {"M": {"args"}, "C": {"ts", "args"}, "X": {"ts", "dur", "cat"}, "i": {"ts", "s", "cat"},
          "b": {"ts", "id", "cat"}, "e": {"ts", "id", "cat"}}


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def check_event(event):
    needed = FIELDS[event["ph"]] | {"ph", "name", "pid", "tid"}
    assert needed <= event.keys() <= needed | {"args", "cname"}, event
    assert isinstance(event["name"], str) and event["name"], event
    assert all(type(event[key]) is int and 0 < event[key] < 2**31 for key in ("pid", "tid")), event
    assert all(type(event[key]) is Decimal and event[key] >= 0
               for key in ("ts", "dur") if key in event), event
    if event["ph"] == "C":
        assert all(type(value) is Decimal and value >= 0 for value in event["args"].values())


class Timeline:
    """A file that keeps the rules of Chrome's Trace Event Format, and those of its viewers."""

    def __init__(self, path):
        document = json.loads(path.read_bytes().decode(), parse_float=Decimal,
                              parse_constant=refuse)
        assert document.keys() == {"traceEvents", "displayTimeUnit", "otherData"}
        self.other = document["otherData"]
        self.processes, self.threads, self.tracks = {}, {}, defaultdict(list)
        self.spans = defaultdict(list)
        for event in document["traceEvents"]:
            check_event(event)
            self._file(event)
        assert self.tracks.keys() <= self.threads.keys()
        assert {pid for pid, _ in self.threads} <= self.processes.keys()
        for events in self.tracks.values():
            self._check_nesting([event for event in events if event["ph"] == "X"])
        for begin, end in self.spans.values():
            assert (begin["ph"], end["ph"]) == ("b", "e") and begin["ts"] < end["ts"]
            assert all(begin[key] == end[key] for key in ("name", "cat", "pid"))
        assert self.other["requests"] == sum(len(self.requests(key)) for key in self.tracks)

    def _file(self, event):
        if event["ph"] == "M":
            names, key = {"process_name": (self.processes, event["pid"]),
                          "thread_name": (self.threads, (event["pid"], event["tid"]))
                          }[event["name"]]
            assert key not in names
            names[key] = event["args"]["name"]
        elif event["ph"] in "be":
            self.spans[event["id"]].append(event)
        elif event["ph"] != "C":
            self.tracks[event["pid"], event["tid"]].append(event)

    @staticmethod
    def _check_nesting(slices):
        ends = []
        for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
            while ends and ends[-1] <= event["ts"]:
                ends.pop()
            assert not ends or event["ts"] + event["dur"] <= ends[-1], f"{event} overlaps"
            ends.append(event["ts"] + event["dur"])

    def qps(self):
        return [key for key, name in self.threads.items() if name.startswith("QP 0x")]

    def requests(self, track, name=None):
        return sorted((event for event in self.tracks[track]
                       if event["cat"] == "request" and name in (None, event["name"])),
                      key=lambda event: event["ts"])
