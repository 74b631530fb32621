import pytest

from detector.datasets.skeletons import Skeleton
from detector.errors import UserError

BOX, CORNERS = "0 .3 .5 .4 .5", "0 .1 .25 .5 .25 .5 .75 .1 .75"


@pytest.fixture
def rows(write, write_image):
    def rows(*texts, settings=""):
        write("data.yaml", f"train: images\nval: images\nnames: [cat]\n{settings}")
        for number, text in enumerate(texts):
            write(f"labels/{number}.txt", text), write_image(f"images/{number}.png")

    return rows


@pytest.mark.parametrize("shape", [BOX, CORNERS])
@pytest.mark.parametrize(
    "ends",
    [
        [".9 1", ".8 2", ".7"],
        [".9 1", ".8 1", ".7 1"],
        [".9", ".8", "7"],
        [".9 0", ".8 -1", ".7 1"],
        ["1 .9", "2 .8", "30 .7"],
    ],
)
def test_scores_and_tracks_are_no_points(rows, whole, shape, ends):
    rows(*(f"{shape} {end}" for end in ends))
    found, notes = whole(".")
    assert found == [[("cat", [10, 15, 50, 45])]] * 3 and "a score or a track id, read without them: 3" in notes


@pytest.mark.parametrize("row", ["0 .1 .5 .5 .5 .5 1 .1 1", "0 .1 .5 .5 .5 .5 0 .1 0", "0 0 .2 .4 .2 .4 .7 0 .7"])
def test_polygons_that_end_on_an_edge_stay_whole(rows, load_masks, row):
    rows(*[row] * 3)
    assert [masks.sum() for masks in load_masks(".")[0]] == [40 * 30] * 3


@pytest.mark.parametrize(
    ("points", "settings"),
    [
        (".2 .5 2 .9 .9 0 .4 .25 2", ""),
        (".2 .5 .98 .3 .4 .49 .4 .25 .9 .87 3", "kpt_shape: [3, 3]"),
        (".2 .5 -1 -1 .4 .25", "kpt_shape: [3, 2]"),
    ],
)
def test_pose_rows(rows, load_with, whole, points, settings):
    rows(f"{BOX} {points}\n{BOX}", settings=settings)
    split, _ = load_with("keypoints", ".")
    assert split.keypoints.tolist() == [[[20, 30, 2], [0, 0, 0], [40, 15, 2]], [[0, 0, 0]] * 3]
    assert split.skeleton == Skeleton(("1", "2", "3"))
    found, notes = whole(".")
    assert found == [[("cat", [10, 15, 50, 45])] * 2] and "(model.keypoints=true learns them): 1" in notes


def test_a_models_points_are_told_from_a_polygon_without_kpt_shape(rows, whole):
    rows(f"{BOX} .2 .5 .98 .3 .4 .91 .4 .3 .95 .35 .6 .99 .87")
    assert whole(".")[0] == [[("cat", [10, 15, 50, 45])]]


def test_what_data_yaml_says_of_the_points(rows, load_with):
    settings = "kpt_shape: [2, 3]\nflip_idx: [1, 0]\nkpt_names: {0: [left, right]}\nkpt_oks_sigmas: [0.1, 0.2]"
    rows(f"{BOX} .2 .5 2 .4 .5 1", settings=settings)
    assert load_with("keypoints", ".")[0].skeleton == Skeleton(("left", "right"), (1, 0), (0.1, 0.2))
    rows(f"{BOX} .2 .5 2", settings=settings)
    with pytest.raises(UserError, match=r"0.txt, line 1: kpt_shape \[2, 3\] needs 11 numbers"):
        load_with("keypoints", ".")


def test_without_kpt_shape_pairs_are_refused_by_that_name(rows, load_with):
    rows(f"{BOX} .2 .5 .4 .25")
    with pytest.raises(UserError, match=r"(?s)no keypoints.*kpt_shape"):
        load_with("keypoints", ".")


def test_points_and_corners_lie_in_the_image_as_its_exif_tag_turns_it(write, write_image, load_with):
    write_image("a.jpg", size=(60, 100), orientation=6), write("a.txt", f"{BOX} .2 .5 2")
    assert load_with("keypoints", ".")[0].keypoints.tolist() == [[[20, 30, 2]]]
    write("a.txt", CORNERS)
    assert load_with("rotated", ".")[0].rotated_boxes[0] == pytest.approx([30, 30, 40, 30, 0])
