"""The names that users program against, compared with the lists in interface/.

With VERBENA_TEST_UPDATE=1, new names are added to the lists. None is ever removed that way.
"""

import json
import os
import re
from pathlib import Path

import pytest

from harness import ROOT, need, wait_until
from harness.sysfs import mlx5_tree, write_files
from installed import LIBRARIES, run

LISTS = Path(__file__).parent / "interface"
CAPTURES = sorted((ROOT / "tests/captures").glob("*.pcap"))


def compare(name, found):
    path = LISTS / f"{name}.txt"
    listed = set(path.read_text().splitlines())
    assert not listed - found, "these are gone or changed, which breaks their users"
    if os.environ.get("VERBENA_TEST_UPDATE"):
        path.write_text("".join(f"{line}\n" for line in sorted(found)))
    else:
        assert not found - listed, "these are new: add them with VERBENA_TEST_UPDATE=1"


def keys(value, path=""):
    """Yields the path of every key, such as .qps[].peer."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"{path}.{key}"
            yield from keys(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from keys(member, f"{path}[]")


@pytest.mark.parametrize("library", LIBRARIES)
def test_exported_symbols(build, library):
    """With each one's version, and the size of data, which programs copy when they are loaded."""
    need("readelf")
    path = build.dir / f"lib/lib{library}.so"
    found = {"soname " + re.search(r"soname: \[(.*)\]", run("readelf", "--dynamic", path))[1]}
    table = run("readelf", "--dyn-syms", "--wide", path)
    for size, kind, name in re.findall(r"(\w+) (FUNC|OBJECT|TLS) +\w+ +\w+ +\d+ (\S+)", table):
        found.add(name if kind == "FUNC" else f"{name} {size} bytes")
    compare(f"lib{library}", found)


@pytest.mark.parametrize("command", ["dump", "analyze"])
def test_the_inspectors_json_keys(build, command):
    reading = ["dump", "-r"] if command == "dump" else ["analyze"]
    found = set()
    for capture in CAPTURES:
        text = run("sh", "-c", '"$@" 2>/dev/null', "sh", build.verbena, *reading, capture, "--json")
        for document in text.splitlines() if command == "dump" else [text]:
            found.update(keys(json.loads(document)))
    compare(f"{command}-json", found)


@pytest.mark.parametrize("command", ["stat", "top"])
def test_the_monitors_json_keys(build, lo_host, command):
    """On a host with a slow adapter, a listener, a QP and a traced job, and nothing else."""
    lo_host.need_namespace()
    sysfs = mlx5_tree(lo_host.dir / "sys", 4)
    write_files(sysfs, {"class/infiniband/mlx5_1/ports/1/rate": "100 Gb/sec (4X EDR)"})
    serve = "verbena iser serve disk --read-only --iqn iqn.2026-01.example:disk"
    (lo_host.dir / "disk").write_bytes(bytes(4096))
    lo_host.start(lo_host.rdma(serve)).wait_for("listening")
    lo_host.start(lo_host.rdma([build.program("hold_qps"), 1])).wait_for("ready")
    lo_host.start([build.program("count_as_layer"), "mlx5_0", "cgroup:/slurm/uid_1/job_2",
                   "qp:3:10.0.0.2", "write:1:4", "hold"]).wait_for("ready")

    def report():
        once = ["--once", "--interval", "0.1"] if command == "top" else []
        done = lo_host.run(["verbena", command, "--json", "--sysfs", sysfs, *once])
        view = json.loads(done.stdout)
        return view if view["qps"] else None

    compare(f"{command}-json", set(keys(wait_until(report, "the QP"))))


def test_the_json_keys_of_why(build, lo_host):
    """Of a program with a listener, and a request that has failed."""
    steps = f"listen=127.0.0.1:{lo_host.free_port()} rts bad_write sleep"
    program = lo_host.start(lo_host.rdma([build.program("why_stage"), "a", "a", *steps.split()]))
    program.wait_for("staged")

    def report():
        view = json.loads(lo_host.run(["verbena", "why", program.pid, "--json"]).stdout)
        return view if view["qps"][0]["failure"] else None

    compare("why-json", set(keys(wait_until(report, "the failure"))))


def test_the_json_keys_of_trace(build, lo_host):
    """Of a program that sends, receives and fails."""
    script = "{0} mixed; {0} fails 1".format(build.program("trace_work"))
    done = lo_host.run(lo_host.rdma(["verbena", "trace", "--json", "-", "sh", "-c", script]))
    compare("trace-json", set(keys(json.loads(done.stdout))))


def test_the_json_keys_of_check(build, lo_host):
    program = build.dir / "examples/rules/leak"
    done = lo_host.run(lo_host.rdma(["verbena", "check", "--json", "-", program]))
    compare("check-json", set(keys(json.loads(done.stdout))))
