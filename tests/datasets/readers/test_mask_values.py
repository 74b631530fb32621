"""Which values of a label image are the background, shades, void or classes."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from detector.errors import UserError
from detector.portable.migration import migrated_run_config

# Two bolts and a nut. The nut touches nothing, and the first bolt has a hole.
OBJECTS = np.zeros((60, 100), np.uint8)
OBJECTS[10:30, 10:40], OBJECTS[16:24, 20:30], OBJECTS[10:40, 55:75], OBJECTS[40:54, 10:30] = 1, 0, 2, 3
CLASSES = np.array([0, 1, 2, 1], np.uint8)[OBJECTS]
BOXES = [[10, 10, 40, 30], [10, 40, 30, 54], [55, 10, 75, 40]]
NAMED = list(zip(["bolt", "bolt", "nut"], BOXES))
BLACK, WHITE, RED, GREEN, BLUE = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 255, 0), (0, 0, 255)
LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nbolt:255,0,0::\nnut:0,255,0::\n"


def painted(*colours, values=OBJECTS):
    return Image.fromarray(np.array(colours, np.uint8)[values])


def with_palette(values, *colours, **info):
    image = Image.fromarray(values)
    image.putpalette([number for colour in colours for number in colour]), image.info.update(info)
    return image


def outlined(values, void):
    grown = np.asarray(Image.fromarray(values).filter(ImageFilter.MaxFilter(5)))
    return np.where((grown > 0) & (values == 0), void, values.astype(int))


@pytest.fixture
def tmp_path(tmp_path):
    (tmp_path / "a/b/c/set").mkdir(parents=True)  # the tests' own folders have names that say "image" and "mask"
    return tmp_path / "a/b/c/set"


@pytest.fixture
def save(tmp_path, write_image):
    def save(*masks, folder="masks", images="images", suffix="png"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, mask in zip("abcdefgh", masks):
            mask = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
            write_image(f"{images}/{name}.png", mask.size), mask.save(tmp_path / f"{folder}/{name}.{suffix}")

    return save


@pytest.fixture
def read(whole):
    """Each image's objects in the order of their boxes, and the notes."""

    def read(path=".", **keys):
        images, notes = whole(path, **keys)
        return [sorted(objects, key=lambda one: one[1]) for objects in images], notes

    return read


def boxes(objects):
    return [box for _, box in objects]


BACKGROUNDS = {
    "quantized": painted(BLACK, RED, GREEN, BLUE).quantize(4),
    "quantized binary": painted(BLACK, WHITE, WHITE, WHITE).quantize(2),
    "quantized on white": painted(WHITE, RED, GREEN, BLUE).quantize(4),
    "transparent index": with_palette((OBJECTS + 2) % 4, RED, BLACK, WHITE, BLUE, transparency=2),
    "palette without black": with_palette(OBJECTS, (128, 0, 0), RED, GREEN, BLUE),
    "palette of one colour": with_palette(OBJECTS, BLACK, RED, RED, RED),
    "palette all black": with_palette(OBJECTS, BLACK),
    "black on white": painted(255, 0, 0, 0),
    "bits": Image.fromarray(OBJECTS == 0),
    "0 on 1": painted(1, 0, 0, 0),
    "0 on 65535": Image.fromarray((OBJECTS == 0) * np.uint16(65535)),
    "numbers on white": painted(255, 0, 1, 2),
    "colours and black on white": painted(WHITE, BLACK, RED, BLUE),
    "2 on 1": painted(1, 2, 2, 2),
    "viridis": painted((68, 1, 84, 255), *[(253, 231, 36, 255)] * 3),
    "black paint": painted((0, 0, 0, 0), *[(0, 0, 0, 255)] * 3),
    "faint paint": painted((255, 255, 255, 0), *[(255, 0, 0, 90)] * 3),
    "black among paints": painted((0, 0, 0, 0), (*BLACK, 255), (*RED, 255), (*BLUE, 255)),
    "numbers as alpha": painted(*[(255, alpha) for alpha in range(4)]),
    "holes in alpha": painted((0, 0, 0, 255), *[(0, 0, 0, 0)] * 3),
    "cut out": Image.fromarray(
        np.dstack([np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8), np.sign(OBJECTS) * 255])
    ),
    "void in grey": Image.fromarray(outlined(OBJECTS, 255).astype(np.uint8)),
    "void in a palette": with_palette(outlined(OBJECTS, 255).astype(np.uint8), BLACK, RED, GREEN, *[BLUE] * 252, WHITE),
    "void in colours": painted(BLACK, RED, GREEN, BLUE, (224, 224, 192), values=outlined(OBJECTS, 4)),
    "white outlines": painted(BLACK, RED, GREEN, BLUE, WHITE, values=outlined(OBJECTS, 4)),
    "255 as an object": painted(0, 85, 170, 255),
    "numbered down from 255": painted(0, 255, 254, 253),
}


