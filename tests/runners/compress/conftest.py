import pytest

from runners.compress import artifact, propose


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(artifact, "MOST_SECONDS", 0.01)


@pytest.fixture
def script(monkeypatch):
    """Let the search try these candidates. An exception among them is raised in its turn."""

    def follow(*candidates):
        proposers = []

        def following(proposer, _time_left):
            proposers.append(proposer)
            if isinstance(found := [*candidates, None][len(proposer.trials)], BaseException):
                raise found
            return found

        monkeypatch.setattr(propose.Proposer, "next", following)
        return proposers

    return follow
