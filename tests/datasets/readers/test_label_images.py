"""Masks as image files."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from detector.config.data import DataConfig
from detector.datasets.annotations import Wanted
from detector.datasets.splits import load_splits
from detector.errors import UserError
from detector.loading.decoding import DecodedImage

# A ring, an object that touches it, and one in two pieces.
LABELS = np.zeros((60, 100), np.uint8)
LABELS[10:30, 10:40], LABELS[15:25, 20:30], LABELS[10:30, 40:50] = 1, 0, 2
LABELS[40:50, 60:70] = LABELS[40:50, 80:90] = 3
OBJECTS = np.array([1, 2, 3])[:, None, None] == LABELS
BOXES = [[10, 10, 30, 20], [40, 10, 10, 20], [60, 40, 30, 10]]
COLOURS = np.array([[0, 0, 0], [0, 0, 9], [0, 9, 0], [9, 0, 0]], np.uint8)


@pytest.fixture
def tmp_path(tmp_path):
    """Deep down, since the tests' own folders have names that say "image" and "mask"."""
    (tmp_path / "a/b/c/set").mkdir(parents=True)
    return tmp_path / "a/b/c/set"


@pytest.fixture
def save(tmp_path):
    def save(name, values=LABELS, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(tmp_path / name, **options)

    return save


@pytest.mark.parametrize(
    ("image", "mask", "path"),
    [
        ("images/x.png", "masks/x.png", "."),
        ("images/x.png", "masks/x.png", "images"),
        ("images/x.png", "masks/x.png", "masks"),
        ("Images/day 1/x.jpg", "Labels/day 1/X.tif", "."),
        ("x.tif", "x_masks.tif", "."),
        ("x_img.tif", "x_masks.png", "."),
        ("x.png", "masks/x.png.tif", "."),
        ("PNGImages/x.png", "PedMasks/x_mask.png", "."),
        ("unpacked/images/x_gt.png", "unpacked/masks/x_gt.png", "."),
    ],
)
def test_layouts(image, mask, path, write_image, save, load_masks, load):
    write_image(image), save(mask)
    [masks], split, notes = load_masks(path)
    assert np.array_equal(masks, OBJECTS) and split.classes == ("object",)
    assert "several pieces, each read as one object" in notes and len(notes.splitlines()) == 1
    assert load(path).train.boxes.tolist() == BOXES


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}", "{split}_{kind}"])
def test_splits(layout, write_image, save, load):
    for split in "train", "val", "test":
        write_image(layout.format(split=split, kind="images") + "/x.png")
        save(layout.format(split=split, kind="masks") + "/x.png", np.roll(LABELS, len(split), 1))
    splits = load(".")
    assert splits.train.boxes[:, 0].tolist() == [15, 45, 65] and splits.val.boxes[:, 0].tolist() == [13, 43, 63]
    assert any("test split (1 images, 3 boxes) is not used" in note for note in splits.problems)
    assert not any(note.startswith("unused") for note in splits.problems)


def test_masks_apart_from_their_images(write_image, save, load_masks):
    write_image("photos/x.png"), save("masks/x.png")
    assert np.array_equal(load_masks("masks", images="photos")[0], [OBJECTS])
    with pytest.raises(UserError, match=r"Set data\.images"):
        load_masks("masks")


@pytest.mark.parametrize(
    ("suffix", "values"),
    [
        ("png", LABELS.astype(np.uint16) + 255 * (LABELS > 0)),
        ("tif", LABELS.astype(np.uint16) * 20_000),
        ("tif", Image.frombytes("I;16B", (100, 60), LABELS.astype(">u2").tobytes())),
        ("tif", LABELS.astype(np.int32) + 2**30 * (LABELS > 0)),
        ("tif", LABELS.astype(np.float32)),
        ("png", Image.fromarray(LABELS).convert("P")),
        ("png", COLOURS[LABELS]),
        ("png", np.dstack([np.where(LABELS[..., None], COLOURS[LABELS], 255), np.sign(LABELS) * 255])),
        ("png", LABELS * 85),
    ],
)
def test_depths_and_colours(suffix, values, write_image, save, load_masks):
    if isinstance(values, np.ndarray) and values.dtype == np.int64:
        values = values.astype(np.uint16 if suffix == "png" else np.int32)
    write_image("images/x.png"), save(f"masks/x.{suffix}", values)
    assert np.array_equal(load_masks(".")[0], [OBJECTS])


@pytest.mark.parametrize("form", ["ones", "bits", "white", "soft", "jpg"])
def test_a_binary_mask_is_split_into_regions(form, write_image, save, load_masks):
    white = Image.fromarray(np.sign(LABELS) * 255)
    y, x = np.mgrid[:60, :100]
    soft = np.asarray(white.filter(ImageFilter.GaussianBlur(0.4))).astype(int)
    soft = np.where((soft > 0) & (soft < 255), (soft - (x + 3 * y) % 7).clip(1), soft).astype(np.uint8)
    values = {"ones": np.sign(LABELS), "bits": LABELS > 0, "soft": soft}.get(form, white)
    write_image("images/x.png"), save("masks/x.jpg" if form == "jpg" else "masks/x.png", values)
    [masks], _, notes = load_masks(".")
    assert masks.sum((1, 2)).tolist() == [700, 100, 100] and "so touching objects are one: 1" in notes
    assert ("cut at half brightness" in notes) == (form in ("soft", "jpg"))