@pytest.mark.parametrize("form", BACKGROUNDS)
def test_backgrounds_and_void(form, save, load_masks):
    save(BACKGROUNDS[form])
    [masks], _, notes = load_masks(".")
    assert sorted(mask.tobytes() for mask in masks) == sorted((n == OBJECTS).tobytes() for n in (1, 2, 3))
    assert "inverted" not in notes and "soft" not in notes


@pytest.mark.parametrize("values", [OBJECTS.astype(np.int32) - 1, outlined(OBJECTS, -1).astype(np.int32)])
def test_negative_values_are_no_objects(values, save, read):
    save(values, suffix="tif")
    assert boxes(read()[0][0]) == BOXES


@pytest.mark.parametrize(("background", "paint"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_set_decides_for_masks_of_one_value(background, paint, quantized, save, read):
    masks = [painted(background, *[paint] * 3), painted(*[background] * 4), painted(*[paint] * 4)]
    save(*[mask.convert("RGB").quantize(2) if quantized else mask for mask in masks])
    assert list(map(boxes, read()[0])) == [BOXES, [], [[0, 0, 100, 60]]]


def test_black_objects_may_touch_the_border_and_white_ones_may_line_it(save, read):
    crowded = np.full((60, 100), 255, np.uint8)
    crowded[:10, :30] = crowded[20:30, 20:30] = crowded[20:30, 50:60] = crowded[50:, 60:] = 0
    save(crowded)
    assert len(read()[0][0]) == 4
    crowded[:] = 255
    crowded[10:50, :40] = crowded[:30, 60:90] = 0
    save(crowded)
    assert len(read()[0][0]) == 2
    close_up = np.full((60, 100), 255, np.uint8)
    close_up[:10, :20] = close_up[50:, 80:] = 0
    save(close_up)
    [objects], notes = read()
    assert boxes(objects) == [[0, 0, 100, 60]] and "may be inverted (then set data.mask_background=255)" in notes
    assert boxes(read(mask_background=255)[0][0]) == [[0, 0, 20, 10], [80, 50, 100, 60]]


def test_the_key_keeps_black_as_the_background(save, read):
    save(painted(WHITE, BLACK, BLACK, BLACK))
    assert "data.mask_background=0 if not" in read()[1]
    assert boxes(read(mask_background=0)[0][0]) == [[0, 0, 100, 60], [20, 16, 30, 24]]


def test_files_for_each_object_may_be_black_on_white(save, read, write_image, tmp_path):
    save(*[number != OBJECTS for number in (1, 2, 3)], folder="masks/x", images="../elsewhere")
    write_image("images/x.png")
    assert boxes(read()[0][0]) == BOXES


def ellipses(background, *paints, scale=1):
    image = Image.new({1: "L", 3: "RGB", 4: "RGBA"}[np.size(background)], (100 * scale, 80 * scale), background)
    for (x1, y1, x2, y2), paint in zip([(10, 20, 50, 60), (60, 8, 90, 40)], paints * 2):
        ImageDraw.Draw(image).ellipse((x1 * scale, y1 * scale, x2 * scale - 1, y2 * scale - 1), paint)
    return image


def through_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).copy()


SMOOTHINGS = {
    "bilinear": lambda *colours: ellipses(*colours, scale=4).resize((100, 80), Image.Resampling.BILINEAR),
    "lanczos": lambda *colours: ellipses(*colours, scale=4).resize((100, 80), Image.Resampling.LANCZOS),
    "box": lambda *colours: ellipses(*colours, scale=2).resize((100, 80), Image.Resampling.BOX),
    "enlarged": lambda *colours: ellipses(*colours).reduce(2).resize((100, 80), Image.Resampling.BICUBIC),
    "blurred": lambda *colours: ellipses(*colours).filter(ImageFilter.GaussianBlur(2)),
}
PAINTS = [(0, 255), (0, 128), (255, 0), (0, 100, 200), (BLACK, RED), (BLACK, RED, GREEN), (WHITE, BLUE, RED)]


def assert_ellipses(masks):
    expected = np.array(ellipses(0, 1, 2)) == np.array([1, 2])[:, None, None]
    assert len(masks) == 2
    for mask, truth in zip(sorted(masks, key=np.sum, reverse=True), expected):
        assert (mask & truth).sum() > 0.93 * (mask | truth).sum()
        assert np.abs(np.subtract(*(Image.fromarray(one).getbbox() for one in (mask, truth)))).max() <= 1


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
@pytest.mark.parametrize("colours", [*PAINTS, ((0, 0, 0, 0), (*RED, 255)), ((0, 0, 0, 0), (*BLACK, 255))], ids=str)
def test_soft_edges(smoothing, colours, save, load_masks):
    save(SMOOTHINGS[smoothing](*colours))
    assert_ellipses(load_masks(".")[0][0])


@pytest.mark.parametrize("form", ["palette", "16 bits", "fractions", "numbers"])
def test_soft_edges_of_other_depths(form, save, load_masks):
    soft = SMOOTHINGS["bilinear"](0, 255)
    mask = {
        "palette": SMOOTHINGS["bilinear"](BLACK, RED).quantize(64),
        "16 bits": np.array(soft, np.uint16) * 257,
        "fractions": np.array(soft, np.float32) / 255,
        "numbers": SMOOTHINGS["bilinear"](0, 1, 2),
    }[form]
    save(mask, suffix="tif")
    assert_ellipses(load_masks(".")[0][0])


@pytest.mark.parametrize("colours", [one for one in PAINTS if one != (0, 100, 200)], ids=str)
@pytest.mark.parametrize("quality", [None, 75, 95], ids=["jpg", "png of 75", "png of 95"])
def test_jpeg_noise(colours, quality, save, load_masks):
    image = ellipses(*colours)
    save(through_jpeg(image, quality) if quality else image, suffix="png" if quality else "jpg")
    assert_ellipses(load_masks(".")[0][0])


def test_lossy_webp(save, read):
    save(painted(0, 255, 255, 255), suffix="webp")
    assert boxes(read()[0][0]) == BOXES


def test_tiny_thin_and_packed_objects_are_no_shades(save, load_masks):
    dots, lines = np.zeros((2, 60, 100), np.uint8)
    dots[2:53:3, 2:47:3] = np.arange(1, 256).reshape(17, 15)
    lines[2:58:2, 5:95] = np.arange(1, 29)[:, None] * 9
    y, x = np.mgrid[:60, :100]
    seeds = np.random.default_rng(0).uniform(0, (100, 60), (150, 2))[..., None, None]
    packed = np.hypot(x - seeds[:, 0], y - seeds[:, 1]).argmin(0).astype(np.uint8) + 1
    save(dots, lines, packed)
    assert [len(masks) for masks in load_masks(".")[0]] == [255, 28, len(np.unique(packed))]


@pytest.mark.parametrize(
    ("values", "suffix", "cause"),
    [
        (np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8), "png", "like a photo"),
        (np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8), "jpg", "labels are lost"),
        (OBJECTS, "jpg", "labels are lost"),
    ],
)
def test_what_is_no_mask_is_refused(values, suffix, cause, save, read):
    save(values, suffix=suffix)
    with pytest.raises(UserError, match=cause):
        read()


