"""The files of --capture and --log: private, never an input, and harmless when they fill up."""

from pathlib import Path

import pytest

from harness import ROOT, need_root, pair

OPTIONS = ["--capture", "--log"]


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["out", "out-%p"])
def test_a_new_file_is_private(lo_host, workdir, option, name):
    lo_host.run(["sh", "-c", 'umask 0; exec "$@"', "sh",
                 *lo_host.rdma("ibv_devices", [option, name])])
    assert [path.stat().st_mode & 0o777 for path in workdir.glob("out*")] == [0o600]


@pytest.mark.parametrize("option", OPTIONS)
def test_an_existing_file_becomes_private(lo_host, workdir, option):
    lo_host.run(["sh", "-c", "umask 022; : >out"])
    lo_host.run(lo_host.rdma("ibv_devices", [option, "out"]))
    assert (workdir / "out").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("option", OPTIONS)
def test_another_users_file_in_a_public_folder_is_refused(lo_host, workdir, option):
    need_root("a second user")
    lo_host.run(["sh", "-c", "umask 0; mkdir -m 1777 public; : >public/out"], root=True)
    process = lo_host.run(lo_host.rdma("ibv_devices", [option, "public/out"]), status=1)
    assert "belongs to another user" in process.stderr


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("command", ["cat old", "dd if=./old"])
def test_an_input_is_refused_as_output(lo_host, workdir, option, command):
    lo_host.run(lo_host.rdma("true", "--capture old"))
    before = (workdir / "old").read_bytes()
    process = lo_host.run(lo_host.rdma(command, [option, "old"]), status=2)
    assert "also an input" in process.stderr and (workdir / "old").read_bytes() == before


@pytest.mark.parametrize("source", [ROOT / "tests/captures/roce4-rping.pcap", Path("/bin/true")])
def test_a_capture_replaces_no_other_capture_or_program(lo_host, workdir, source):
    lo_host.run(["touch", "old"])
    (workdir / "old").write_bytes(source.read_bytes())
    process = lo_host.run(lo_host.rdma("true", "--capture old"), status=1)
    assert "other than a capture" in process.stderr
    assert (workdir / "old").read_bytes() == source.read_bytes()


def test_a_capture_replaces_text(lo_host, workdir):
    lo_host.run(["sh", "-c", "echo stale >old"])
    lo_host.run(lo_host.rdma("true", "--capture old"))
    lo_host.run(lo_host.rdma("true", "--capture new"))
    assert (workdir / "old").read_bytes() == (workdir / "new").read_bytes()


def test_a_dangling_link_does_not_hide_that_both_are_one_file(lo_host, workdir):
    (workdir / "link").symlink_to("out")
    process = lo_host.run(lo_host.rdma("true", "--log link --capture out"), status=2)
    assert "the same file" in process.stderr


def test_a_capture_ends_at_the_size_limit_and_the_program_goes_on(lo_host, build):
    port = lo_host.free_port()
    command = ["prlimit", "--fsize=20000",
               *lo_host.rdma(f"ibv_rc_pingpong -g 1 -n 50 -p {port}", "--capture run.pcap")]
    both = pair(lo_host, command, lo_host, [*command, "127.0.0.1"], port=port)
    assert "File too large" in "".join(process.stderr for process in both)
    dump = lo_host.run([build.verbena, "dump", "-r", "run.pcap"])
    assert dump.stdout and "cut" not in dump.stderr
