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


def test_different_forgiven_mistakes_of_one_call_are_each_shown(lo_host):
    found = findings_of(lo_host, "habits.two_forgiven_mistakes_in_one_call",
                        ["--transport", "iwarp"])
    assert sorted(finding["text"] for finding in found) == [
        "a Read or atomic has IBV_SEND_INLINE",
        "an RDMA Read has 2 SGEs, and many iWARP adapters take only one"]


def test_findings_of_one_place_are_equal_only_if_just_their_numbers_differ(lo_host):
    inline, *unreliable = findings_of(lo_host, "habits.two_limits_from_one_place")
    assert "max_inline_data is 100" in inline["text"] and inline["count"] == 2
    assert ["UC" in finding["text"] for finding in unreliable] == [True, True]  # one for each end