COLOURED = painted(BLACK, RED, GREEN, values=CLASSES)
VOC = with_palette(CLASSES, BLACK, (128, 0, 0), (0, 128, 0))


@pytest.mark.parametrize(
    ("name", "text", "mask"),
    [
        ("masks/_classes.csv", "Pixel Value, Class\n0, background\n1, bolt\n2, nut", CLASSES),
        ("_classes.csv", '\ufeff"Class";"Value"\r\n"bolt";1\r\n;\r\n"nut";2\r\n', VOC),
        ("_classes.csv", "0,background\n1,bolt\n2,nut", outlined(CLASSES, 255).astype(np.uint8)),
        ("classes.csv", "id,name\n0,bolt\n1,nut\n2,background", painted(2, 0, 1, values=CLASSES)),
        ("class_dict.csv", "name,r,g,b\nbolt,255,0,0\nnut,0,255,0", COLOURED.quantize(3)),
        ("labelmap.txt", LABELMAP, COLOURED),
        ("labelmap.txt", LABELMAP, CLASSES),
        ("labelmap.txt", LABELMAP, through_jpeg(COLOURED, 90)),
        ("labelmap.txt", LABELMAP.replace(":0,0,0", ":9,9,99"), painted((9, 9, 99), RED, GREEN, values=CLASSES)),
        ("label_colors.txt", "0 0 0 Void\n255 0 0 bolt\n0 255 0 nut", COLOURED),
        ("class_names.txt", "_background_\nbolt\nnut", VOC),
        ("labels.txt", "__ignore__\n_background_\nbolt\nnut", VOC),
        ("classes.txt", "bolt\nnut\n", CLASSES),
        ("classes.csv", "Name\nbolt\nnut\n", CLASSES),
        ("classes.txt", "background 0\nbolt 1\nnut 2", CLASSES),
        ("_classes.csv", "0,Hintergrund\n1,bolt\n2,nut", CLASSES),
        ("classes.csv", "colour,name,\n#FF0000,bolt,\n#00ff00,nut,", COLOURED),
        ("classes.csv", 'name,colour\nbolt,"(255, 0, 0)"\nnut,"(0, 255, 0)"', COLOURED),
        ("class_dict.csv", "name,r,g,b\nbolt,255,0,0\nnut,0,255,0\nwasher,0,0,255", CLASSES),
        ("classes.csv", "id,name,r,g,b\n4,nut,0,255,0\n2,bolt,255,0,0", CLASSES * 2),
        ("classes.txt", "bolt: #ff0000\nnut #00ff00", COLOURED),
        ("classes.txt", "100: bolt\n255: nut\n", painted(0, 100, 255, values=CLASSES)),
        ("id2label.json", '{"0": "background", "1": "bolt", "2": "nut"}', CLASSES),
        ("masks/label2id.json", '\ufeff{"nut": 2, "bolt": "1"}', CLASSES),
        ("class_mapping.json", '{"bolt": [255, 0, 0], "nut": "#00ff00"}', COLOURED),
        ("classes.json", '["background", "bolt", "nut"]', CLASSES),
    ],
    ids=range(26),
)
def test_a_class_list_decides(name, text, mask, save, write, read):
    save(mask), write(name, text)
    [objects], notes = read()
    assert objects == NAMED and "unused" not in notes
    assert {name for name, _ in read(mask_values="objects")[0][0]} == {"object"}


