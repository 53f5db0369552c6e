"""Photographs as phones, scanners and network drives leave them."""

import io
import os
import pickle
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from toys import photo

import rdfml_ext as rx
from rdfml_ext.data import images
from rdfml_ext.data.listed_files import read_listed_files
from rdfml_ext.data.readers import image_files, read_unlabelled


def read(image):
    return read_unlabelled(image).load(torch.tensor([0]), 32)[0]


def assert_shows(image, picture, levels=4):
    assert 255 * (read(image) - read(picture)).abs().mean() < levels


def exif(*entries):
    """A block of (tag, type, count, value) entries."""
    table = values = b""
    for tag, kind, count, data in entries:
        if len(data) > 4:
            data, values = struct.pack("<I", 14 + 12 * len(entries) + len(values)), values + data
        table += struct.pack("<HHI4s", tag, kind, count, data)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4) + values


@pytest.mark.parametrize(
    "oddity",
    [(282, 10, 1, struct.pack("<ii", -1, 0)), (282, 2, 3, b"72\0"), (305, 5, 1, bytes(range(8)))],
)
def test_a_photo_is_set_upright_whatever_else_is_in_its_exif(oddity, tmp_path):
    sideways = photo().transpose(Image.Transpose.ROTATE_90)
    sideways.save(tmp_path / "a.jpg", quality=95, exif=exif((274, 3, 1, b"\6\0"), oddity))
    photo().save(tmp_path / "b.png", exif=b"Exif\0\0" + bytes(16))
    for file in tmp_path.iterdir():
        assert_shows(file, photo())


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_orientation_is_as_pillow_shows_it(orientation, suffix, tmp_path):
    tags = Image.Exif()
    tags[274] = orientation
    photo().save(file := tmp_path / f"a.{suffix}", exif=tags)
    assert_shows(file, ImageOps.exif_transpose(Image.open(file)), levels=1e-3)


def test_a_jpeg_over_the_limit_of_other_formats_is_decoded_small(tmp_path, monkeypatch):
    large = photo(width=800, height=600)
    large.save(tmp_path / "a.jpg"), large.save(tmp_path / "a.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 100_000)
    assert_shows(tmp_path / "a.jpg", large)
    assert images.read_image(tmp_path / "a.jpg", None).shape == (3, 300, 400)
    with pytest.raises(rx.InputError, match="over the limit"):
        read(tmp_path / "a.png")


@pytest.mark.parametrize(("scale", "dtype"), [(257, np.uint16), (4, np.uint16), (1, np.int32)])
def test_all_integer_scans_share_one_scale_and_keep_their_levels(scale, dtype, tmp_path):
    levels = np.asarray(photo(width=32, height=32).convert("L")).astype(dtype) * scale
    Image.fromarray(levels).save(tmp_path / "a.tif")
    torch.testing.assert_close(read(tmp_path / "a.tif")[0], torch.tensor(levels / 65535).float())


@pytest.mark.parametrize("level", [-1000, 10**6])
def test_a_scan_outside_that_scale_is_refused(level, tmp_path):
    Image.fromarray(np.full((4, 4), level, np.int32)).save(tmp_path / "a.tif")
    with pytest.raises(rx.InputError, match="16 unsigned bits"):
        read(tmp_path / "a.tif")


def linear_profile():
    """An ICC profile with sRGB's primaries, and no gamma."""

    def xyz(*values):
        return b"XYZ " + struct.pack(">4i", 0, *(round(65536 * value) for value in values))

    tags = dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), b"curv" + bytes(8))
    tags |= {b"rXYZ": xyz(0.4361, 0.2225, 0.0139), b"gXYZ": xyz(0.3851, 0.7169, 0.0971)}
    tags |= {b"bXYZ": xyz(0.1431, 0.0606, 0.7141), b"wtpt": xyz(0.9642, 1, 0.8249)}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += name + struct.pack(">II", start + len(body), len(content))
        body += content
    header = struct.pack(">III", start + len(body), 0, 0x02100000) + b"mntrRGB XYZ " + bytes(12)
    return (header + b"acsp" + bytes(28) + tags[b"wtpt"][8:]).ljust(128, b"\0") + table + body


