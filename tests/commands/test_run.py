"""verbena run and verbena env."""

import os
import shutil
import signal
import subprocess

import pytest

from harness import need


def one_line(process):
    assert process.stdout == "" and process.stderr.startswith("verbena: "), process
    assert process.stderr.count("\n") == 1, process
    return process.stderr


def settings(host, options, env=None):
    lines = host.run(["verbena", "run", *options, "env", "-0"], env=env).stdout.split("\0")
    return dict(line.split("=", 1) for line in lines if line.startswith("VERBENA_"))


def test_pid_status_and_signals_are_the_programs(lo_host):
    run = lo_host.run(["verbena", "run", "sh", "-c", "echo $$; cat; exit 7"], stdin=b"in", status=7)
    assert run.stdout == f"{run.pid}\nin"
    lo_host.run(["verbena", "run", "sh", "-c", "kill -TERM $$"], status=-signal.SIGTERM)


def test_options_after_the_program_are_the_programs(lo_host):
    assert lo_host.run("verbena run echo --wire --help").stdout == "--wire --help\n"


@pytest.mark.parametrize("program, status, text", [
    ("no-such-program", 127, "command not found"),
    ("./absent", 127, "No such file"),
    ("ibv_devinfo -v", 127, "separate words"),
    ("A=1", 127, "put it before"),
    ("./orphan", 127, "interpreter"),
    ("./plain", 126, "Permission denied"),
    ("/tmp", 126, "Permission denied"),
])
def test_a_program_that_cannot_run(lo_host, workdir, program, status, text):
    (workdir / "plain").write_text("#!/bin/sh\n")
    (workdir / "orphan").write_text("#!/no/such/shell\n")
    (workdir / "orphan").chmod(0o755)
    assert text in one_line(lo_host.run(["verbena", "run", "--", program], status=status))


@pytest.mark.parametrize("options, text", [
    ("--transport ib", "roce or iwarp"),
    ("--transport iwarp --port-space separate", "TCP's ports"),
    ("--transport iwarp --fault loss=1%", "TCP"),
    ("--transport iwarp --no-batching", "UDP"),
    ("--no-crc", "needs --transport iwarp"),
    ("--mpa 1", "needs --transport iwarp"),
    ("--address 10.0.0.1/24", "prefix length"),
    ("--address 0.0.0.0", "leave the setting out"),
    ("--address fe80::1", "link-local"),
    ("--device-name ../x", "letters, digits"),
    ("--device-name " + "x" * 64, "63 characters"),
    ("--capture=", "empty"),
    ("--capture -", "standard output"),
    ("--capture x --log x", "same file"),
    ("--wire=1", "takes no value"),
    ("--frobnicate", "unknown option"),
    ("--wire -explain", "unknown option -e"),
    ("--transport=roce -explain", "unknown option -e"),
])
def test_wrong_usage_names_the_cause(lo_host, options, text):
    assert text in one_line(lo_host.run(f"verbena run {options} true", status=2))
    assert text in one_line(lo_host.run(f"verbena env {options}", status=2))


@pytest.mark.parametrize("options, text", [
    ("--address 192.0.2.77", "no interface"),
    ("--capture absent/x.pcap", "No such file"),
    ("--capture absent/%p.pcap", "No such file"),
    ("--log /", "Is a directory"),
])
def test_what_the_host_lacks_stops_the_run_before_it_starts(lo_host, options, text):
    assert text in one_line(lo_host.run(f"verbena run {options} echo ran", status=1))


def test_a_mistyped_program_leaves_the_last_capture(lo_host, workdir):
    lo_host.run(lo_host.rdma([lo_host.build.program("preload_guest"), "exchange"], "--capture c"))
    before = (workdir / "c").read_bytes()
    lo_host.run("verbena run --capture c no-such-program", status=127)
    assert len(before) > 20000 and (workdir / "c").read_bytes() == before


def test_a_run_inside_a_run_keeps_what_that_has_recorded(lo_host, workdir):
    script = '"$0" exchange; cp c first; verbena run --explain true; cmp c first'
    command = ["sh", "-ec", script, lo_host.build.program("preload_guest")]
    lo_host.run(lo_host.rdma(command, "--capture c"))
    lo_host.run(lo_host.rdma("verbena run --capture first true", "--capture c"))
    assert (workdir / "first").stat().st_size == (workdir / "c").stat().st_size == 24


def test_the_log_may_be_a_named_pipe(lo_host):
    script = 'mkfifo log; cat log & "$@"; wait'
    command = lo_host.rdma([lo_host.build.program("preload_guest"), "third_registration_fails"],
                           "--explain --log log --fault fail=ibv_reg_mr:3")
    assert "verbena: ibv_reg_mr" in lo_host.run(["sh", "-ec", script, "sh", *command]).stdout


