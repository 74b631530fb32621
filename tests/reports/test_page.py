import json
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

from detector.config.model import ModelConfig
from detector.inference.evaluate import REPORT_NAMES, write_report
from detector.runtime.outputs import Outputs
from detector.scoring.coco_metrics import score_and_match
from tests.scoring.scenes import scene


def parse(path):
    """The page as an element tree. A tag that is closed out of turn fails."""
    tree = TreeBuilder()

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tree.start(tag, dict(attributes))
            if tag in ("meta", "img"):
                tree.end(tag)

        def handle_endtag(self, tag):
            assert tree.end(tag).tag == tag

        def handle_data(self, data):
            tree.data(data)

    Parser().feed(path.read_text(encoding="utf-8"))
    return tree.close()


def report(val, detections, folder):
    with Outputs(folder, "eval", REPORT_NAMES) as outputs:
        write_report(val, *score_and_match(val, detections, 100), outputs, ModelConfig())
    return parse(folder / "report.html")


def test_each_kind_of_suspect_is_shown_with_its_boxes(tmp_path, shapes):
    truth = [(0, 0), (0, 50), (0, 100), *((index % 2, 1000 + 30 * index) for index in range(20))]
    found = [(1, 0, 0.9), (0, 25, 0.9), (0, 109, 0.9), *((*row, 0.9) for row in truth[3:])]
    val, found = scene(truth, found, path=str(min(shapes.glob("val/*.jpg"))))
    val.sizes[:] = 0
    shown = {
        " ".join("".join(figure.find("figcaption").itertext()).split()[:-1]): [
            box.get("class") for box in figure.findall("div/div")
        ]
        for figure in report(val, found, tmp_path).findall(".//div[@class='crops']/figure")
    }
    assert shown == {
        "wrong class? found b 0.90, labelled a": ["box label", "box found"],
        "missing? found a 0.90": ["box found"],
        "label on nothing? labelled a": ["box label"],
        "shifted? found a 0.90": ["box label", "box found"],
    }


def test_a_results_file_gets_the_same_report_with_pictures_where_the_images_are(run, trained, shapes, tmp_path):
    run("eval", f"checkpoint={trained}", f"data.val={shapes / 'val.json'}", "device=cpu", "output=model")
    rows = json.loads((tmp_path / "model/detections.json").read_text())
    (tmp_path / "few.json").write_text(json.dumps(rows[len(rows) // 2 :]))
    (tmp_path / "moved.json").write_bytes((shapes / "val.json").read_bytes())
    for name, results, val in [
        ("same", "model/detections.json", shapes / "val.json"),
        ("few", "few.json", shapes / "val.json"),
        ("blind", "few.json", "moved.json"),
    ]:
        run("eval", f"detections={results}", f"data.val={val}", f"output={name}")
    assert (tmp_path / "same/errors.json").read_text() == (tmp_path / "model/errors.json").read_text()
    few, blind = ((tmp_path / name / "report.html").read_text() for name in ("few", "blind"))
    assert "image/jpeg" in few and "image/jpeg" not in blind and "data.val_images" in blind


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path, shapes):
    names = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "{{ 7 * 7 }} &amp; 猫", "background"]
    (image := tmp_path / "<b>'a\udcff\" onload=x.jpg").write_bytes(next(shapes.glob("val/*.jpg")).read_bytes())
    val, found = scene(
        [(i, 25 * i) for i in range(4)], [((i + i % 2) % 4, 25 * i, 0.9) for i in range(4)], names, str(image)
    )
    val.sizes[:] = 0
    page = report(val, found, tmp_path)
    assert set(names) <= {tag.text for tag in page.iter("bdi")} and "<b>'a" in "".join(page.itertext())
    assert page.findall(".//div[@class='box wrong']") and all(tag.get("src")[:5] == "data:" for tag in page.iter("img"))
    assert not {"script", "link", "iframe", "a"} & {tag.tag for tag in page.iter()}
    assert not any(name.startswith("on") for tag in page.iter() for name in tag.attrib)
    assert json.loads((tmp_path / "errors.json").read_bytes())["classes"] == names


@pytest.mark.parametrize("found", [[], [(0, 500, 0.0)]], ids=["none", "no hit"])
def test_a_report_without_a_single_hit(tmp_path, found):
    report(*scene([(0, 0)], found), tmp_path)
    confusion = json.loads((tmp_path / "errors.json").read_text())["confusion"]
    assert confusion == [[0, 0, 1], [0, 0, 0], [len(found), 0, 0]]


def test_with_1203_classes_the_page_shows_the_most_confused_and_stays_small(tmp_path):
    names = [f"class {i}" for i in range(1203)]
    found = [(i if i < 1190 else i - 1, 30 * i, 0.9) for i in range(1203)]
    page = report(*scene([(i, 30 * i) for i in range(1203)], found, names), tmp_path)
    matrix = page.find(".//table[@class='matrix']")
    shown = [tag.text for tag in matrix.findall("thead//bdi")]
    assert shown[-3:] == ["class 1202", "1,183 others", "background"] and len(shown) == 22
    assert sum(int(cell.text or 0) for cell in matrix.iter("td")) == 1203
    assert (tmp_path / "report.html").stat().st_size < 600_000