@pytest.mark.parametrize(
    ("profile", "shown"), [(linear_profile(), 137), (b"damaged", 64)], ids=["linear", "damaged"]
)
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied_as_a_viewer_does(profile, shown, mode, tmp_path):
    grey = Image.new("RGB", (32, 32), (64, 64, 64)).convert(mode, palette=Image.Palette.ADAPTIVE)
    grey.save(tmp_path / "a.png", icc_profile=profile)
    assert 255 * read(tmp_path / "a.png").mean() == pytest.approx(shown, abs=1)


@pytest.mark.parametrize("kind", ["EPS", "PDF", "ICO", "TGA"])
def test_only_the_documented_formats_are_opened(kind, tmp_path):
    photo().save(tmp_path / "a.jpg", kind)
    with pytest.raises(rx.InputError, match=r"a\.jpg.*none of JPEG, PNG"):
        read(tmp_path / "a.jpg")


def test_a_folder_gives_its_photos_under_any_name_and_not_its_thumbnails(tmp_path):
    (tmp_path / "@eaDir/1.jpg").mkdir(parents=True)
    names = ["1.jpg", "2.HEIC", "download"]
    for name in *names, "@eaDir/1.jpg/SMALL.jpg":
        photo().save(tmp_path / name, "JPEG")
    (tmp_path / "README").write_text("words")
    assert [file.name for file in image_files(tmp_path)] == names


def test_heic_is_read_with_its_extra_and_named_without(tmp_path, monkeypatch):
    pytest.importorskip("pillow_heif")
    photo().save(tmp_path / "a.heic", quality=95)
    assert_shows(tmp_path, photo())
    monkeypatch.setattr(images, "FORMATS", ["PNG"])
    with pytest.raises(rx.InputError, match=r"a\.heic.*\[heic\]"):
        read(image_files(tmp_path)[0])


def test_an_open_file_bytes_and_one_array_are_each_one_photo(tmp_path):
    photo().save(tmp_path / "a.png")
    with (tmp_path / "a.png").open("rb") as file:
        content = file.read()
        for given in file, content, [io.BytesIO(content)], np.array(photo()):
            assert len(read_unlabelled(given)) == 1
            assert_shows(given, photo(), levels=1)


def test_a_pipe_under_a_photos_name_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(rx.InputError, match="not a regular file"):
        read(tmp_path)


def test_class_folders_whose_names_are_not_utf8_can_be_split_and_pickled(tmp_path):
    for index in range(6):
        (folder := tmp_path / os.fsdecode(b"caf\xe9 %d" % index)).mkdir()
        photo(index).save(folder / "a.png")
    train = rx.load_dataset(tmp_path, "auto").train
    assert torch.equal(pickle.loads(pickle.dumps(train))[0][0], train[0][0])


def test_tiny_imagenet_is_recognised(tmp_path):
    for folder in "train/n01/images", "train/n02/images", "val/images", "test/images":
        (tmp_path / folder).mkdir(parents=True)
        photo().save(tmp_path / folder / "a.JPEG", "JPEG")
    with pytest.raises(rx.InputError, match="Tiny ImageNet"):
        rx.load_dataset(tmp_path)
    assert rx.load_dataset(tmp_path / "train").train.classes == ["n01", "n02"]


def test_listed_files_of_one_name_are_each_found_in_their_own_class(tmp_path):
    entries = [(f"c{index}/1.png", f"c{index}") for index in range(300)]
    for name, label in entries:
        (tmp_path / label).mkdir(), (tmp_path / name).touch()
    for listed in entries, [("1.png", label) for _, label in entries]:
        assert read_listed_files(tmp_path, listed, None).files == [tmp_path / n for n, _ in entries]
