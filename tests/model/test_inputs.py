import pytest
import torch

import detector


@pytest.fixture
def model(trained):
    return detector.load(trained, score_threshold=0.0)


def test_uint8_and_float_images_give_the_same_detections(model, images):
    pixels = [(image * 255).byte() for image in images]
    found = model(pixels)
    assert len(found[0]["boxes"])
    torch.testing.assert_close(found, model([image / 255 for image in pixels]), rtol=0, atol=1e-2)


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (900, 2), (33, 47)])
def test_any_image_size_gives_boxes_inside_it(model, size):
    boxes = model([torch.rand(3, *size)])[0]["boxes"]
    assert boxes.shape[1:] == (4,)
    assert ((boxes >= 0) & (boxes <= torch.tensor(size[::-1] * 2))).all()


@pytest.mark.parametrize("boxes", [torch.zeros(0, 4), torch.zeros(0), torch.tensor([[5.0, 5, 5, 20]])])
def test_images_without_usable_boxes_train_as_background(model, images, boxes):
    losses = model.train()(images, [{"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64)}] * 2)
    sum(losses.values()).backward()
    assert losses["loss_box_reg"] == losses["loss_rpn_box_reg"] == 0 < losses["loss_objectness"]
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    "change, message",
    [
        ({"labels": torch.tensor([0])}, r"targets\[1\]\['labels'\] must run from 1 to 3"),
        ({"labels": torch.tensor([4])}, "must run from 1 to 3"),
        ({"labels": torch.tensor([1.0])}, "integer labels"),
        ({"boxes": torch.tensor([[30.0, 30, 10, 10]])}, "x1 <= x2"),
        ({"boxes": torch.tensor([[0, 0, torch.nan, 10]])}, "finite"),
        ({"boxes": [[0, 0, 5, 5]]}, "must hold the tensors"),
    ],
)
def test_wrong_targets_are_named(model, images, targets, change, message):
    with pytest.raises(ValueError, match=message):
        model.train()(images, [targets[0], targets[1] | change])


def test_wrong_images_are_named(model, images):
    with pytest.raises(ValueError, match=r"images\[1\] must be an RGB tensor .* not \[90, 120, 3\]"):
        model([images[0], images[0].permute(1, 2, 0)])
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        model.train()(images)


@pytest.mark.parametrize(
    "arguments, keys, message",
    [
        (("r50", ["a"]), {}, "no model 'r50'"),
        (("tiny", "cat"), {}, "list of names"),
        (("tiny", 3), {}, "list of names"),
        (("tiny", ["a"]), {"min_sizes": 600}, "Did you mean 'model.min_size'"),
    ],
)
def test_build_names_what_is_wrong(arguments, keys, message):
    with pytest.raises(detector.UserError, match=message):
        detector.build(*arguments, **keys)
