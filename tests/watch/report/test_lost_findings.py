"""A run whose findings may be lost has not passed."""

import pytest


@pytest.mark.parametrize("others", ["", "{mended};"], ids=["alone", "beside-a-clean-one"])
def test_a_process_without_a_record_fails_the_run(lo_host, build, others):
    rules = build.dir / "examples/rules"
    script = others.format(mended=rules / "leak-mended") + \
        f"ulimit -f 100000; {rules / 'missing-fence'}"
    process = lo_host.run(["verbena", "check", "--address", "127.0.0.1", "sh", "-c",
                           f"{script}; echo status $?"], status=1)
    assert "status 0" in process.stdout, process
    assert "1 process could not be checked in full" in process.stderr
    assert "no process was seen" not in process.stderr
