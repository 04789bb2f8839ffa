from datetime import datetime

import pytest

from keelson_mcp.features.schedules.cron import Cron


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("expression", "after", "expected"),
    [
        ("@daily", "2027-07-01T12:00Z", "2027-07-02T00:00-04:00"),
        ("30 2 * * *", "2027-03-14T01:00-05:00", "2027-03-14T03:00-04:00"),
        ("30 1 * * *", "2027-11-07T01:00-04:00", "2027-11-07T01:30-04:00"),
        ("30 1 * * *", "2027-11-07T01:30-04:00", "2027-11-08T01:30-05:00"),
        ("30 1 * * *", "2027-11-07T01:10-05:00", "2027-11-08T01:30-05:00"),
        ("30 * * * *", "2027-11-07T01:30-04:00", "2027-11-07T01:30-05:00"),
    ],
)
def test_times_follow_the_zone_through_its_changes(expression, after, expected):
    assert Cron(expression, "America/New_York").next_after(at(after)) == at(expected)


@pytest.mark.parametrize(
    ("now", "missed"), [("09:00:00", 0), ("09:00:59", 0), ("09:20:00", 1), ("12:00:05", 3), ("12:30:00", 4)]
)
def test_times_that_are_long_past_count_as_missed(now, missed):
    assert Cron("@hourly", "UTC").missed(at("2027-05-01T09:00Z"), at(f"2027-05-01T{now}Z")) == missed
