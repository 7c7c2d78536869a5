"""`verbena check` itself: stacks, suppressions, the JSON file, the summary and the status."""

import json
import os
import re
import shutil
import signal
import socket
import sys

import pytest

from harness import ROOT, need, wait_until

EXAMPLES = ROOT / "examples/rules"
LIBRARIES = "-lrdmacm -libverbs -pthread"

# One function with a mistake, inlined into another. A refused post is tried 100 times.
FLOOD = """#include "work.h"
#include <unistd.h>
static inline __attribute__((always_inline)) int inner(struct ibv_qp *qp, struct ibv_send_wr *wr)
{
    struct ibv_send_wr *bad;
    return ibv_post_send(qp, wr, &bad);
}
__attribute__((noinline)) int flood(void)
{
    struct pair pair = {0};
    connect_pair(&pair);
    struct ibv_sge sge = bytes(pair.a.mr, 0, 8);
    struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, &sge, 0);
    for (int refusals = 0; refusals < 100;)
        refusals += !!inner(pair.a.qp, &wr);
    if (getenv("LINGER"))
        pause();
    if (getenv("CRASH"))
        abort();
    close_pair(&pair);
    return 0;
}
"""
INNERMOST = [("inner", "flood.c", 6), ("flood", "flood.c", 15)]


def check(host, words, **more):
    return host.start(f"verbena check --address 127.0.0.1 --json found.json {words}", **more)


def findings(host):
    return [json.loads(line) for line in (host.dir / "found.json").read_text().splitlines()]


def places(finding):
    return [(frame["function"], frame["file"] and os.path.basename(frame["file"]), frame["line"])
            for frame in finding["stacks"][0]["frames"]]


def example(host, name):
    return host.build.dir / "examples/rules" / name


@pytest.fixture
def compile_(lo_host):
    """Runs a shell script beside flood.c, main.c and the examples' headers."""
    need("cc")
    for path in EXAMPLES.glob("*.h"):
        shutil.copyfile(path, lo_host.dir / path.name)
    (lo_host.dir / "flood.c").write_text(FLOOD)
    (lo_host.dir / "main.c").write_text("int flood(void);\nint main(void) { return !!flood(); }\n")
    return lambda script: lo_host.run(["sh", "-ec", script])


@pytest.fixture
def flood(lo_host, compile_):
    compile_(f"cc -g flood.c main.c -o flood {LIBRARIES}")
    return lo_host


@pytest.mark.parametrize("script", [
    "cc -g -O2 flood.c main.c -o flood LIBRARIES",
    "cc -g flood.c main.c -o flood LIBRARIES; objcopy --only-keep-debug flood flood.debug; "
    "strip flood; objcopy --add-gnu-debuglink=flood.debug flood",
    "cc -g -shared -fPIC flood.c -o libflood.so LIBRARIES; cc main.c -o flood $PWD/libflood.so",
    pytest.param("clang -g -O2 flood.c main.c -o flood LIBRARIES", marks=pytest.mark.ci),
    pytest.param("cc -g -O2 -flto flood.c main.c -o flood LIBRARIES", marks=pytest.mark.ci),
    pytest.param("cc -g -O2 -no-pie -gdwarf-4 -gz flood.c main.c -o flood LIBRARIES",
                 marks=pytest.mark.ci),
    pytest.param("cc -g -O2 -gsplit-dwarf flood.c main.c -o flood LIBRARIES", marks=pytest.mark.ci),
], ids=["optimised", "debuglink", "library", "clang", "lto", "dwarf4", "split"])
def test_a_stack_starts_at_the_programs_own_line(lo_host, compile_, script):
    need(script.split()[0])
    compile_(script.replace("LIBRARIES", LIBRARIES))
    process = check(lo_host, "./flood").wait(status=3)
    (finding,) = findings(lo_host)
    assert places(finding)[:2] == INNERMOST and places(finding)[-1][0] == "main"
    assert (finding["rule"], finding["severity"], finding["count"]) == ("queue-full", "error", 100)
    assert process.stderr.count("error: queue-full") == 1
    assert "#0 inner at flood.c:6\n" in process.stderr
    assert "queue-full: 1 error, 100 times\n" in process.stderr


def suggestion(process):
    return re.search(r"To suppress it: (.*)", process.stderr)[1]


def test_cxx_names_are_readable_and_can_be_suppressed(lo_host, compile_):
    need("g++")
    (lo_host.dir / "main.cc").write_text("""#include <infiniband/verbs.h>
        namespace net { struct Pool { ibv_context *context;
            ibv_pd *operator[](const char *) const { return ibv_alloc_pd(context); } }; }
        int main() { net::Pool pool{ibv_open_device(*ibv_get_device_list(nullptr))};
                     pool["a"]; return ibv_close_device(pool.context) * 0; }""")
    compile_("g++ -g main.cc -o pool -libverbs")
    process = check(lo_host, "./pool").wait()
    assert places(findings(lo_host)[0])[0] == \
        ("net::Pool::operator[](char const*) const", "main.cc", 3)
    for line in suggestion(process), "leak function net::*":
        (lo_host.dir / "known").write_text(line)
        check(lo_host, "--suppress known ./pool").wait()
        assert not [each for each in findings(lo_host) if len(places(each)) > 1]


