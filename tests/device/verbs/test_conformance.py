"""The conformance suite over both links and iWARP, and over Soft-RoCE to check the suite itself."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent
GROUPS = sorted(path.stem for path in HERE.glob("conformance/*.c") if path.stem != "suite")
GROUPS.remove("iwarp")


@pytest.mark.parametrize("group", GROUPS)
def test_group(request, build, link, group):
    host = request.getfixturevalue("veth_host" if group == "multicast" else "host")
    host.run(host.rdma([build.program("verbs_conformance"), f"{group}.*"], link), timeout=300)


@pytest.mark.parametrize("options", ["", pytest.param("--no-crc", marks=pytest.mark.ci)],
                         ids=["default", "no-crc"])
def test_on_iwarp(lo_host, build, options):
    command = lo_host.rdma([build.program("verbs_conformance")], f"--transport iwarp {options}")
    output = lo_host.run(command, timeout=300).output
    assert "OK ] iwarp." in output and output.count(" OK ]") > output.count("left out")


@pytest.mark.ci
def test_all_in_one_process_with_only_lo_and_nothing_forgiven(lo_host, build, link):
    command = [build.program("verbs_conformance"), "-multicast.*"]
    options = f"{link} --strict --explain --log why.txt"
    lo_host.run(lo_host.rdma(command, options), timeout=300)


@pytest.mark.slow
def test_soft_roce_agrees_but_for_its_known_departures(rxe_lab, build):
    lines = (HERE / "rxe-departures.txt").read_text().splitlines()
    excluded = [f"-{line}" for line in lines if line and not line.startswith("#")]
    rxe_lab.guest.run([build.program("verbs_conformance"), *excluded], timeout=600)
