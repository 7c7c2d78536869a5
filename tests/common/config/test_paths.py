"""The names of a run's files."""

import pytest


@pytest.fixture
def folders(lo_host):
    lo_host.run(["sh", "-ec", "mkdir sub; ln -s . here; echo kept >old; ln old hard; "
                 "ln -s old soft"])


@pytest.mark.parametrize("log, capture", [
    ("x", "./x"),
    ("sub//x", "sub/x"),
    ("x", "sub/../x"),
    ("here/x", "x"),
    ("x.%p", "./x.%p"),
    ("old", "hard"),
    ("soft", "old"),
])
def test_one_file_under_two_names_is_refused(lo_host, workdir, folders, log, capture):
    run = lo_host.run(f"verbena run --log {log} --capture {capture} true", status=2)
    assert "--log and --capture name the same file" in run.stderr
    assert not list(workdir.glob("x*")) and (workdir / "old").read_text() == "kept\n"


@pytest.mark.parametrize("log, capture", [("x", "./y"), ("x", "sub/x"), ("old", "sub/old")])
def test_two_files_are_accepted(lo_host, folders, log, capture):
    lo_host.run(f"verbena run --log {log} --capture {capture} true")
