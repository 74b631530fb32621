import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_splits, load_val
from detector.errors import UserError
from detector.loading.decoding import DecodedImage


@pytest.mark.parametrize(
    ("files", "images", "val"),
    [
        ("{}/_annotations.coco.json", "{}", "valid"),
        ("{}/labels.json", "{}/data", "validation"),
        ("annotations/instances_{}2017.json", "{}2017", "val"),
        ("annotations/{}.json", "images/{}", "val"),
        ("{}.json", "{}/images", "val"),
    ],
)
@pytest.mark.parametrize("named", ["folder", "file", "file and images"])
def test_an_exports_own_validation_split(coco, write, write_image, load, tmp_path, files, images, val, named):
    for split in ("train", val):  # the images of both have the same names
        write(files.format(split), coco)
        write_image(f"{images.format(split)}/a.jpg"), write_image(f"{images.format(split)}/b.jpg")
    write("annotations/captions_train2017.json" if "2017" in files else "README.txt", {})
    keys = {"images": images.format("train")} if "images" in named else {}
    splits = load("." if named == "folder" else files.format("train"), **keys)
    assert splits.train.path(0).samefile(tmp_path / images.format("train") / "a.jpg")
    assert splits.val.path(0).samefile(tmp_path / images.format(val) / "a.jpg")
    assert len(splits.problems) == 1 and "own split" in splits.problems[0]
    assert load_val(DataConfig(val=str(tmp_path)), ["dog"])[0].source == splits.val.source


def test_a_seeded_tenth_keeps_augmented_copies_together_and_has_boxes(coco, write, write_image, load):
    names = [f"{picture}_jpg.rf.{copy}.jpg" for picture in range(20) for copy in "ab"]
    coco["images"] = [{"id": i, "file_name": write_image(name).name} for i, name in enumerate(names)]
    write("set.json", coco)  # only images 1 and 2 have boxes
    held = []
    for seed in (0, 0, 1, 2):
        splits = load("set.json", seed, holdout="seed")
        train, val = ({side.image_id(i) // 2 for i in range(len(side))} for side in (splits.train, splits.val))
        assert (len(splits.train), len(splits.val), train & val) == (36, 4, set())
        assert splits.train.labelled and splits.val.labelled
        assert f"held out by seed {seed}: 4 images" in "\n".join(splits.problems)
        held.append(val)
    assert held[0] == held[1] != held[2]


def test_classes_are_matched_by_name(coco, load_coco, write, load):
    load_coco(coco)
    coco["categories"] = [{"id": 1, "name": "dog"}, {"id": 2, "name": "fox"}]
    write("other.json", coco)
    splits = load("set.json", val="other.json")
    assert (splits.val.classes, splits.val.category_ids) == (("cat", "dog"), (None, 1))
    assert splits.val.targets(0)[1].tolist() == [2]
    *_, flattered, missed, unscored = splits.problems
    assert "in train too" in flattered and "fox (2 boxes)" in missed and unscored.endswith("not scored: cat")
    with pytest.raises(UserError, match="matched by name"):
        load_val(DataConfig(val=str(splits.val.source)), ["ant"])


def test_a_list_of_images_and_a_results_file_need_less(coco, write, write_image):
    config = DataConfig(val=str(write("annotations/image_info_test-dev2017.json", coco)))
    assert load_val(config, None)[0].classes == ("cat", "dog")  # with no image on disk
    write_image("test2017/a.jpg"), write_image("test2017/b.jpg")
    for keys, ids in ((("images", "categories"), (2, None)), (("images",), (1, 2))):
        write(config.val, {key: coco[key] for key in keys})
        val, _ = load_val(config, ["dog", "N/A"])
        assert (val.labelled, len(val), val.category_ids) == (False, 2, ids)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train": None}, "No data: set data.train"),
        ({"train": "lost.json"}, "data.train: .*lost.json does not exist"),
        ({"train": "set.json", "val": "lost"}, "data.val: .*lost does not exist"),
        ({"train": "set.json", "images": "lost"}, "data.images: .*lost is not a folder"),
        ({"train": "a.jpg"}, "data.train: .*not in a known format"),
        ({"train": "empty"}, "data.train: .*holds no annotations"),
        ({"train": "."}, "could mean any of .*bare.json, .*set.json"),
        ({"train": "bare.json"}, "data.train: .*no boxes to train on"),
        ({"train": "set.json", "val": "bare.json"}, "data.val: .*no boxes to score"),
        ({"train": "x" * 300}, "x{300}"),
    ],
)
def test_mistakes_name_the_key(coco, load_coco, write, load, keys, message):
    load_coco(coco), write("empty/notes.md", ""), write("bare.json", coco | {"annotations": []})
    with pytest.raises(UserError, match=message):
        load(**keys)


@pytest.mark.parametrize(
    ("path", "images", "boxes", "classes"),
    [
        ("bccd/voc", (205, 87), 2804 + 1137, 3),
        ("coco_sample", (50, 50), 465 + 377, 80),
        ("chess_roboflow", (24, 5), 376, 13),
        ("aquarium_yolo", (8, 4), 76 + 63 - 2, 7),
    ],
)
def test_real_exports_are_read_as_they_lie(real_data, path, images, boxes, classes):
    splits = load_splits(DataConfig(train=str(real_data / path)), 0)
    assert (len(splits.train), len(splits.val), len(splits.train.classes)) == (*images, classes)
    assert sum(side.all_targets()[2].sum() for side in (splits.train, splits.val)) == boxes
    assert list(DecodedImage.of(*splits.val.decode(0)).pixels.shape[1:]) == splits.val.sizes[0].tolist()


@pytest.mark.parametrize(
    ("copies", "note"),
    [
        (["val/a", "val/b"], "is no second test: all its 2 images are in val"),
        (["val/a", "train/b"], "images with copies: 1 in val and 1 in train, which flatters its score"),
        ([], "(2 images, 3 boxes) is not used"),
    ],
)
def test_a_test_split_that_repeats_another_is_named(copies, note, coco, write, write_image, load, tmp_path):
    for split in "train", "val", "test":
        write(f"{split}/labels.json", coco), write_image(f"{split}/a.jpg"), write_image(f"{split}/b.jpg")
    for name, source in zip("ab", copies):
        (tmp_path / f"test/{name}.jpg").write_bytes((tmp_path / f"{source}.jpg").read_bytes())
    assert note in load(".").problems[-1]


def test_a_data_yaml_that_names_val_as_its_test_split(write, write_yolo, load):
    (
        write_yolo("train/a"),
        write_yolo("valid/a"),
        write("data.yaml", "train: train\nval: valid\ntest: valid\nnames: [cat]"),
    )
    assert "no second test" in load(".").problems[-1]
    assert not [note for note in load(".", val="valid").problems if note.startswith("test")]
