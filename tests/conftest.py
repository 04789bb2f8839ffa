import os
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.keelson import Keelson  # noqa: E402
from tests.support.search import search  # noqa: E402, F401

os.environ["HF_HUB_OFFLINE"] = "1"  # No host inside a test downloads a model of its own.
# A shell starts a background job with Ctrl-C ignored, and the product under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out slow tests, and those that run the CLI.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        slow = {item for item in items if item.get_closest_marker("slow") or "keelson" in item.fixturenames}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has to run everything, so there a skipped test fails."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"CI may skip no test. {report.longrepr[-1]}"
    return report


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def keelson(tmp_path_factory):
    """The product in a scratch folder. Its host and clients end with the test."""
    product = Keelson(tmp_path_factory.mktemp("k"))
    yield product
    product.close()