def test_among_label_images_one_value_is_one_object(write_image, save, load_masks):
    write_image("images/x.png"), write_image("images/y.png"), write_image("images/z.png")
    save("masks/x.png"), save("masks/y.png", OBJECTS[2].astype(np.uint8)), save("masks/z.png", LABELS * 0)
    assert [len(masks) for masks in load_masks(".")[0]] == [3, 1, 0]


@pytest.mark.parametrize(("image", "folder"), [("x/images/x.png", "x/masks"), ("images/x.png", "masks/x")])
def test_one_file_an_object(image, folder, write_image, save, load_masks):
    overlapping = [*OBJECTS, OBJECTS[0] | OBJECTS[1]]
    write_image(image)
    for number, mask in enumerate([*overlapping, LABELS > 9]):
        save(f"{folder}/{number}.png", mask)
    [masks], _, notes = load_masks(".")
    assert np.array_equal(masks, overlapping)
    assert "mask files without an object" in notes and len(notes.splitlines()) == 1


def test_files_without_a_partner_are_counted(write_image, save, load_masks):
    write_image("images/x.png"), write_image("images/y.png"), save("masks/x.png"), save("masks/z.png")
    save("labels/x.png")
    masks, _, notes = load_masks(".")
    assert len(masks) == 1 and "masks whose image is missing, left out: 1" in notes and "further masks" in notes
    assert "no label file or entry for, left out: 1" in notes


@pytest.mark.parametrize(
    ("name", "values", "options", "cause"),
    [
        ("y.png", LABELS[:30], {}, r"y\.png is 100x30, but its image y\.png is 100x60"),
        ("y.tif", LABELS / np.float32(2), {}, r"y\.tif holds fractions"),
        ("y.tif", LABELS, {"save_all": True, "append_images": [Image.fromarray(LABELS)]}, r"y\.tif is a stack of 2"),
        ("y.jpg", LABELS * 60, {}, r"y\.jpg is a JPEG that is not black and white"),
    ],
)
def test_a_mask_that_cannot_be_used_is_named(name, values, options, cause, write_image, save, load_masks):
    (
        write_image("images/x.png"),
        write_image("images/y.png"),
        save("masks/x.png"),
        save(f"masks/{name}", values, **options),
    )
    with pytest.raises(UserError, match=cause):
        load_masks(".")
    masks, _, notes = load_masks(".", skip_unreadable=True)
    assert len(masks) == 1 and f"masks/{name}" in notes.replace("\\", "/")


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.where(LABELS, LABELS.astype(np.int64) + 2**40, 0), {}),
        (np.where(LABELS, LABELS + np.uint32(2**32 - 4), 0), {"compression": "zlib"}),
        (np.where(LABELS, LABELS, np.nan), {}),
        (np.where(LABELS, LABELS, 999).astype(np.int16), {"extratags": [(42113, "s", 0, "999")]}),  # GDAL's no-data
        (COLOURS[LABELS].astype(np.uint16), {"photometric": "rgb"}),
        (np.dstack([LABELS.astype(np.int32) << 20] * 3), {"photometric": "rgb"}),
    ],
    ids=range(6),
)
def test_a_tiff_is_read_at_its_full_depth(values, options, write_image, load_masks, tmp_path):
    write_image("x.png"), tifffile.imwrite(tmp_path / "x_masks.tif", values, **options)
    assert np.array_equal(load_masks(".")[0], [OBJECTS])


def test_a_png_of_16_bit_colours_keeps_its_low_bits(write_image, load_masks, tmp_path):
    write_image("x.png"), (tmp_path / "x_mask.png").write_bytes(imagecodecs.png_encode(COLOURS[LABELS].astype("u2")))
    assert np.array_equal(load_masks(".")[0], [OBJECTS])


def test_a_band_for_each_object_is_named(write_image, load, tmp_path):
    bands = np.dstack([*OBJECTS, *OBJECTS]).astype(np.uint8)
    write_image("x.png"), tifffile.imwrite(tmp_path / "x_masks.tif", bands, planarconfig="contig")
    with pytest.raises(UserError, match=r"x_masks\.tif has 6 bands"):
        load(".")


@pytest.mark.parametrize("mask_is", ["upright", "stored", "tagged too"])
def test_masks_meet_an_image_with_an_exif_turn(mask_is, save, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save("images/x.png", np.rot90(LABELS), exif=exif)
    tag = {"exif": exif} if mask_is == "tagged too" else {}
    save("masks/x.png", LABELS if mask_is == "upright" else np.rot90(LABELS), **tag)
    train = load_splits(DataConfig(train=str(tmp_path)), 0, wanted=Wanted(masks=True)).train
    assert np.array_equal(DecodedImage.of(*train.decode(0)).pixels[0], train.target_masks(0).label_image())


def test_other_annotations_come_first(coco, write, write_image, save, load):
    write_image("images/a.jpg"), write_image("images/b.jpg"), save("masks/a.png"), write("set.json", coco)
    assert load(".").train.classes == ("cat", "dog")
