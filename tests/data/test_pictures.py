import h5py
import numpy as np
import pytest
from PIL import Image

import silva_jax as sj
from silva_jax.data.catalog import published

GREY = np.kron(np.uint8([[0, 128], [255, 128]]), np.ones((8, 8), "u1"))


def saved(mode):
    if mode == "P":
        image = Image.fromarray(np.uint8(np.select([GREY == 255, GREY == 128], [1, 2])))
        image.putpalette([0, 0, 0, 255, 255, 255, 128, 128, 128])
        return image
    return (
        Image.fromarray(257 * np.uint16(GREY))
        if mode == "16"
        else Image.fromarray(GREY).convert(mode)
    )


@pytest.mark.parametrize(
    "name",
    ["L.png", "P.png", "RGB.png", "RGBA.png", "LA.png", "16.png", "16.tif", "RGB.JPG", "L.bmp"],
)
def test_a_trimap_reads_the_same_however_it_was_saved(name, tmp_path):
    saved(name.split(".")[0]).save(tmp_path / name)
    assert np.array_equal(sj.read_trimap(tmp_path / name), np.round(GREY / 127.5)[None] / 2)
    np.testing.assert_allclose(
        sj.read_image(tmp_path / name), np.stack([GREY / 255] * 3), atol=0.02
    )


def test_files_that_cannot_be_understood_say_why(tmp_path):
    Image.fromarray(GREY // 127).save(tmp_path / "classes.png")
    Image.fromarray(np.float32(GREY)).save(tmp_path / "float.tif")
    (tmp_path / "cut.flo").write_bytes(b"PIEH" + np.int32([10**6, 10**6, 0]).tobytes())
    for read, name, message in [
        (sj.read_trimap, "classes.png", "class numbers"),
        (sj.read_image, "float.tif", "32-bit"),
        (sj.read_flow, "classes.png", "not a .flo"),
        (sj.read_flow, "cut.flo", "16 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(tmp_path / name)


def test_a_flow_file_keeps_its_order_and_marks_unknowns(tmp_path):
    vectors = np.float32([1, 2, 3, 4, 1e10, 0])
    (path := tmp_path / "a.flo").write_bytes(
        b"PIEH" + np.int32([3, 1]).tobytes() + vectors.tobytes()
    )
    np.testing.assert_array_equal(sj.read_flow(path), [[[1, 3, np.nan]], [[2, 4, np.nan]]])


def test_a_pdebench_file_is_split_and_strided(tmp_path):
    fields = np.random.default_rng(0).random((30, 8, 6), np.float32)
    with h5py.File(path := tmp_path / "darcy.hdf5", "w") as file:
        file.update({"nu": fields, "tensor": 2 * fields[:, None], "x-coordinate": np.arange(8)})
    data = sj.read_pdebench(path, stride=2, limit=20)
    assert (len(data.train), len(data.validation), len(data.test)) == (16, 2, 2)
    assert np.array_equal(data.test[1]["output"][0], 2 * fields[19, ::2, ::2])
    with h5py.File(path, "a") as file:
        del file["nu"]
    with pytest.raises(ValueError, match="must hold nu.*It holds.*tensor"):
        sj.read_pdebench(path)


@pytest.mark.parametrize(
    ("name", "sizes"),
    {
        "train400": (380, 20, 0),
        "bsd68": (0, 0, 68),
        "set12": (0, 0, 12),
        "brain_mri": (0, 0, 50),
        "video_sci": (0, 0, 3),
        "jasper_ridge": (1, 1, 1),
        "indian_pines": (1, 1, 1),
        "mpi_receive_array": (0, 0, 0),
        "alphamatting": (17, 3, 7),
        "middlebury_flow": (0, 0, 6),
        "darcy": (950, 50, 50),
        "rmd17_ethanol": (950, 50, 1000),
    }.items(),
)
def test_real_items_have_their_published_numbers(data_dir, name, sizes):
    data = sj.load_dataset(name, download=False)
    assert tuple(map(len, (data.train, data.validation, data.test))) == sizes


def test_a_series_of_files_gets_an_address_for_each():
    entry = published()["brain_mri"]
    assert len(entry.files) == 51 and entry.files["masks/mask_20.mat"].startswith("sha256:")
    assert entry.addresses["images/brain_test_07.png"] == "data/BrainImages_test/brain_test_07.png"
