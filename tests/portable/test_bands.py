"""Files as scientists' programs save them give the pixels of the plain file, or an error that names the key."""

import contextlib
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from detector.errors import UserError
from detector.portable.images import decode_array, deep_samples, probe_image
from detector.portable.pixels import ReadOptions, as_picture, from_array, resize_bilinear

pytestmark = pytest.mark.filterwarnings("error")

BANDS = np.random.default_rng(0).integers(0, 256, (48, 64, 6), np.uint8)
BANDS[0, :4], BANDS[1, :4] = 0, 255
RGB, GREY = BANDS[..., :3], BANDS[..., 0]
DEEP = RGB.astype(np.uint16) * 16  # 12 bits
CUTOUT = np.pad(np.pad(np.full((20, 30), 255, np.uint8), 1, constant_values=90), [(13, 13), (16, 16)])


@pytest.fixture
def tiff(tmp_path):
    def write(*arrays, name="a.tif", file=None, **options):
        """Each array is written by itself. One may come with options of its own, as a pair."""
        with tifffile.TiffWriter(tmp_path / name, **(file or {})) as writer:
            for array, own in (one if isinstance(one, tuple) else (one, {}) for one in arrays):
                writer.write(array, **options | own)
        return tmp_path / name

    return write


def read(path, channels=None, contrast="stretch"):
    pixels, _ = decode_array(path, ReadOptions(contrast=contrast, channels=channels))
    assert pixels.dtype == np.uint8 and probe_image(path)[:2] == pixels.shape[:2]
    return pixels


def planes(array):
    return np.moveaxis(array, 2, 0)


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    "values",
    [
        RGB,
        RGB.astype(np.uint16) * 4,
        RGB.astype(np.uint16) * 257,
        DEEP.astype(np.int16) - 2000,
        (RGB - 128).view(np.int8),
        DEEP.astype(np.uint32) + 3_000_000_000,
        RGB.astype(np.float16),
        RGB / np.float32(700) - 0.1,
        RGB * 1e-9 + 5,
    ],
    ids=lambda values: values.dtype.name,
)
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "lzw", "predictor": True}, {"compression": "zstd", "tile": (32, 32)}, {"planarconfig": 2}],
)
def test_colour_of_any_depth_is_scaled_as_grey_is(tiff, values, order, options):
    array = planes(values) if "planarconfig" in options else values
    same(read(tiff(array, photometric="rgb", file={"byteorder": order}, **options)), RGB)
    if "planarconfig" not in options:
        same(read(tiff(values[..., 0], file={"byteorder": order}, **options)), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.png", lambda: imagecodecs.png_encode(DEEP)),
        ("alpha.png", lambda: imagecodecs.png_encode(np.dstack([DEEP, np.full_like(DEEP[..., 0], 65535)]))),
        ("a.jp2", lambda: imagecodecs.jpeg2k_encode(DEEP, reversible=True)),
        ("a.ppm", lambda: b"P6 64 48 65535\n" + DEEP.astype(">u2").tobytes()),
    ],
)
def test_deep_colour_in_other_formats(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content())
    same(read(path), RGB)
    same(read(path, contrast="fixed"), (DEEP / 257).round().astype(np.uint8))
    same(deep_samples(path).values[..., :3].astype(np.uint16), DEEP)
    path.write_bytes(content()[:-500])
    with pytest.raises(UserError, match=name):
        probe_image(path)


@pytest.mark.parametrize(
    ("dtype", "fill", "is_declared"),
    [
        *[("f4", fill, False) for fill in (np.nan, np.inf, -9999, np.finfo("f4").min, 9.96921e36)],
        *[("f4", -1.1, True), ("f8", np.nan, True), ("i2", -32768, False), ("u2", 65535, True), ("u2", 0, True)],
    ],
)
@pytest.mark.parametrize("rows", [1, 30])
def test_pixels_without_data_are_black_and_set_no_range(tiff, dtype, fill, is_declared, rows):
    values, expected = (DEEP + 7000).astype(dtype), RGB.copy()
    values[-rows:], expected[-rows:] = fill, 0
    tags = [(42113, "s", 0, str(fill), True)] * is_declared
    same(read(tiff(values, photometric="rgb", extratags=tags)), expected)
    same(read(tiff(values[..., 0], extratags=tags))[..., 0], expected[..., 0])


