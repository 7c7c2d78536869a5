"""`top` at a real site: TLS, tokens, redirects, queries that fail, and Slurm's host lists."""

import json
import shutil

import pytest

from harness import need
from monitor_helpers import HERE, Exporter

TOKEN = "eyJhbGciOi.s3cret-_~+/="


class Site:
    def __init__(self, host, **settings):
        shutil.copy(HERE / "site_server.py", host.dir)
        self.host = host
        self.process = host.start(["python3", "site_server.py", json.dumps(settings)])
        port = self.process.wait_for(r"ports (\d+) \d+\n")[1]
        self.url = f"{'https' if 'certificate' in settings else 'http'}://127.0.0.1:{port}"

    def top(self, *options, path="", status=0):
        return self.host.run(["verbena", "top", "--json", "--timeout", 60, "--prometheus",
                              self.url + path, *options], status=status)

    def report(self, *options, path=""):
        return json.loads(self.top(*options, path=path).stdout)

    def requests(self):
        return [json.loads(line) for line in self.process.stdout.splitlines()[1:]]


def test_a_private_ca(lo_host):
    need("openssl")
    lo_host.run("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
                "-subj /CN=site -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out ca.pem")
    site = Site(lo_host, certificate="ca.pem")
    assert "--ca-file" in site.top(status=1).stderr
    assert "no certificate" in site.top("--ca-file", "key.pem", status=1).stderr
    assert len(site.report("--ca-file", "ca.pem")["hosts"]) == 2
    assert "away from https" in site.top("--ca-file", "ca.pem", path="/away", status=1).stderr


def test_a_token_as_people_save_it(lo_host):
    site, file = Site(lo_host, token=TOKEN), lo_host.dir / "token"
    assert "--token-file" in site.top(status=1).stderr
    for form in ("{}", "\ufeff{}\r\n", "\n  {} \n\n", "Bearer {}\n", '"{}"\n',
                 "Authorization: Bearer {}"):
        file.write_bytes(form.format(TOKEN).encode())
        assert site.report("--token-file", file)["hosts"], form
    for wrong, message in ((f"{TOKEN}x".encode(), "token is refused"), (b"", "one line"),
                           (TOKEN.encode("utf-16"), "UTF-8"),
                           (f"{TOKEN}\nX-More: 1".encode(), "one line")):
        file.write_bytes(wrong)
        output = site.top("--token-file", file, status=1).output
        assert message in output and "s3cret" not in output


def test_credentials_follow_a_redirect_only_within_the_server(lo_host):
    (lo_host.dir / "token").write_text(TOKEN)
    options = "--token-file", "token", "--header", "X-Key: s3cret", "--header", "X-Tenant:hpc"
    site = Site(lo_host)
    assert site.report(*options, path="/moved")["hosts"]
    assert site.report(*options, path="/away")["hosts"]
    assert {(request["front"], *map(request["headers"].get, ("Authorization", "X-Key", "X-Tenant")))
            for request in site.requests()} == {
        (True, f"Bearer {TOKEN}", "s3cret", "hpc"), (False, None, None, None)}
    assert "too many redirects" in site.top(path="/loop", status=1).stderr
    assert "s3cret" not in site.top("--header", "X-Key s3cret", status=2).stderr


@pytest.mark.parametrize("settings, method", [({"longest_url": 4000}, "POST"),
                                              ({"no_post": True}, "GET")])
def test_long_queries(lo_host, settings, method):
    site = Site(lo_host, hosts=[f"gpu{n:03}.cluster.example" for n in range(200)], **settings)
    report = site.report("--hosts", "gpu[000-127]", path="/moved")
    assert len(report["hosts"]) == 128
    assert not any("failed" in line for line in report["not_seen"])
    assert [request["method"] for request in site.requests() if "gpu127" in request["query"]][
        -1] == method


