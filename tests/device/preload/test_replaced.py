"""A region reaches the pages that were registered, or fails: never those that took their place."""

import pytest


def replaced(host, case, options=""):
    return host.run(host.rdma([host.build.program("preload_replaced"), case], options))


@pytest.mark.parametrize("case", ["mappings", "window_and_local_use", "blocked_signals"])
def test_on_each_link(lo_host, link, case):
    assert replaced(lo_host, case, link).output == "passed\n"


@pytest.mark.parametrize("case", [
    "segment", "pages_that_stay", "the_break", "large_blocks", "main_arena", "thread_arena",
    "further_heap", "stack", "library", "cut_file", "many_regions"])
def test_each_way_of_giving_memory_back(lo_host, case):
    assert replaced(lo_host, case).output == "passed\n"


def test_explain_names_the_cause(lo_host):
    assert "has been unmapped or replaced" in replaced(lo_host, "segment", "--explain").stderr
