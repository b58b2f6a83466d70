import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models import ResNet50_Weights

from harness import BadInput
from harness.data import image_folder, imaging
from suites.yolov7.steps import letterbox

GREY = np.repeat(np.repeat(np.array([[20, 100, 180], [240, 60, 140]], np.uint8), 16, 0), 16, 1)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif, quality=100)


FILES = {
    "grey.PNG": lambda path: Image.fromarray(GREY).save(path),
    "alpha.png": lambda path: Image.fromarray(GREY).convert("RGBA").save(path),
    "grey alpha.png": lambda path: Image.fromarray(GREY).convert("LA").save(path),
    "palette.png": lambda path: Image.fromarray(GREY).convert("RGB").quantize().save(path, transparency=0),
    "deep.png": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "print.JPG": lambda path: Image.fromarray(GREY).convert("CMYK").save(path, quality=100),
    "wéb.webp": lambda path: Image.fromarray(GREY).save(path, lossless=True),
    "turned.jpeg": turned,
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_picture_reads_the_same(tmp_path, name):
    FILES[name](tmp_path / name)
    assert image_folder.read(tmp_path).sizes == {name: (48, 32)}
    np.testing.assert_allclose(np.asarray(imaging.read(tmp_path / name), int), np.dstack([GREY] * 3), atol=2)


def test_other_files_are_listed_and_damage_is_refused(tmp_path):
    for name in ("notes.txt", "empty.jpg", "._a.png"):
        (tmp_path / name).touch()
    with pytest.raises(BadInput, match="holds no JPEG, PNG or WebP"):
        image_folder.read(tmp_path)
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "a.jpg")
    assert image_folder.read(tmp_path).other_files == ["._a.png", "empty.jpg", "notes.txt"]
    path.write_bytes(path.read_bytes()[:-600])
    with pytest.raises(BadInput, match=r"a\.jpg.*truncated"):
        image_folder.read(tmp_path)


def test_a_huge_picture_is_refused_unread(tmp_path):
    Image.new("1", (14_000, 14_000)).save(tmp_path / "huge.png")
    with pytest.raises(BadInput, match=r"huge\.png has over 170 megapixels"):
        image_folder.read(tmp_path)


@pytest.mark.parametrize("name", ["285/chelsea.png", "872/camera.png"])
def test_the_crop_is_torchvisions(photos, name):
    picture = imaging.read(photos / name)
    torch.testing.assert_close(
        imaging.cropped(picture, (224, 224)), ResNet50_Weights.IMAGENET1K_V1.transforms()(picture)
    )


@pytest.mark.parametrize("size", [(300, 200), (200, 300), (1000, 90)])
@pytest.mark.parametrize(
    "preprocess",
    [
        lambda picture: letterbox(picture, (320, 256)),
        lambda picture: imaging.padded(picture, (320, 480), 300, 400, [0] * 3, unit=255),
        lambda picture: imaging.stretched(picture, (320, 256)),
    ],
)
def test_a_box_is_mapped_back_to_where_it_was_drawn(size, preprocess):
    box, picture = [size[0] // 4, size[1] // 5, size[0] // 2, size[1] * 4 // 5], Image.new("RGB", size)
    picture.paste("white", box)
    (values,), frame = imaging.parts(preprocess, picture)
    rows, columns = (values[0] > 0.5).nonzero().T
    seen = {"boxes": [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], "scores": [1.0], "labels": [0]}
    np.testing.assert_allclose(imaging.mapped_back(seen, frame, size)["boxes"][0], box, atol=max(size) / 256)
