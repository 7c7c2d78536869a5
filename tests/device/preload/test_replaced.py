"""A region reaches the pages that were registered, or fails: never those that took their place."""

import ctypes.util

import pytest

from harness import need_root

ON_AN_OVERLAY = """
mkdir lower upper work merged
mount -t tmpfs none lower
mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work merged
cd merged
exec "$@"
"""


def replaced(host, case, options=""):
    return host.run(host.rdma([host.build.program("preload_replaced"), case], options))


@pytest.mark.parametrize("case", ["mappings", "window_and_local_use", "blocked_signals"])
def test_on_each_link(lo_host, link, case):
    assert replaced(lo_host, case, link).output == "passed\n"


@pytest.mark.parametrize("case", [
    "segment", "pages_that_stay", "the_break", "large_blocks", "main_arena", "thread_arena",
    "further_heap", "stack", "library", "cut_file", "many_regions", "emptied_file", "shared_memory",
    "advice_through_a_pidfd", "calls_that_fail", "other_ways_to_free", "main_arena_shrinks",
    "thread_arena_shrinks", "c11_stack", "through_a_handle"])
def test_each_way_of_giving_memory_back(lo_host, case):
    assert replaced(lo_host, case).output == "passed\n"


def with_library(host, case, library, place):
    """Runs the case with `library` preloaded before or after ours."""
    order = {"before": "$0:$LD_PRELOAD", "after": "$LD_PRELOAD:$0"}[place]
    command = ["sh", "-c", f'LD_PRELOAD={order} exec "$@"', library,
               host.build.program("preload_replaced"), case]
    return host.run(host.rdma(command)).output


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal", "c_malloc_debug"])
def test_other_allocators(lo_host, name, place):
    library = ctypes.util.find_library(name)
    if not library:
        pytest.skip(f"lib{name} is not installed")
    for case in "any_allocator", "mappings":
        assert with_library(lo_host, case, library, place) == "passed\n"


@pytest.mark.parametrize("shim, case, place", [
    ("header_shim", "realloc_for_a_shim", "before"), ("shim", "large_blocks", "before"),
    ("shim", "large_blocks", "after"), ("shim", "main_arena", "after")])
def test_shims_around_glibcs_malloc(lo_host, build, shim, case, place):
    library = build.dir / f"programs/plugins/libpreload_{shim}.so"
    assert with_library(lo_host, case, library, place) == "passed\n"


def test_a_file_on_an_overlay(lo_host):
    need_root("an overlay mount")
    command = lo_host.rdma([lo_host.build.program("preload_replaced"), "emptied_file"])
    assert lo_host.run(["unshare", "--mount", "sh", "-ec", ON_AN_OVERLAY, "sh", *command],
                       root=True).output == "passed\n"


def test_explain_names_the_cause(lo_host):
    assert "has been unmapped or replaced" in replaced(lo_host, "segment", "--explain").stderr