def test_an_image_without_any_data_is_black(tiff):
    assert not read(tiff(np.full((8, 8), np.nan, np.float32))).any()


@pytest.mark.parametrize("count", [2, 4, 5, 6])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(16), np.float32(7)])
def test_bands_are_the_same_in_every_layout(tiff, count, scale):
    expected = BANDS[..., :count]
    values, grey = expected * scale, {"photometric": "minisblack"}
    for path in (
        tiff(values, name="default.tif", photometric="rgb" if count == 4 else None),
        tiff(values, name="interleaved.tif", planarconfig=1, **grey),
        tiff(planes(values), name="planar.tif", planarconfig=2, **grey),
        tiff(planes(values), name="pages.tif", **grey),
        tiff(*planes(values), name="one_by_one.tif"),
        tiff(planes(values), name="imagej.tif", file={"imagej": True}, metadata={"axes": "CYX"}),
        tiff(planes(values), name="one_header.tif", file={"imagej": True}, metadata={"axes": "CYX"}, truncate=True),
        tiff(planes(values), name="a.ome.tif", metadata={"axes": "CYX"}, **grey),
    ):
        same(read(path, count), expected)
        with pytest.raises(UserError, match=rf"{path.name} .*model\.channels={count}"):
            read(path)
    same(from_array(values, ReadOptions(contrast="stretch", channels=count)), expected)


def test_less_usual_tiffs(tiff):
    same(read(tiff(RGB, file={"bigtiff": True, "byteorder": ">"})), RGB)
    same(read(tiff(DEEP, photometric="rgb", bitspersample=12)), RGB)
    same(read(tiff(255 - GREY, photometric="miniswhite", compression="lzw"))[..., 0], GREY)
    same(read(tiff(DEEP[..., 0], colormap=np.zeros((3, 2**16), np.uint16)))[..., 0], GREY)


def test_three_unnamed_pages_are_a_colour_picture(tiff):
    same(read(tiff(*planes(DEEP), metadata=None)), RGB)
    same(read(tiff(RGB, photometric="minisblack", planarconfig=1)), RGB)


@pytest.mark.parametrize(("axes", "name"), [("ZYX", "depths"), ("TYX", "times")])
@pytest.mark.parametrize("file", [{}, {"imagej": True}, {"ome": True}])
def test_depths_and_times_are_bands_only_by_the_key(tiff, axes, name, file):
    path = tiff(planes(DEEP), file=file, metadata={"axes": axes}, photometric="minisblack")
    with pytest.raises(UserError, match=rf"3 pages that it calls {name}.*model\.channels=3"):
        read(path)
    same(read(path, 3), RGB)


@pytest.mark.parametrize("values", [RGB, DEEP])
def test_overviews_and_thumbnails_are_no_pages(tiff, values):
    overview, thumbnail, options = (values[::2, ::2], {"subfiletype": 1}), RGB[::8, ::8], {"photometric": "rgb"}
    same(read(tiff(values, overview, **options)), RGB)
    same(read(tiff((values, {"subifds": 1}), overview, **options)), RGB)
    same(read(tiff(thumbnail, values, **options)), RGB)
    with pytest.raises(UserError, match="several sizes"):
        read(tiff(values, values[4:], **options))
    with pytest.raises(UserError, match="2 pages that may be bands, depths or times"):
        read(tiff(values, values, **options))


def test_stale_metadata_makes_no_stack(tiff):
    description = "ImageJ=1.53\nimages=30\nslices=30\n"
    same(read(tiff(DEEP[..., 0], description=description, metadata=None))[..., 0], GREY)


