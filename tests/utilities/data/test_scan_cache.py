"""A folder is scanned once for as long as it stays the same."""

import os
import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support.image_folders import ROOT, read_with_notices, write
from utilities.data.folder import scan as scanning
from utilities.data.folder.scan import scan


@pytest.fixture
def scans(monkeypatch):
    """Counts the real scans, on a file system whose clock ticks at least every 20 ms."""
    monkeypatch.setattr(scanning, "LONGEST_TICK_NS", 20_000_000)
    monkeypatch.setattr(scanning, "_scan_afresh", Mock(wraps=scanning._scan_afresh))
    return scanning._scan_afresh


def settled_scan():
    time.sleep(0.03)
    return scan(ROOT)


def test_callers_share_one_scan_and_cannot_change_it_for_each_other(scans):
    write("cat", "dog")
    settled_scan().splits["train"].clear()
    scan(ROOT).warnings.append("of another caller")
    content, notices = read_with_notices()
    assert (scans.call_count, len(content.splits["train"].labels)) == (1, 7)
    assert "another caller" not in notices
    assert list(scan(ROOT, whole=True).splits) == ["test"]


@pytest.mark.parametrize(
    "change",
    [
        lambda: write("cat/deep/new.ppm"),
        lambda: os.remove(ROOT / "cat/deep/0.ppm"),
        lambda: os.rename(ROOT / "dog", ROOT / "wolf"),
        lambda: shutil.copytree(ROOT / "dog", "disk"),
    ],
    ids=["added", "removed", "renamed", "link mended"],
)
def test_a_change_is_seen(scans, change):
    write("cat/deep", "dog")
    (ROOT / "owl").symlink_to(Path("disk").absolute())
    before = settled_scan().splits
    change()
    assert scan(ROOT).splits != before


def test_an_edited_table_is_seen(scans):
    write("images")
    rows = "image,label\n0,cat\n1,cat\n2,dog\n3,dog\n4,dog\n"
    (ROOT / "labels.csv").write_text(rows)
    assert settled_scan().class_names == ("cat", "dog")
    (ROOT / "labels.csv").write_text(rows.replace("dog", "fox"))
    assert scan(ROOT).class_names == ("cat", "fox")


def test_a_folder_that_has_only_just_changed_is_scanned_again(scans, monkeypatch):
    monkeypatch.setattr(scanning, "LONGEST_TICK_NS", 3600 * 10**9)
    write("cat", "dog")
    assert scan(ROOT).splits == scan(ROOT).splits and scans.call_count == 2
