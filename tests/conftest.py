"""The tiers, the fixtures and the reporting that all end-to-end tests share."""

import collections
import signal
import sys
from pathlib import Path

import pytest

from harness import Build, Lab, Network, Unavailable
from harness.device import LINKS
from harness.watcher import Watcher

LEFT_OUT = {"test": {"ci", "slow"}, "ci": {"slow"}, "all": set()}


def pytest_addoption(parser):
    parser.addoption("--tier", choices=LEFT_OUT, default="test",
                     help="test: unmarked tests; ci: those marked ci too; all: everything")
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption("--skip-report", metavar="FILE", help="also write the reasons for skips here")


def pytest_configure():
    # Lets the fixtures end their guests and daemons when the run is terminated.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_collect_file(file_path):
    """Lets a test import the helpers that lie beside it."""
    if file_path.name.startswith("test_") and str(file_path.parent) not in sys.path:
        sys.path.append(str(file_path.parent))


def pytest_generate_tests(metafunc):
    """A test marked `watched` also runs under check and under trace."""
    if mark := metafunc.definition.get_closest_marker("watched"):
        tier = pytest.mark.ci if mark.kwargs.get("ci") else pytest.mark.slow
        metafunc.parametrize("watcher", [
            pytest.param(None, id="run"), pytest.param("check", id="under_check", marks=tier),
            pytest.param("trace", id="under_trace", marks=pytest.mark.slow)], indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item):
    """Runs once the test itself has passed."""
    if watcher := getattr(item, "funcargs", {}).get("watcher"):
        watcher.judge(item.get_closest_marker("watched").kwargs.get("warnings"))


def pytest_collection_modifyitems(config, items):
    if config.option.markexpr:
        return
    left_out = LEFT_OUT[config.option.tier]
    dropped = {item for item in items if left_out & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_sessionfinish(session):
    """A folder may have no test in this tier."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and \
            reporter.stats.keys() & {"deselected", "skipped"}:
        session.exitstatus = pytest.ExitCode.OK


def forbid_skip(config, report):
    if report.skipped and config.option.no_skips and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"no test may be skipped in this run: {report.longrepr[2]}"


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    forbid_skip(collector.config, (yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Adds what the test's other processes printed to a failure."""
    report = (yield).get_result()
    if report.failed and report.when == "call":
        machines = [value.guest for value in item.funcargs.values() if isinstance(value, Lab)]
        machines += item.funcargs["network"].hosts if "network" in item.funcargs else []
        for machine in machines:
            if machine.processes:
                text = "\n".join(map(repr, machine.processes[-6:]))
                report.sections.append((f"last processes on {machine.address}", text))
    forbid_skip(item.config, report)


def pytest_terminal_summary(terminalreporter, config):
    reasons = collections.Counter((report.fspath, report.longrepr[2].removeprefix("Skipped: "))
                                  for report in terminalreporter.stats.get("skipped", []))
    text = "".join(f"SKIPPED {count} in {file}: {reason}\n"
                   for (file, reason), count in reasons.items())
    terminalreporter.write(text)
    if config.option.skip_report:
        Path(config.option.skip_report).write_text(text)


@pytest.fixture(scope="session")
def build():
    staged = Build()
    yield staged
    staged.close()


@pytest.fixture(autouse=True)
def watcher(request):
    """What stands in for `verbena run`, or None."""
    if not getattr(request, "param", None):
        yield None
        return
    finds = list(request.node.iter_markers("finds"))
    made = Watcher(request.getfixturevalue("build"), request.param,
                   [name for mark in finds for name in mark.args],
                   [name for mark in finds for name in mark.kwargs.get("maybe", ())])
    yield made
    print(made.reports)
    made.close()


@pytest.fixture
def network(build, watcher):
    with Network(build, watcher) as made:
        yield made


@pytest.fixture
def workdir(network):
    """Where the hosts' programs run. Unlike tmp_path, the unprivileged user can write to it."""
    return network.dir


@pytest.fixture
def lo_host(network):
    """A host with only `lo`. It never skips."""
    return network.loopback_host()


@pytest.fixture
def veth_host(network):
    """A host whose main address is on a 1500-byte veth, with IPv6."""
    return network.host()


@pytest.fixture
def host(network):
    """`veth_host` where a namespace can be made, and plain loopback elsewhere. It never skips."""
    try:
        return network.host()
    except Unavailable:
        return network.loopback_host()


@pytest.fixture
def two_hosts(network):
    return network.host(), network.host()


@pytest.fixture(params=LINKS.values(), ids=LINKS)
def link(request):
    """The options of `verbena run` for each link within one host."""
    return request.param


@pytest.fixture(scope="session")
def labs():
    """Boots each driver's lab when it is first asked for."""
    booted = {}

    def get(driver):
        if driver not in booted:
            booted[driver] = Lab(driver)
        return booted[driver]

    yield get
    for lab in booted.values():
        lab.close()


@pytest.fixture
def rxe_lab(labs, network):
    yield labs("rxe").join(network)
    labs("rxe").guest.stop_processes()


@pytest.fixture
def siw_lab(labs, network):
    yield labs("siw").join(network)
    labs("siw").guest.stop_processes()
