"""`model.test_flip`."""

import pytest
import torch
from torchvision.ops import batched_nms

import detector
from detector.batch import pad_batch
from detector.model.preprocess import with_mirror_images

# At this size the images are not resized, and they are padded.
KEYS = {"stem_channels": 4, "score_threshold": 0.0, "max_detections": 1000, "test_proposals": 20, "min_size": 90}


def build(**keys):
    torch.manual_seed(0)
    model = detector.build("tiny", ["a", "b"], **KEYS | keys).double().eval()
    model.roi_heads.stages[0].classifier.weight.data *= 30  # so that scores do not tie
    return model


def rows(result):
    return torch.column_stack([result["boxes"], result["scores"], result["labels"]])


def test_each_image_is_mirrored_within_its_own_width(images):
    batch = with_mirror_images(pad_batch(images, [], [], 160, 128))
    expected = pad_batch([view for image in images for view in (image, image.flip(2))], [], [], 160, 128)
    assert torch.equal(batch.images, expected.images) and torch.equal(batch.sizes, expected.sizes)


@pytest.mark.parametrize("first_stage", ["rpn", "dense"])
@torch.no_grad()
def test_the_result_is_one_nms_over_the_candidates_of_both_views(first_stage):
    images = [torch.rand(3, 90, 120), torch.rand(3, 90, 101)]
    without_nms = build(first_stage=first_stage, nms_iou=1.0)
    views = without_nms(images), without_nms([image.flip(2) for image in images])
    found = build(first_stage=first_stage, test_flip=True)(images)
    for image, result, plain, mirrored in zip(images, found, *views, strict=True):
        mirrored["boxes"][:, [0, 2]] = image.shape[2] - mirrored["boxes"][:, [2, 0]]
        both = torch.cat([rows(plain), rows(mirrored)])
        kept = batched_nms(both[:, :4], both[:, 4], both[:, 5], 0.5)
        assert 0 < (kept < len(plain["boxes"])).sum() < len(kept) < len(both)
        torch.testing.assert_close(rows(result), both[kept])


@torch.no_grad()
def test_a_box_gets_the_mask_that_it_has_without_the_flip(images):
    plain, flipped = (
        build(masks=True, test_flip=flip, test_proposals=6)(images, pasted=False) for flip in (False, True)
    )
    for expected, found in zip(plain, flipped):
        here, there = (torch.cdist(rows(found), rows(expected)) < 1e-4).nonzero().T
        assert len(here) > 1
        torch.testing.assert_close(found["masks"][here], expected["masks"][there], rtol=0, atol=1e-9)
