"""Published servers give the same results and files behind the host as without it, or the plan says why."""

import pytest

from tests.published.comparison import differences
from tests.published.servers import SERVERS
from tests.published.services import SERVICES
from tests.published.trial import Trial

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(params=SERVERS, ids=lambda server: server.id)
def trial(request, keelson):
    with SERVICES[request.param.service]() as port:
        yield Trial(keelson, request.param, port)


def described(found):
    return "\n".join(f"{key} differs (- is the direct run):\n{diff}" for key, diff in found.items())


def test_through_the_host(trial):
    direct, hosted = trial.direct(), trial.hosted()
    found, disclosed = differences(direct.record, hosted.record), trial.server.disclosed or {}
    report = "\n".join([hosted.plan, *(f"Asked at {text}" for text in hosted.questions), described(found)])
    expected = sorted(disclosed.get("differs", [])), trial.server.questions
    if (sorted(found), len(hosted.questions)) != expected:
        if varying := differences(direct.record, trial.direct().record):
            report += f"\nTwo direct runs differ too. See its `varies` and `ignores`:\n{described(varying)}"
        pytest.fail(f"Expected these differences and so many questions: {expected}\n{report}", pytrace=False)
    if disclosed:
        assert disclosed["plan"] in " ".join(hosted.plan.split())
