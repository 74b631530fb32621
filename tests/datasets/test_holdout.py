import hashlib
import shutil

import numpy as np
import pytest
from PIL import Image

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.training.checkpoints import read_run

RENAMINGS = {
    "as saved": lambda name: name,
    "without folders": lambda name: name.rpartition("/")[2],
    "Roboflow": lambda name: f"{name.rpartition('/')[2][:-4]}_jpg.rf.{digest(name)}.jpg",
    "Label Studio": lambda name: f"{digest(name)[:8]}-{name.rpartition('/')[2]}",
    "cut by Roboflow": lambda name: f"{name.partition('.')[0]}_mp4-{name[-8:-4]}_jpg.rf.{digest(name)}.jpg",
}


def digest(name):
    return hashlib.md5(name.encode()).hexdigest()


@pytest.fixture
def held(write, write_image, load, tmp_path):
    """The names that are held out of a set of these images. Those that do not exist yet are noise."""

    def held(names, folder="set", seed=0, label=lambda name: "object", **keys):
        rows = [f"{name},{label(name)},0,0,2,2" if label(name) else f"{name},,,,," for name in names]
        write(f"{folder}/boxes.csv", "\n".join(["file,class,x1,y1,x2,y2", *rows]))
        for name in names:
            if not (tmp_path / folder / name).exists():
                write_image(f"{folder}/{name}", (16, 16))
        splits = load(folder, seed, **keys)
        assert len(splits.train) + len(splits.val) == len(names) and splits.train.labelled and splits.val.labelled
        again = load_val(DataConfig(train=str(tmp_path / folder), **keys), splits.train.classes, seed)[0]
        assert again.paths.tolist() == splits.val.paths.tolist()
        return {splits.val.path(index).relative_to(tmp_path / folder).as_posix() for index in range(len(again))}

    return held


@pytest.fixture
def film(tmp_path):
    """Save clips of a dot that crosses a scene. Return each frame's clip and number by its name."""

    def film(clips, frames, rename=RENAMINGS["as saved"]):
        saved = {}
        for clip in range(clips):
            scene = np.random.default_rng(clip).integers(0, 200, (4, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
            for number in range(frames):
                name, pixels = rename(f"road{clip}.mp4/road{clip}_{number:06d}.jpg"), scene.copy()
                pixels[10:14, number : number + 4] = 255
                (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(tmp_path / "set" / name)
                saved[name] = clip, number
        return dict(sorted(saved.items(), key=lambda item: digest(item[0])))

    return film


@pytest.mark.parametrize("rename", RENAMINGS)
def test_whole_clips_are_held_out(film, held, rename):
    frames = film(8, 6, RENAMINGS[rename])
    val = {frames[name] for name in held(frames)}
    assert len(val) in (6, 12) and val == {(clip, number) for clip, _ in val for number in range(6)}


@pytest.mark.parametrize("rename", RENAMINGS)
def test_of_few_clips_the_end_of_each_is_held_out(film, held, rename):
    frames = film(2, 30, RENAMINGS[rename])
    assert {frames[name] for name in held(frames)} == {(clip, number) for clip in (0, 1) for number in (27, 28, 29)}


def test_the_stretch_has_boxes(film, held):
    frames = film(1, 40)
    val = held(frames, label=lambda name: "car" * (frames[name][1] < 20))
    assert {frames[name][1] for name in val} == {19, 20, 21, 22}


def test_no_class_goes_to_val_with_its_only_clip(film, held):
    frames = film(6, 10)
    val = held(frames, label=lambda name: f"class{frames[name][0]}")
    assert {frames[name] for name in val} == {(clip, 9) for clip in range(6)}


def test_frames_at_a_stride_need_not_look_alike(held):
    assert held([f"drone_{25 * number:06d}.jpg" for number in range(20)]) == {"drone_000450.jpg", "drone_000475.jpg"}


def test_photos_beside_a_clip_go_by_their_names(film, held):
    frames, photos = film(1, 20), [f"{number}.png" for number in range(40)]
    assert held([*frames, *photos]) == held(photos, "photos") | {name for name in frames if frames[name][1] >= 18}


@pytest.mark.parametrize("form", ["IMG_{:04}.jpg", "IMG_{:06}.jpg", "IMG_20240101_12{:04}.jpg", "v1.2/{:06}.jpg"])
def test_numbered_photos_are_no_clip(held, form):
    names = [form.format(number) for number in range(50)]
    assert held(names) == held(names, holdout="name")


def test_photos_from_one_stand_are_no_clip(held, tmp_path):
    names, random = [f"part_{number:06}.png" for number in range(40)], np.random.default_rng(0)
    (tmp_path / "set").mkdir()
    for name in names:
        pixels, (x, y) = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (64, 1)), random.integers(0, 44, 2)
        pixels[y : y + 20, x : x + 20] = random.integers(0, 256, (20, 20))
        Image.fromarray(pixels).save(tmp_path / "set" / name)
    assert held(names) == held(names, holdout="name")


def test_the_rule_of_stored_runs_knows_no_clips(film, held):
    frames = film(1, 30)
    assert {frames[name][1] for name in held(frames, holdout="name")} == {11, 14}  # their names' hashes are under 0.1


def test_copies_stay_together_with_their_labels(held, write_image, tmp_path):
    for number in range(60):
        shutil.copyfile(write_image(f"set/{number}.png", (16, 16)), tmp_path / f"set/copy of {number}.png")
    names = [f"{number}.png" for number in range(60)]
    val = held(names + [f"copy of {name}" for name in names], label=lambda name: "dog" if "copy" in name else "cat")
    assert val == {f"{prefix}{name}" for name in held(names, "alone") for prefix in ("", "copy of ")}


def test_the_tenth_stays_when_the_set_grows_or_moves(held):
    names = [f"{number}.png" for number in range(300)]
    before, after = held(names[:200]), held(names[::-1], "moved", seed=5)
    assert before == after & set(names[:200])
    assert 20 <= len(after) <= 40


def test_augmented_copies_stay_together(held):
    val = held([f"{picture}_jpg.rf.{copy}.png" for picture in range(30) for copy in "ab"])
    assert val and {name.replace(".rf.a", ".rf.b") for name in val} < val
    assert len(val) == 2 * len({name.partition(".")[0] for name in val})


@pytest.mark.parametrize("names", [["a.png", "b.png"], ["x.rf.1.png", "x.rf.2.png"]])
def test_each_side_of_a_tiny_set_gets_boxes(held, names):
    assert len(held(names)) == 1


def test_a_run_of_the_first_release_keeps_its_rule(trained, tmp_path):
    shutil.copyfile(trained.parent / "config.yaml", tmp_path / "config.yaml")
    for folder in (trained.parent, tmp_path):
        config, _ = read_run(folder)
        assert (config.data.holdout, config.model.contrast) == ("seed", None)