@pytest.mark.parametrize("text", ['{"bolt": {"id": 1}}', '[{"id": 1}]', '{"bolt": 1.5}', '{"bolt": "red"}', "{}"])
def test_a_json_list_of_another_form_is_named(text, save, write, read):
    save(CLASSES), write("classes.json", text)
    with pytest.raises(UserError, match=r"classes\.json should name the classes"):
        read()


@pytest.mark.parametrize(("background", "band", "inner"), [(0, 128, 255), (2, 3, 1)], ids=["matting", "Oxford pets"])
def test_a_trimap_is_refused_until_a_list_says_what_its_values_are(background, band, inner, save, write, read):
    save(*[painted(background, inner, band, values=outlined(np.sign(OBJECTS), 2))] * 2)
    with pytest.raises(UserError, match=f"(?s){band} surrounds {inner}.*'{band} ignore' and '{inner} object'"):
        read()
    assert len(read(mask_values="objects")[0][0]) == 2
    assert {name for name, _ in read(mask_values="classes")[0][0]} == {str(band), str(inner)}
    write("classes.txt", f"{band} ignore\n{inner} object")
    assert read()[0] == [[("object", box) for box in BOXES]] * 2


@pytest.mark.parametrize("patch", [np.s_[20:30, 60:70], np.s_[10:20, 55:75]], ids=["inside", "at the edge"])
def test_a_nearly_white_patch_belongs_to_its_white_object(patch, save, read):
    mask = np.sign(OBJECTS) * np.uint8(255)
    retouched = mask.copy()
    retouched[patch] = 254
    save(mask, retouched, mask * 0)
    assert [boxes(objects) for objects in read()[0]] == [BOXES, BOXES, []]


def test_255_among_objects_numbered_from_1_is_unlabelled(save, load):
    mask = OBJECTS.copy()
    mask[4:36, 84:] = 255
    save(mask, OBJECTS)
    assert sorted(load(".", val=".").val.targets(0)[0].tolist()) == BOXES
    assert len(load(".", val=".", mask_values="objects").val.targets(0)[0]) == 4


