"""What follows from a finding is not reported again."""

from subjects import cases, run_check


def findings_of(host, name, options=()):
    return run_check(host, next(case for case in cases() if case.name == name), options)[1]


def test_only_the_region_that_passes_the_limit_is_named(lo_host):
    (finding,) = findings_of(lo_host, "habits.small_regions_add_up")
    assert (finding["rule"], finding["count"]) == ("memlock", 1)


def test_a_server_that_grants_the_clients_read_depth_is_not_blamed(lo_host):
    (finding,) = findings_of(lo_host, "habits.too_many_reads", ["--transport", "iwarp"])
    assert finding["text"].startswith("rdma_connect: initiator_depth is 16")
