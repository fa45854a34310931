import pytest

from .versions import unpack_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The first release, as a `Version`."""
    return unpack_release(tmp_path_factory.mktemp("release"))