def test_a_patch_of_1_does_not_make_a_set_of_white_objects_unlabelled(save, read):
    mask = np.sign(OBJECTS) * np.uint8(255)
    stained = mask.copy()
    stained[4:36, 84:] = 1
    save(mask, mask, stained)
    assert [boxes(objects) for objects in read()[0][:2]] == [BOXES] * 2


def test_roboflows_export_with_a_class_called_box(write_image, write, load, tmp_path):
    for split in "train", "valid":
        write_image(f"{split}/a.jpg"), Image.fromarray(CLASSES).save(tmp_path / f"{split}/a_mask.png")
        write(f"{split}/_classes.csv", "Pixel Value, Class\n0, background\n1, box\n2, nut\n3, unseen")
    splits = load(".")
    assert splits.train.classes == ("box", "nut", "unseen") and splits.val.path(0).parent.name == "valid"
    assert splits.train.targets(0)[1].tolist() == splits.val.targets(0)[1].tolist() == [1, 1, 2]


def test_what_a_list_means_by_0_is_said_where_it_is_open(save, write, read):
    save(CLASSES), write("classes.txt", "0 floor\n1 bolt\n2 nut")
    assert "data.mask_background=-1 keeps them): 1 (floor in" in read()[1]
    assert read(mask_background=-1)[0][0][0] == ("floor", [0, 0, 100, 60])
    write("classes.txt", "part 1\npart 2\npart 3")
    [objects], notes = read()
    assert [name for name, _ in objects] == ["part 1", "part 1", "part 2"] and "no mask has the last class" in notes


def test_classes_without_a_list(save, read):
    save(CLASSES, CLASSES * (CLASSES == 2))
    objects, notes = read()
    assert len(objects[0]) == 2 and "data.mask_values=classes splits them" in notes
    assert read(mask_values="classes", rename={1: "bolt", 2: "nut"})[0] == [NAMED, NAMED[2:]]
    save(COLOURED, COLOURED.quantize(3))
    assert read(mask_values="classes", rename={"rgb_255_0_0": "bolt", "rgb_0_255_0": "nut"})[0] == [NAMED] * 2


@pytest.mark.parametrize("text", ["bolt", "background\nbolt"])
@pytest.mark.parametrize("mask", [OBJECTS, np.sign(OBJECTS), OBJECTS > 0, OBJECTS == 0], ids=range(4))
def test_a_list_of_one_class_names_any_objects(text, mask, save, write, read):
    save(mask), write("classes.txt", text)
    assert read()[0] == [[("bolt", box) for box in BOXES]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("value,class\n1,bolt\n2,nut", r"a\.png has values that are no class in .*_classes\.csv: 3\.\n.*=objects"),
        ("1,bolt\n1,nut", "line 2: nut has the same value as bolt"),
        ("1,bolt\nnut", "line 2: expected a class with its value"),
        ("0,background", "names none"),
        ("bolt,255,0,0\nnut,0,255,0\nbackground,0,0,0\nwasher,0,0,255", "no class in .*: 1, 2, 3"),
    ],
)
def test_a_list_that_does_not_fit_is_named(text, cause, save, write, read):
    save(OBJECTS), write("_classes.csv", text)
    with pytest.raises(UserError, match=cause):
        read()
    assert boxes(read(mask_values="objects")[0][0]) == BOXES


@pytest.fixture
def cvat(save, write):
    """CVAT's export, in which the two bolts are the halves of one region."""
    halves = np.where((OBJECTS == 1) & (np.arange(100) >= 25), 3, OBJECTS * (OBJECTS < 3))
    save(*[painted(BLACK, BLUE, RED, GREEN, values=halves)] * 3, folder="SegmentationObject", images="JPEGImages")
    save(*[painted(BLACK, RED, GREEN, BLACK)] * 3, folder="SegmentationClass", images="JPEGImages")
    save(*[COLOURED] * 3, folder="SegmentationClassVisualization", images="JPEGImages", suffix="jpg")
    write("labelmap.txt", LABELMAP)
    return [("bolt", [10, 10, 25, 30]), ("bolt", [25, 10, 40, 30]), NAMED[2]]


def test_objects_take_their_classes_from_a_second_mask(cvat, read):
    assert read()[0] == read("SegmentationObject")[0] == [cvat] * 3
    assert read(mask_values="objects")[0] == [[("object", box) for _, box in cvat]] * 3
    assert read("SegmentationClass", images="JPEGImages")[0] == read(mask_values="classes")[0] == [NAMED[::2]] * 3


