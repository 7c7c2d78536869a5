import pytest


@pytest.fixture
def stage(lo_host):
    from iwarp_peer import Stage  # this folder joins the path when its tests are collected

    made = Stage(lo_host)
    with made.cleanup:
        yield made