@pytest.mark.parametrize("failing", ["receive_bytes", "verbena_host_info\n", "up == 0"])
def test_a_failed_query_costs_only_its_own_figures(lo_host, failing):
    site = Site(lo_host, fail=failing)
    report = site.report()
    assert [(port["per_second"]["tx_bytes"], port["per_second"]["rx_bytes"])
            for port in report["ports"]] == [
        (1000, None if failing == "receive_bytes" else 1000)] * 2
    assert any("query failed: too many samples" in line for line in report["not_seen"])


def test_a_server_that_answers_nothing_is_a_failure(lo_host):
    assert "too many samples" in Site(lo_host, fail="verbena").top(status=1).stderr


def test_warnings_and_silent_exporters_are_not_seen(lo_host):
    report = Site(lo_host, warning='store "eu" is down').report()
    assert sum('store "eu" is down' in line for line in report["not_seen"]) == 1
    silent = f"127.0.0.1:{lo_host.free_port()}"
    text = lo_host.run(["verbena", "top", "-i", 0.1, "--timeout", 60, "--exporter", silent,
                        Exporter(lo_host).instance]).stdout
    assert f"does not answer: 1 host ({silent})" in text.split("Not seen")[1]


def test_secrets_that_a_server_quotes_are_masked(lo_host):
    (lo_host.dir / "token").write_text(TOKEN)
    done = Site(lo_host, warning=f"{TOKEN} and s3cret-key of hpc are slow").top(
        "--token-file", "token", "--header", "X-Key: Basic s3cret-key ", "--header", "X-Org: hpc")
    assert "* and ********** of hpc are slow" in done.stdout and "s3cret" not in done.output


@pytest.mark.parametrize("link, older", [({"up": "1"}, True), ({"up": "1", "state": "4"}, False)])
def test_an_older_exporter_is_a_gap(lo_host, link, older):
    gaps = Site(lo_host, link=link).report()["not_seen"]
    assert any("older release: 2 ports" in line for line in gaps) == older


@pytest.mark.parametrize("hosts, absent", [
    ("node[1-2],r1n[08-09]", None), ("node[1-3]", "1 (node3)"),
    ("r[1-2]n[08-10]", "4 (such as r1n10)"),
    ("node[1-99999999999]", "at least 99998 (such as node3)")])
def test_listed_hosts_that_nobody_reports_are_not_seen(lo_host, hosts, absent):
    site = Site(lo_host, hosts=["node1", "node2.example", "r1n08", "r1n09"])
    assert [line.partition(": ")[2] for line in site.report("--hosts", hosts)["not_seen"]
            if "--hosts names" in line] == ([absent] if absent else [])


NAMES = ("node1 node2 node3 node9 node12 node13 node03 node010 r1n01 r1n1 r2n16 r3n01 login "
         "gpu7.example").split()


def test_slurms_host_lists(lo_host):
    site = Site(lo_host, hosts=NAMES)
    for hosts, chosen, remark in [
        ("node[1-12]", "node1 node2 node3 node9 node12", "is read as a Slurm host list"),
        ("node[1-3]", "node1 node2 node3", None),
        ("node[9-12]", "node9 node12", None),
        ("node[01-12]", "node03 node12", "is read as a Slurm host list"),
        ("node[001-010,2],login", "node010 node2 login", None),
        ("r[1-2]n[01-16]", "r1n01 r2n16", "is read as a Slurm host list"),
        (" node1, gpu[5-999999999999]\nlogin\r\n", "node1 gpu7.example login", None),
        ("node[12]", "node1 node2", "is read as a regular expression"),
        ("^node[1-12]$", "node1 node2", "[1-12] is 1 or 2"),
        ("node1.*", "node1 node12 node13", None),
    ]:
        done = site.top("--hosts", hosts)
        assert {host["host"] for host in json.loads(done.stdout)["hosts"]} == set(chosen.split())
        assert remark in done.stderr if remark else not done.stderr, hosts
    assert "lower number" in site.top("--hosts", "node[10-1]", status=2).stderr