def test_vocs_lists_give_the_splits(cvat, write, load):
    for split, name in ("Train", "a"), ("Validation", "b"), ("Test", "c"):
        write(f"ImageSets/Segmentation/{split}.txt", name)
    splits = load(".")
    assert [[split.path(index).stem for index in range(len(split))] for split in (splits.train, splits.val)] == [
        ["a"],
        ["b"],
    ]


def test_the_plain_masks_are_taken_and_the_keys_choose_others(save, read):
    save(OBJECTS), save(OBJECTS == 2, folder="auto_masks"), save(OBJECTS == 1, folder="second try")
    [objects], notes = read()
    assert boxes(objects) == BOXES and "further masks of an image" in notes
    assert boxes(read("auto_masks", images="images")[0][0]) == BOXES[2:]
    assert boxes(read("second try", images="images")[0][0]) == BOXES[:1]


def test_a_small_val_split_has_the_background_of_train(save, load, seen):
    close_up = np.full((60, 100), 255, np.uint8)
    close_up[10:] = 0
    save(*[painted(255, 0, 0, 0)] * 3, folder="train/masks", images="train/images")
    save(close_up, painted(*[255] * 4), folder="val/masks", images="val/images")
    for splits in load("."), load("train", val="val"):
        assert list(map(boxes, seen(splits.val))) == [[[0, 10, 100, 60]], []]


@pytest.mark.parametrize("inverted", [1, 2, 3])
def test_some_masks_of_a_set_may_be_inverted(inverted, save, read):
    save(*[painted(255, 0, 0, 0)] * inverted, *[painted(0, 255, 255, 255)] * (4 - inverted))
    objects, notes = read()
    assert list(map(boxes, objects)) == [BOXES] * 4 and f"data.mask_background=0 if not): {inverted}" in notes


def test_where_objects_fill_much_of_the_images_none_is_inverted(save, read):
    half = np.zeros((60, 100), np.uint8)
    half[:, :50] = 255
    save(painted(0, 255, 255, 255), half, painted(255, 0, 0, 0))
    assert boxes(read()[0][2])[0] == [0, 0, 100, 60]


@pytest.mark.parametrize("text", ["background\nbolt\nnut", "0 background\n1 bolt\n2 nut\n255 ignore"])
def test_a_wide_void_is_a_crowd_and_an_outline_is_not(text, save, write, load):
    values = outlined(CLASSES, 255).astype(np.uint8)
    values[4:36, 84:] = 255
    save(values), write("classes.txt", text)
    split = load(".").train
    assert sorted(split.targets(0)[0].tolist()) == BOXES and split.classes == ("bolt", "nut")
    assert split.boxes[split.crowds].tolist() == [[84, 4, 16, 32]] * 2


@pytest.mark.parametrize(("value", "places"), [(1, np.s_[2, 2:60:9]), (254, np.s_[12:14, 12:38:5])])
def test_faint_noise_in_black_and_white_is_no_object(value, places, save, read):
    mask = np.sign(OBJECTS) * 255
    mask[places] = value
    save(mask)
    assert boxes(read()[0][0]) == BOXES


@pytest.mark.parametrize(("image", "mask"), [("image_{}", "mask_{}"), ("{}", "gt{}"), ("a_{}", "a_{}_manual1")])
def test_names_may_differ_by_a_word(image, mask, write_image, tmp_path, read):
    (tmp_path / "masks").mkdir()
    for number in 1, 2:
        write_image(f"images/{image.format(number)}.png")
        Image.fromarray(number == OBJECTS).save(tmp_path / f"masks/{mask.format(number)}.png")
    assert list(map(boxes, read()[0])) == [BOXES[:1], BOXES[2:]]


def test_an_earlier_run_goes_on_without_the_class_list(save, write, read, tmp_path):
    save(OBJECTS), write("classes.txt", "bolt\nnut\nwasher")
    keys = migrated_run_config({"format_version": 3}, tmp_path)["data"]
    assert read(**keys)[0] == [[("object", box) for box in BOXES]]


def test_a_listed_background_is_no_void(save, write, load):
    save(painted(255, 1, 2, values=CLASSES)), write("classes.txt", "0 unlabeled\n1 bolt\n2 nut\n255 background")
    split = load(".").train
    assert sorted(split.targets(0)[0].tolist()) == BOXES and not split.crowds.any()