def test_the_suggested_line_names_no_function_of_the_cxx_library(lo_host, compile_):
    need("g++")
    (lo_host.dir / "main.cc").write_text("""#include <infiniband/verbs.h>
        #include <functional>
        int main() { auto *context = ibv_open_device(*ibv_get_device_list(nullptr));
                     std::bind(ibv_alloc_pd, context)(); return ibv_close_device(context) * 0; }""")
    compile_("g++ -g main.cc -o bound -libverbs")
    process = check(lo_host, "./bound").wait()
    assert "std::" in places(findings(lo_host)[0])[0][0]
    assert suggestion(process) == "leak function main"


def test_a_stripped_program_gets_library_and_offset_and_no_server_is_asked(lo_host, compile_):
    compile_(f"cc -g -O2 flood.c main.c -o whole {LIBRARIES}; strip whole -o flood")
    with lo_host.open_socket(socket.AF_INET, socket.SOCK_STREAM) as server:
        server.bind(("127.0.0.1", 0))
        server.listen()
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        process = check(lo_host, "sh -c 'echo $DEBUGINFOD_URLS; ./flood'",
                        env={"DEBUGINFOD_URLS": url}).wait(status=3)
        pytest.raises(BlockingIOError, server.accept)
    assert process.stdout == f"{url}\n"
    frame = findings(lo_host)[0]["stacks"][0]["frames"][0]
    assert (frame["function"], frame["file"], frame["line"]) == (None, None, None)
    assert f"#0 in flood+{frame['offset']:#x}\n" in process.stderr
    assert "flood.c:6" in lo_host.run(f"addr2line -ie whole {frame['offset']:#x}").stdout
    assert suggestion(process) == "queue-full library flood"
    assert "libc.so" not in process.stderr


def test_a_rebuilt_program_gets_no_lines_of_the_new_one(lo_host, compile_):
    compile_(f"""cc -g flood.c main.c -o flood {LIBRARIES}
                 (echo; cat flood.c) >moved.c; cc -g moved.c main.c -o next {LIBRARIES}""")
    # check is stopped until the program has gone.
    script = "kill -STOP $PPID; ./flood; mv next flood; kill -CONT $PPID"
    process = check(lo_host, f"sh -c '{script}'").wait(status=3)
    assert places(findings(lo_host)[0])[0] == (None, None, None)
    assert "the file has been replaced" in process.stderr


def test_the_file_is_current_when_check_is_killed(flood):
    process = check(flood, "./flood", env={"LINGER": "1"})
    process.wait_for("error: queue-full")
    wait_until(lambda: findings(flood)[0]["count"] == 100, "the count")
    process.signal(signal.SIGKILL)
    process.wait(status=-signal.SIGKILL)
    assert [places(each)[:2] for each in findings(flood)] == [INNERMOST]


def test_a_crash_loses_nothing_and_keeps_its_status(flood):
    process = check(flood, "./flood", env={"CRASH": "1"}).wait(status=-signal.SIGABRT)
    assert findings(flood)[0]["count"] == 100 and "1 error and 0 warnings" in process.stderr


@pytest.mark.parametrize("words, ending", [
    ("{}", signal.SIGTERM),
    ("sh -c '{}; true'", signal.SIGTERM),
    ("env --block-signal=TERM {}", signal.SIGKILL),
    ("sh -c 'env --block-signal=TERM {}; true'", signal.SIGTERM),
], ids=["program", "child", "deaf-program", "deaf-child"])
def test_a_hang_ends_with_a_signal_and_the_summary(lo_host, words, ending):
    process = check(lo_host, words.format(example(lo_host, "unacked-event")))
    pid = int(process.wait_for(r"error: unacked-event, in process (\d+)")[1])
    process.signal(signal.SIGTERM)
    assert "1 error and 0 warnings in 1 process" in process.wait(status=-ending).stderr
    assert [each["pid"] for each in findings(lo_host)] == [pid]
    assert not os.path.exists(f"/proc/{pid}")


def test_the_status_covers_every_process(lo_host):
    broken, mended = example(lo_host, "queue-full"), example(lo_host, "queue-full-mended")
    process = check(lo_host, f"sh -c '{broken}; {mended}; {broken} & true'").wait(status=3)
    assert len({each["pid"] for each in findings(lo_host) if each["rule"] == "queue-full"}) == 2
    assert process.stderr.count("error: queue-full") == 1
    assert "queue-full: 1 error, 2 times, in 2 processes" in process.stderr
    check(lo_host, f"sh -c '{broken}; exit 7'").wait(status=7)
    process = check(lo_host, f"--seed 5 {example(lo_host, 'leak')}").wait(status=0)
    assert re.search(r"0 errors and 1 warning in 1 process, .* verbena0 .*seed 5", process.stderr)


