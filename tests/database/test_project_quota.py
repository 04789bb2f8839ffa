from keelson_mcp.database.project_quota import FLOOR_COUNT, surplus


def entries(**counts):
    """The first project's are the newest."""
    return [(f"{project}{n}", project, 10) for project, count in counts.items() for n in range(count)]


def test_the_project_that_holds_the_most_loses_its_oldest():
    assert surplus(entries(a=60, b=40), each=200, in_all=98, max_bytes=1000) == ["a59", "a58"]
    assert surplus(entries(a=60, b=40), each=200, in_all=200, max_bytes=980) == ["a59", "a58"]
    assert surplus(entries(a=3, b=5), each=4, in_all=200, max_bytes=1000) == ["b4"]


def test_no_number_of_other_projects_takes_a_floor():
    crowd = entries(**{f"p{n}-": 30 for n in range(50)}, quiet=FLOOR_COUNT)
    dropped = surplus(crowd, each=200, in_all=100, max_bytes=1000)
    assert len(dropped) == 50 * (30 - FLOOR_COUNT) and not any("quiet" in key for key in dropped)


def test_a_project_s_newest_stays_at_any_size():
    assert surplus(
        [("new", "a", 900), ("old", "a", 900), ("only", "b", 900)], each=9, in_all=9, max_bytes=1
    ) == ["old"]
