import pytest

from tests.support.keelson import faulty
from tests.support.web import Web


@pytest.fixture
def web(keelson):
    """A client of a host that was started on demand, with the fault server `a` behind it."""
    with Web(keelson.configure({"a": faulty("a")})) as client:
        yield client
    assert "Traceback" not in (keelson.home / "logs" / "host.log").read_text()
