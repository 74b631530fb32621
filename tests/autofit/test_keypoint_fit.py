import json

import pytest

import detector
from detector.autofit.keypoint_fit import flips_by_name
from detector.config.model import COCO_KEYPOINTS


@pytest.mark.parametrize(
    ("names", "flips"),
    [
        (" ".join(COCO_KEYPOINTS), (0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15)),
        ("head tail", (0, 1)),
        ("1", (0,)),
        ("REye Nose LEye tail_base tail_tip", (2, 1, 0, 3, 4)),
        ("L_F_Paw L_B_Paw R_F_Paw R_B_Paw", (2, 3, 0, 1)),
        ("top-left top-right bottomright bottomleft", (1, 0, 3, 2)),
        ("leftear1 leftear2 rightear2 rightear1", (3, 2, 1, 0)),
        ("左目 鼻 右目", (2, 1, 0)),
        *[(names, None) for names in ("1 2", "kp0 kp1", "ear1 ear2 nose", "tl tr br bl", "lsho rsho", "eye_a eye_b")],
        *[(names, None) for names in ("left_eye nose", "left_eye right_eye jaw_1 jaw_2", "j k l r", "глаз ухо")],
        ("ojo_izquierdo ojo_derecho", None),
    ],
)
def test_pairs_are_told_by_their_names_or_not_at_all(names, flips):
    assert flips_by_name(names.split()) == flips


def test_check_data_notes_unknown_pairs_and_points_outside_and_draws_them(coco, load_coco, tmp_path):
    def check(**model):
        path = load_coco(coco)[0].source
        found = detector.check_data(data={"train": path, "val": path}, model=model, weights=None, output=tmp_path / "o")
        return json.dumps(found["problems"]), (tmp_path / "o/samples.jpg").read_bytes()

    x, y, width, _ = coco["annotations"][0]["bbox"]
    coco["annotations"][0]["keypoints"] = [x + 1, y + 1, 2, x + 1.2 * width, y, 2]
    problems, picture = check(keypoints=True)
    assert "images are not flipped" in problems and "cannot put them: 1 of 2" in problems
    coco["annotations"][0]["keypoints"][3] = x + width
    problems, moved = check(keypoints=True, keypoint_flips=[1, 0])
    assert "not flipped" not in problems and "cannot put" not in problems and moved != picture
    for keys, message in [
        ({"keypoint_flips": [1, 1]}, "model.keypoint_flips: .*swap pairs of the 2"),
        ({"keypoint_sigmas": [0.1] * 3}, "one for each of 2"),
        ({"keypoint_names": ["a"]}, "data.train: the 2 keypoints"),
        ({"keypoints": False, "keypoint_samples": 3}, "no effect without model.keypoints"),
    ]:
        with pytest.raises(detector.UserError, match=message):
            check(**{"keypoints": True} | keys)
