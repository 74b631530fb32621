import pytest
import torch

import detector
from detector.batch import Batch
from detector.model.boxes import Proposals

SMALL = {"stem_channels": 8, "fpn_channels": 16, "head_channels": 32}
IOUS = [0.5, 0.6, 0.7]


@torch.no_grad()
def test_later_stages_start_by_doing_what_the_first_does(trained):
    model = detector.build("tiny", ["triangle", "star", "circle"], trained, cascade_ious=IOUS, **SMALL)
    proposals = Proposals(torch.tensor([[[10.0, 10, 50, 60]]]), torch.ones(1, 1, dtype=torch.bool))
    pooled = torch.randn(1, 16, 7, 7)
    outputs = [stage(pooled, proposals.valid) for stage in model.roi_heads.stages]
    results = [
        (logits, stage.boxes(deltas, proposals)) for stage, (logits, deltas) in zip(model.roi_heads.stages, outputs)
    ]
    assert (results[0][1] - proposals.boxes).abs().max() > 0.1
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_each_stage_matches_at_its_own_iou():
    model = detector.build("tiny", ["a"], cascade_ious=IOUS, roi_positive_fraction=1.0)
    boxes = torch.tensor([[[0.0, 0, 100, 100 * iou] for iou in (0.45, 0.55, 0.65, 0.75)]])
    batch = Batch(None, None, torch.tensor([[[0.0, 0, 100, 100]]]), torch.tensor([[1]]))
    proposals = Proposals(boxes, torch.ones(1, 4, dtype=torch.bool))
    assert [int(stage.sample(proposals, batch)[1].positive.sum()) for stage in model.roi_heads.stages] == [4, 3, 2]


@torch.no_grad()
def test_a_cascade_keeps_its_rows_for_other_classes(tmp_path):
    old = detector.build("tiny", ["a", "b"], cascade_ious=IOUS, **SMALL)
    new = detector.build("tiny", ["b"], detector.save(old, tmp_path / "old.pt"), cascade_ious=IOUS, **SMALL)
    for before, after in zip(old.roi_heads.stages, new.roi_heads.stages, strict=True):
        assert torch.equal(after.classifier.weight, before.classifier.weight[[0, 2]])


def test_ious_must_rise():
    with pytest.raises(detector.UserError, match="must rise"):
        detector.build("tiny", ["a"], cascade_ious=[0.7, 0.5])
