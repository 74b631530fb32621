import contextlib
import shutil
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from detector.errors import UserError
from detector.loading.decoding import decode_image, to_tensor
from detector.portable.images import probe_image
from detector.portable.pixels import ReadOptions, resized_size


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "rgb"),
    [
        ("1", 1, "png", [255] * 3),
        ("L", 77, "png", [77] * 3),
        ("LA", (77, 255), "png", [77] * 3),
        ("P", (200, 100, 50), "gif", [200, 100, 50]),
        ("RGBA", (200, 100, 50, 255), "png", [200, 100, 50]),
        ("RGBA", (200, 100, 50, 0), "png", [255] * 3),
        ("CMYK", (255, 0, 255, 0), "jpg", [0, 255, 0]),
        ("I;16", 100 * 257, "png", [100] * 3),
        ("I;16B", 100 * 257, "tif", [100] * 3),
        ("I", 100 * 257, "tif", [100] * 3),
        ("F", 0.2, "tif", [51] * 3),
        ("RGB", (200, 100, 50), "jp2", [200, 100, 50]),
        ("I;16", 100 * 257, "j2k", [100] * 3),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, colour, suffix, rgb):
    Image.new(mode, (16, 8), colour).save(tmp_path / f"a.{suffix}")
    image = decode_image(tmp_path / f"a.{suffix}").pixels
    assert (image.dtype, image.shape, image[:, 4, 4].tolist()) == (torch.uint8, (3, 8, 16), rgb)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_images_are_turned_as_a_viewer_turns_them(write_image, suffix, orientation):
    path = write_image(f"a.{suffix}", (10, 6), orientation)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    with Image.open(path) as image:
        assert np.array_equal(to_tensor(image).permute(1, 2, 0), expected)
    assert np.array_equal(decode_image(path).pixels.permute(1, 2, 0), expected)
    assert probe_image(path)[:2] == decode_image(path, ReadOptions(exif="ignore")).pixels.shape[1:]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif"])
def test_a_truncated_file_is_named_by_the_quick_check(write_image, suffix):
    path = write_image(f"a.{suffix}")
    whole = path.read_bytes()
    for length in (0, 10, len(whole) // 2):
        path.write_bytes(whole[:length])
        for reader in (probe_image, decode_image):
            with pytest.raises(UserError, match=f"a.{suffix}"):
                reader(path)


def test_bytes_after_the_end_are_no_damage(write_image):
    path = write_image("a.jpg")
    path.write_bytes(path.read_bytes() + b"a phone's trailer")
    assert probe_image(path) == (60, 100, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif"])
def test_a_damaged_file_is_read_or_named(write_image, suffix, monkeypatch):
    monkeypatch.setattr("detector.portable.images.MAX_PIXELS", 10_000)
    path = write_image(f"a.{suffix}", (10, 6), 6)
    whole, random = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    for _ in range(100):
        damaged = whole.copy()
        damaged[random.integers(0, min(200, len(whole)), 3)] = random.integers(0, 256, 3)
        path.write_bytes(damaged.tobytes())
        with contextlib.suppress(UserError):
            assert decode_image(path).pixels.shape[0] == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [14_200, 20_000, 100_000])
def test_the_limit_on_pixels_is_above_a_phone_and_read_from_the_header(write_image, side):
    path = write_image("a.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with contextlib.nullcontext() if side == 14_200 else pytest.raises(UserError, match="300,000,000 pixels"):
        assert probe_image(path)[0] == side
    with pytest.raises(Image.DecompressionBombError):  # Pillow's own limit still holds for everyone else
        Image.open(path)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_a_narrow_range_is_stretched_in_spite_of_stray_pixels(tmp_path, dtype):
    values = np.full((80, 100), 7410, dtype)
    values[20:60, 10:50] = 7540
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert decode_image(tmp_path / "a.tif", ReadOptions(contrast="stretch")).pixels.unique().tolist() == [0, 255]
    assert len(decode_image(tmp_path / "a.tif").pixels.unique()) == 1
    values[0, :2] = 0, 65535
    stretched = to_tensor(Image.fromarray(values), ReadOptions(contrast="stretch"))
    assert (stretched[0, 70, 70], stretched[0, 30, 30]) == (85, 170)


def test_stretching_keeps_a_tiny_object_and_leaves_8_bits_alone():
    values = np.full((200, 200), 7410, np.uint16)
    assert to_tensor(Image.fromarray(values), ReadOptions(contrast="stretch")).unique().tolist() == [29]
    values[:2, :2] = 7420
    assert to_tensor(Image.fromarray(values), ReadOptions(contrast="stretch")).unique().tolist() == [0, 255]
    assert to_tensor(Image.fromarray(np.uint8([[100, 110]])), ReadOptions(contrast="stretch")).unique().tolist() == [
        100,
        110,
    ]


@pytest.mark.parametrize(
    ("size", "suffix", "limits", "factor"),
    [
        ((800, 600), "jpg", (75, 999), 8),
        ((800, 600), "jpg", (76, 999), 4),
        ((800, 600), "jpg", (999, 400), 2),
        ((800, 600), "jpg", (301, 999), 1),
        ((800, 602), "jpg", (32, 999), 2),
        ((801, 600), "jpg", (32, 999), 1),
        ((800, 600), "png", (32, 999), 1),
    ],
)
def test_a_jpeg_is_decoded_no_larger_than_it_is_needed(tmp_path, size, suffix, limits, factor):
    picture, exif = Image.new("RGB", size), Image.Exif()
    picture.paste("white", (160, 80, 480, 240))
    exif[0x0112] = 6
    picture.save(path := tmp_path / f"a.{suffix}", exif=exif)
    (pixels, found), full = decode_image(path, ReadOptions(size_limits=limits)), decode_image(path).pixels
    assert found == factor and resized_size(*pixels.shape[1:], *limits) == resized_size(*full.shape[1:], *limits)
    assert (pixels - torch.nn.functional.avg_pool2d(full.float(), factor)).abs().mean() < 1


HEIC = Path(__file__).with_name("turned.heic")  # 96x64 in red, green, blue and white quarters, to be turned right


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "a.heif", "renamed.jpg"])
def test_a_phones_heif_photo_is_turned_once(tmp_path, name):
    pytest.importorskip("pi_heif")
    path = shutil.copy(HEIC, tmp_path / name)
    pixels, reduction = decode_image(path, ReadOptions(size_limits=(8, 8)))
    assert (pixels.shape, reduction, probe_image(path)) == ((3, 96, 64), 1, (96, 64, 1))
    quarters = [[[30, 30, 220], [220, 30, 30]], [[235, 235, 235], [30, 200, 30]]]
    np.testing.assert_allclose(pixels[:, 24::48, 16::32].permute(1, 2, 0).int(), quarters, atol=3)
    for length in (12, 300, 650):
        path.write_bytes(HEIC.read_bytes()[:length])
        with pytest.raises(UserError, match=name):
            decode_image(path)


def test_without_its_library_a_heif_photo_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(UserError, match=r"turned\.heic.*pip install pi-heif"):
        decode_image(HEIC)


def test_a_raw_files_preview_is_not_taken_for_the_photo(tmp_path):
    Image.new("RGB", (16, 12)).save(tmp_path / "a.DNG", "TIFF")
    with pytest.raises(UserError, match="raw files are not read"):
        decode_image(tmp_path / "a.DNG")