def test_a_faint_band_survives_beside_bright_ones_and_leaves_colour_alone(tiff):
    values = np.dstack([DEEP, BANDS[..., 3] / 100]).astype(np.float32)
    assert np.ptp(read(tiff(values, photometric="minisblack", planarconfig=1), 4)[..., 3]) >= 63
    values[..., 3] *= 1e6
    same(read(tiff(values, photometric="rgb"), 4), BANDS[..., :4])


def over_white(values):
    image = Image.fromarray(values).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


@pytest.mark.parametrize("colours", [RGB, GREY[..., None]])
def test_a_band_that_behaves_as_transparency_lies_over_white(tiff, tmp_path, colours):
    values = np.dstack([colours * (CUTOUT[..., None] > 0), CUTOUT])
    values[20, 20:24, :-1], values[21, 20:24, :-1] = 0, 255
    Image.fromarray(values).save(tmp_path / "a.tif")
    Image.fromarray(values).save(tmp_path / "a.png")
    deep = values.astype(np.uint16) * 257
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(deep))
    for name in ("a.tif", "a.png", "deep.png"):
        same(read(tmp_path / name), over_white(values))
    same(from_array(deep, ReadOptions()), over_white(values))
    if colours is RGB:
        same(read(tmp_path / "a.tif", 4), values)


def test_a_last_band_of_several_may_be_transparency_or_padding(tiff):
    options = {"photometric": "minisblack", "planarconfig": 1, "extrasamples": [0] * 5 + [2]}
    same(read(tiff(np.dstack([BANDS, np.full_like(GREY, 255)]), **options), 6), BANDS)
    same(read(tiff(np.dstack([RGB, 0 * GREY]), photometric="rgb", extrasamples=[0])), RGB)


def test_premultiplied_colours_are_not_dimmed_twice(tiff):
    values = np.dstack([RGB * (CUTOUT[..., None] / 255), CUTOUT]).round().astype(np.uint8)
    same(read(tiff(values, photometric="rgb", extrasamples=[1])), over_white(np.dstack([RGB, CUTOUT])))


@pytest.mark.parametrize("band", [BANDS[..., 3], np.where(CUTOUT, 20, 60), CUTOUT, np.where(CUTOUT, 90, 255)])
def test_a_fourth_band_of_data_is_refused_by_an_rgb_model(tiff, band):
    values = np.dstack([RGB, band]).astype(np.uint8)
    with pytest.raises(UserError, match=r"4 bands, of which the last does not behave .*model\.channels=4"):
        read(tiff(values, photometric="rgb"))
    with pytest.raises(UserError, match=r"model\.channels=4"):
        from_array(values, ReadOptions())


def test_a_band_that_marks_one_of_two_small_objects_is_data(tiff):
    values = np.zeros((48, 64, 4), np.uint8)
    values[4:10, 4:10], values[20:26, 20:26, :3] = 255, 255
    with pytest.raises(UserError, match="does not behave as transparency"):
        read(tiff(values))


def test_a_pngs_alpha_is_what_it_was_for_an_rgb_model(tmp_path):
    levels = np.indices((256, 256), np.uint8)
    Image.fromarray(values := np.dstack([levels[0]] * 3 + [levels[1]])).save(tmp_path / "a.png")
    with pytest.warns(UserWarning, match=r"looks like data.*model\.channels=4"):
        same(read(tmp_path / "a.png"), over_white(values))
    same(read(tmp_path / "a.png", 4), values)


