from pathlib import Path

from models.kernels import build
from models.kernels.build import library  # as it is before the tests share one cache


def test_a_damaged_library_or_another_compiler_is_built_anew(monkeypatch):
    builds = iter([b"first build", b"second build", b"other compiler"])
    monkeypatch.setattr(build, "compiled", lambda kind, flags: next(builds))
    path = library("training", (), Path("cache"))
    assert library("training", (), Path("cache")) == path
    path.write_bytes(b"first")
    assert library("training", (), Path("cache")).read_bytes() == b"second build"
    monkeypatch.setenv("CC", "clang")
    assert library("training", (), Path("cache")).read_bytes() == b"other compiler"