def test_values_as_people_type_them(lo_host):
    given = {"VERBENA_TRANSPORT": " iWARP\r", "VERBENA_STRICT": "True", "VERBENA_WIRE": "off",
             "VERBENA_ADDRESS": "[::ffff:127.0.0.1] ", "VERBENA_LOG": ""}
    assert settings(lo_host, [], given) == {
        "VERBENA_TRANSPORT": "iwarp", "VERBENA_STRICT": "1", "VERBENA_ADDRESS": "127.0.0.1"}


def test_variables_from_a_file_with_dos_line_ends(lo_host):
    given = {"VERBENA_LOG": "/dev/null\r", "VERBENA_CAPTURE": "\r", "VERBENA_WIRE": "\r"}
    assert settings(lo_host, [], given) == {"VERBENA_LOG": "/dev/null"}


def test_options_override_variables(lo_host):
    given = {"VERBENA_TRANSPORT": "iwarp", "VERBENA_EXPLAIN": "1"}
    assert settings(lo_host, ["--transport=RoCEv2"], given) == {"VERBENA_EXPLAIN": "1"}


def test_a_bad_variable_is_named_by_the_library_too(lo_host):
    need("ibv_devinfo")
    run = lo_host.run("verbena run env VERBENA_TRANSPORT=ib ibv_devinfo", status=None)
    assert run.returncode and "verbena: VERBENA_TRANSPORT='ib': use roce or iwarp" in run.stderr


def test_file_names_hold_when_the_program_changes_directory(lo_host, workdir):
    script = "mkdir 100%p; cd 100%p; verbena run --log 'a %%.log' env -C / $0 exchange; ls"
    run = lo_host.run(lo_host.rdma(["sh", "-ec", script, lo_host.build.program("preload_guest")]))
    assert run.stdout == "passed\na %.log\n"


def test_other_preloads_and_sanitizer_options_are_kept_once(lo_host, build):
    given = {"LD_PRELOAD": "libm.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
    run = lo_host.run("verbena run verbena run printenv LD_PRELOAD ASAN_OPTIONS", env=given)
    assert run.stdout.split() == [f"libm.so.6:{build.dir}/lib/verbena/libverbena-preload.so",
                                  "verify_asan_link_order=0:detect_leaks=0"]


def test_env_gives_a_shell_what_run_gives(lo_host, workdir):
    options = ["--log", "it's $(touch x) `y`\n\\.log", "--transport", "roce", "--strict"]
    given = {"VERBENA_TRANSPORT": "iwarp"}
    by_env = lo_host.run(["sh", "-c", 'eval "$(verbena env "$@")"; env -0', "sh", *options],
                         env=given)
    lines = dict(line.split("=", 1) for line in by_env.stdout.split("\0") if "VERBENA_" in line)
    assert list(workdir.iterdir()) == []
    assert lines == settings(lo_host, options, given) and len(lines) == 2


def test_dotenv_lines_are_enough_to_see_the_device(lo_host):
    need("ibv_devices")
    lines = lo_host.run("verbena env --format dotenv --device-name soft0").stdout.splitlines()
    assert "soft0" in lo_host.run(["env", *lines, "ibv_devices"]).stdout
    refused = lo_host.run(["verbena", "env", "--format=dotenv", "--log", "a\nB=c"], status=1)
    assert "line break" in one_line(refused)


@pytest.mark.parametrize("folder", ["installed", "with space", "with:colon", "$ORIGIN"])
def test_a_copy_works_under_any_path(lo_host, build, workdir, folder):
    prefix = workdir / folder
    if folder == "installed":
        subprocess.run(["cmake", "--install", build.tree, "--prefix", prefix], check=True,
                       stdout=subprocess.DEVNULL, umask=0o022)
    else:
        for part in "bin", "lib":
            shutil.copytree(build.dir / part, prefix / part)
    os.symlink(prefix / "bin/verbena", workdir / "link")
    script = '"$0" exchange && echo "$LD_PRELOAD"'
    command = lo_host.rdma(["sh", "-c", script, build.program("preload_guest")], "--wire")
    passed, library = lo_host.run([workdir / "link", *command[1:]]).output.splitlines()
    assert passed == "passed" and os.path.realpath(library).startswith(str(prefix))
    if folder != "installed":
        os.unlink(os.path.dirname(library))


def test_a_command_without_its_library_says_so(lo_host, build, workdir):
    (workdir / "bin").mkdir(mode=0o755)
    shutil.copy(build.verbena, workdir / "bin")
    assert "libverbena-preload.so" in one_line(lo_host.run("bin/verbena run true", status=1))
