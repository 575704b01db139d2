import pytest

from tests.distributed.ranks import started


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with started(2, tmp_path_factory.mktemp("two_ranks")) as run:
        yield run


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory):
    with started(4, tmp_path_factory.mktemp("four_ranks")) as run:
        yield run