def test_a_run_without_rdma_is_not_called_clean(lo_host):
    process = check(lo_host, "true").wait()
    assert "NOTHING WAS CHECKED" in process.stderr and "0 errors" not in process.stderr
    assert findings(lo_host) == []


def test_json_can_go_to_standard_output_and_reports_to_the_log(lo_host):
    process = check(lo_host, f"--json - --log log {example(lo_host, 'leak')}").wait()
    assert json.loads(process.stdout)["count"] == 3
    assert not process.stderr and "warning: leak" in (lo_host.dir / "log").read_text()


FULL_PIPE = """
import os, subprocess, sys
reader, writer = os.pipe2(os.O_NONBLOCK)
os.write(writer, bytes(1 << 24))
check = subprocess.Popen(sys.argv[1:], stdout=writer, stderr=subprocess.PIPE)
os.close(writer)
check.stderr.readline()
try:
    check.wait(0.3)  # time for one that does not wait to give up
except subprocess.TimeoutExpired:
    pass
os.set_blocking(reader, True)
print(os.fdopen(reader).read().lstrip("\\0"))
sys.exit(check.wait())
"""


def test_json_waits_for_a_pipe_that_is_full_and_does_not_block(lo_host):
    process = lo_host.run([sys.executable, "-c", FULL_PIPE, "verbena", "check", "--address",
                           "127.0.0.1", "--json", "-", example(lo_host, "leak")])
    assert json.loads(process.stdout)["rule"] == "leak"


def test_names_stay_text(lo_host):
    name = b'a"\x1b[2J\xff'
    shutil.copy(example(lo_host, "leak"), os.path.join(bytes(lo_host.dir), name))
    process = check(lo_host, "sh -c './a*'").wait()
    assert "\x1b" not in process.stderr
    assert findings(lo_host)[0]["program"] == r'a"\x1b[2J\xff'


@pytest.mark.parametrize("text, suppressed", [
    (b"queue-full function post_list\n", True),
    (b"\xef\xbb\xbf# ours\r\n\r\n\tQueue-Full\tFunction\texam*  # why\r\nleak library x", True),
    (b"leak function x\r*\xc2\xa0function \"example\"\r", True),
    (b"queue-* library queue-full", True),
    (b"  To suppress it: queue-full function post_list\n", True),
    (b"queue-full library /*/rules/*", True),
    (b"queue-full function post_lis", False),
    (b"queue-full library libibverbs.so", False),
    (b"cq-overflow function *", False),
    (b"", False),
])
def test_suppressions(lo_host, text, suppressed):
    (lo_host.dir / "known").write_bytes(text)
    process = check(lo_host, f"--suppress known sh -c '{example(lo_host, 'queue-full')}; true'")
    process.wait(status=0 if suppressed else 3)
    assert ("queue-full" in {each["rule"] for each in findings(lo_host)}) != suppressed
    assert ("error: queue-full" in process.stderr) != suppressed
    assert bool(re.search(r"suppressed \d+ times? by known, line \d", process.stderr)) == suppressed


@pytest.mark.parametrize("text, message", [
    (b"# a\r\n\r\nqueue-ful function f\r\n", "known, line 3: there is no rule 'queue-ful'"),
    (b"leak function f\nleak\n", "known, line 2: nothing follows the rule"),
    (b"leak fun f", "line 1: 'fun' is neither 'function' nor 'library'"),
    (b"leak library  # none", "line 1: the name of a library is missing"),
    (b"leak:main", "line 1: 'leak:main' is one word"),
    ("leak function f".encode("utf-16"), "save it as UTF-8"),
    (None, "known: No such file"),
])
def test_a_bad_suppression_file_stops_the_run(lo_host, text, message):
    if text:
        (lo_host.dir / "known").write_bytes(text)
    assert message in check(lo_host, "--suppress known touch ran").wait(status=2).stderr
    assert not (lo_host.dir / "ran").exists()


@pytest.mark.parametrize("words, status, message", [
    ("--suppress found.json true", 2, "also the file of --suppress"),
    ("cat found.json", 2, "also an input"),
    ("./missing", 127, "No such file"),
    ("--seed x true", 2, "whole number"),
    ("--seed 1 --friendly true", 2, "--friendly turns off"),
    ("--json missing/file true", 1, "cannot write missing/file"),
    ("", 2, "name a program"),
])
def test_wrong_usage_costs_no_file(lo_host, words, status, message):
    kept = lo_host.dir / "found.json"
    kept.write_text("# kept\n")
    kept.chmod(0o666)
    assert message in check(lo_host, words).wait(status=status).stderr
    assert kept.read_text() == "# kept\n"


def test_a_full_disk_is_no_pass(lo_host):
    process = check(lo_host, f"--json /dev/full {example(lo_host, 'leak')}").wait(status=1)
    assert "lacks findings: No space left" in process.stderr
