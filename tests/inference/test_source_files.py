"""Which files `predict` takes for its source, and what it says of the others."""

import csv
import os
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

import detector
from detector.runtime.log import log

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="links need privileges there")


def photo(name, format=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 30), "grey").save(name, format)


@pytest.fixture
def counted(run, trained):
    """Return the names in counts.csv."""

    def counted(source, output="out"):
        run("predict", f"checkpoint={trained}", f"source={source}", f"output={output}")
        with Path(output, "counts.csv").open(encoding="utf-8-sig", newline="") as file:
            return [row["file_name"] for row in csv.DictReader(file)]

    return counted


@pytest.mark.parametrize("source", ["q", "q/**", "q/**/*.jpg", "q/**/**/*.jpg"])
def test_links_are_followed_without_loops_or_duplicates(counted, source):
    for name in ("q/real/a.jpg", "q/.hidden/c.jpg", "far/away/b.jpg", "far/above.jpg", "beside.jpg"):
        photo(name)
    links = {"up": "..", "real/up": "..", "real/top": "../..", "self": "self", "here": ".", "alias": "real"}
    links |= {"one": "../far/away", "two": "../far/away", "one/up": "..", "one/back": "../../q", "0.jpg": "real/a.jpg"}
    for name, target in links.items():
        Path("q", name).symlink_to(target)
    os.mkfifo("q/pipe.jpg")
    assert counted(source) == ["one/b.jpg", "real/a.jpg"]


@pytest.mark.parametrize("source", [".", "**/*.jpg"])
def test_our_outputs_are_sources_only_if_named(counted, run, trained, source):
    photo("a.jpg"), photo("more/b.jpg")
    for output in ("found", "found", "second", "more"):
        assert counted(source, output) == ["a.jpg", "more/b.jpg"]
    assert counted("found/pictures") == ["a.jpg", "more/b.jpg"]
    assert "source=found/pictures" in run("predict", f"checkpoint={trained}", "source=found", status=2)


def test_a_source_that_is_its_own_output_keeps_and_counts_its_pictures(counted, run, trained):
    photo("q/a.jpg"), photo("q/pictures/b.jpg")
    original = Path("q/pictures/b.jpg").read_bytes()
    assert counted("q", "q") == counted("q", "q") == ["a.jpg", "pictures/b.jpg"]
    photo("q/b.jpg")
    printed = run("predict", f"checkpoint={trained}", "source=q", "output=q", status=2)
    assert "q/pictures/b.jpg is not from an earlier predict" in printed
    assert Path("q/pictures/b.jpg").read_bytes() == original


def test_no_picture_of_an_earlier_result_stays(counted):
    photo("first/inner/a.jpg"), photo("second/b.jpg")
    counted("first"), counted("second")
    assert [path.name for path in Path("out/pictures").iterdir()] == ["b.jpg"]


def test_heif_and_jpeg_2000_are_found(counted):
    pytest.importorskip("pi_heif")
    photo("q/a.jp2")
    shutil.copy(Path(__file__).parents[1] / "portable/turned.heic", "q/IMG_1.HEIC")
    assert counted("q") == ["IMG_1.HEIC", "a.jp2"]
    assert Image.open("out/pictures/IMG_1.HEIC.jpg").size == (320, 480)


def test_what_may_be_a_picture_and_is_not_read_is_counted(run, trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    photo("q/a.jpg"), photo("q/b.dng", "TIFF"), photo("q/download", "JPEG")
    for name in ("c.CR3", "d.HEIC", "e.jxl", "a.txt", "notes.md", "._a.jpg"):
        Path("q", name).write_text("anything")
    *_, raw, heif, other, count, error = run("predict", f"checkpoint={trained}", "source=q", status=2).splitlines()
    assert raw.startswith("Skipped 2: q/b.dng, q/c.CR3.") and "raw files" in raw
    assert heif.startswith("Skipped 1: q/d.HEIC.") and heif.endswith("pip install pi-heif")
    assert other.startswith("Skipped 2: q/download, q/e.jxl.")
    assert "in 1 image." in count and "skipped 5 files" in error

    assert "raw files are not read" in run("predict", f"checkpoint={trained}", "source=q/b.dng", status=2)
    run("predict", f"checkpoint={trained}", "source=q/download")
    warnings = []
    monkeypatch.setattr(log, "warning", warnings.append)
    assert len(detector.predict(trained, "q")) == 1 and warnings == [raw, heif, other]