def test_too_few_bands_are_refused_and_one_band_takes_grey(tiff):
    for values, channels in ((RGB, 4), (GREY, 2), (RGB, 1)):
        with pytest.raises(UserError, match=rf"takes {channels} \(model\.channels={channels}\)"):
            read(tiff(values), channels)
    for values in (GREY, np.dstack([GREY] * 3)):
        same(read(tiff(values), 1), GREY[..., None])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_images_are_turned_as_others_are(tiff, tmp_path, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(RGB).save(tmp_path / "plain.png", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "plain.png")))
    same(read(tiff(DEEP, photometric="rgb", extratags=[(274, "H", 1, orientation, True)])), expected)
    plain, deep = (tmp_path / "plain.png").read_bytes(), imagecodecs.png_encode(DEEP)
    (tmp_path / "a.png").write_bytes(deep[:33] + plain[33 : plain.index(b"IDAT") - 4] + deep[33:])
    same(decode_array(tmp_path / "a.png", ReadOptions(contrast="stretch"))[0], expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"file": {"imagej": True}}])
def test_a_damaged_stack_is_read_or_named(tiff, options, monkeypatch):
    monkeypatch.setattr("detector.portable.images.MAX_PIXELS", 10_000)
    path = tiff(planes(DEEP[:8, :10]), photometric="minisblack", **options)
    whole, random = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    for length in range(0, len(whole) - 200, 37):
        path.write_bytes(whole[:length].tobytes())
        with pytest.raises(UserError, match=r"a\.tif"):
            probe_image(path)
    for _ in range(100):
        damaged = whole.copy()
        damaged[random.integers(0, 300, 3)] = random.integers(0, 256, 3)
        path.write_bytes(damaged.tobytes())
        with contextlib.suppress(UserError):
            assert read(path).shape[2] == 3


def test_the_limit_on_values_is_read_from_the_header(tiff, monkeypatch):
    monkeypatch.setattr("detector.portable.images.MAX_PIXELS", 4000)
    with pytest.raises(UserError, match="6 bands or pages have more than 16,000 values"):
        probe_image(tiff(BANDS))


def test_without_the_libraries_plain_files_are_read_and_others_get_the_command(tiff, tmp_path, monkeypatch):
    plain = tiff(RGB, name="rgb.tif"), tiff(DEEP[..., 0], name="grey.tif")
    others = tiff(DEEP), tiff(BANDS[..., :4], name="4.tif"), tiff(GREY, GREY, name="pages.tif"), tmp_path / "a.png"
    others[-1].write_bytes(imagecodecs.png_encode(DEEP))
    for name in ("tifffile", "imagecodecs"):
        monkeypatch.setitem(sys.modules, name, None)
    for path in plain:
        same(read(path)[..., 0], GREY)
    for path in others:
        with pytest.raises(UserError, match="pip install tifffile imagecodecs"):
            read(path)


@pytest.mark.parametrize("count", [1, 2, 4, 6])
def test_any_bands_are_resized_and_shown(count):
    pixels = BANDS[..., :count]
    expected = [resize_bilinear(np.dstack([band] * 3), 9, 11, True)[..., 0] for band in planes(pixels)]
    same(resize_bilinear(pixels, 9, 11, True), np.dstack(expected))
    assert (as_picture(pixels).mode, as_picture(pixels).size) == ("RGB", (64, 48))


@pytest.mark.parametrize(
    ("dtype", "fill"), [("f4", -8888), ("f4", -9999.9), ("f4", 65535), ("f4", 1e20), ("i2", 32767), ("u2", 0)]
)
@pytest.mark.parametrize("rows", [1, 30])
def test_an_unusual_mark_far_from_the_data_sets_no_range(tiff, dtype, fill, rows):
    values, expected = (GREY + np.uint16(7000)).astype(dtype), GREY.copy()
    values[-rows:], expected[-rows:] = fill, 255 * (fill > 0)
    same(read(tiff(values))[..., 0], expected)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((48, 64, 40), {}), ((1, 48, 64, 5), {}), ((16, 16, 50), {}), ((16, 20, 50), {"metadata": {"axes": "YXC"}})],
)
def test_an_array_with_its_many_bands_last(tiff, shape, options):
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    same(read(tiff(values, **options), shape[-1]), values.reshape(shape[-3:]))
    with pytest.raises(UserError, match=f"model.channels={shape[-1]}"):
        read(tiff(values, **options))
