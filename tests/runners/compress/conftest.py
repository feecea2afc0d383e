import pytest

from runners.compress import bench, planning


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(bench, "MOST_SECONDS", 0.01)


@pytest.fixture
def script(monkeypatch):
    """Let the search try these candidates. An exception among them is raised in its turn."""

    def follow(*candidates):
        planners = []

        def following(planner, _time_left):
            planners.append(planner)
            if isinstance(found := [*candidates, None][len(planner.findings)], BaseException):
                raise found
            return found

        monkeypatch.setattr(planning.Planner, "next", following)
        return planners

    return follow
