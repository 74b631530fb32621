from pycocotools.coco import COCO

from detector.config.data import DataConfig
from detector.datasets.annotations import Wanted
from detector.datasets.shapes import generate_shapes
from detector.datasets.splits import load_splits
from detector.loading.decoding import DecodedImage


def test_the_set_is_clean_and_its_boxes_hold_the_shapes(tmp_path):
    train, val = generate_shapes(tmp_path, train=20, val=4)
    splits = load_splits(DataConfig(train=str(train), val=str(val)), 0)
    assert (len(splits.train), len(splits.val), splits.problems) == (20, 4, [])
    assert splits.train.classes == ("circle", "square", "triangle")
    for index in range(20):
        bright, (boxes, labels) = (
            DecodedImage.of(*splits.train.decode(index)).pixels.amax(0) > 160,
            splits.train.targets(index),
        )
        assert 1 <= len(boxes) <= 4
        outside = bright.clone()
        for (left, top, right, bottom), label in zip(boxes.astype(int).tolist(), labels):
            assert abs(bright[top:bottom, left:right].float().mean() - (0.785, 1, 0.5)[label - 1]) < 0.11
            outside[top:bottom, left:right] = False
        assert not outside.any()


def test_its_masks_cover_the_shapes(tmp_path):
    train, val = generate_shapes(tmp_path, train=6, val=1, masks=True)
    split, coco = (
        load_splits(DataConfig(train=str(train), val=str(val)), 0, wanted=Wanted(masks=True)).train,
        COCO(train),
    )
    for index in range(6):
        bright = DecodedImage.of(*split.decode(index)).pixels.amax(0).numpy() > 160
        covered = sum(coco.annToMask(row) for row in coco.imgToAnns[index + 1]) > 0
        assert (bright & covered).sum() > 0.9 * (bright | covered).sum()


def test_the_seed_decides(tmp_path):
    def content(name, seed):
        generate_shapes(tmp_path / name, train=2, val=2, seed=seed)
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.*"))]

    first = content("a", 0)
    assert first == content("b", 0) != content("c", 1)
    assert len(set(first)) == 6
