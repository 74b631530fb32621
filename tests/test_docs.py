"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_its_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.slow
def test_the_python_page_runs(tmp_path):
    script = "\n".join(blocks("docs/python.md", "python"))
    assert '"epochs": 3' in script
    script = script.replace('"epochs": 3', '"steps": 2').replace('"onnx"', '"safetensors"')  # tracing has its own tests
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert all((tmp_path / name).is_file() for name in ("first.png", "out/model.safetensors", "mine.pt"))


@pytest.mark.slow
def test_the_walk_from_data_to_deployment_runs(run, trained, shapes, tmp_path):
    for split, source in (("train", "train"), ("valid", "val"), ("test", "val")):
        folder = shutil.copytree(shapes / source, tmp_path / "my_export" / split)
        (folder / "_annotations.coco.json").write_text(
            (shapes / f"{source}.json").read_text().replace(f"{source}/", "")
        )
    shutil.copytree(shapes / "val", tmp_path / "new_photos")
    for path in (tmp_path / "new_photos").iterdir():
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    lines = "".join(blocks("docs/walkthrough.md", "sh")).replace("format=onnx", "format=safetensors").splitlines()
    for command, *arguments in (shlex.split(line, comments=True)[1:] for line in lines if line.startswith("detector ")):
        smaller = []
        if command == "train":  # the stored model stands in for half an hour of training
            smaller = [
                "device=cpu",
                "data.workers=0",
                "train.steps=2",
                *[f"weights={trained}"] * (not Path("run").exists()),
            ]
        run(command, *arguments, *smaller)
    assert all(
        (tmp_path / name).is_file()
        for name in ("scores/test/metrics.json", "shipped/model.safetensors", "compared/comparison.json")
    )
