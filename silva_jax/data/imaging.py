"""The published imaging data sets, as items. Images are channels first, between 0 and 1."""

from pathlib import Path

import numpy as np
import scipy.io

from silva_jax.data.datasets import Item, ItemDataset
from silva_jax.data.pictures import read_flow, read_image, read_trimap
from silva_jax.extras import h5py

_FRAMES = 8


def _images(folder: Path) -> tuple[Item, ...]:
    return tuple({"image": read_image(path, 1)} for path in sorted(folder.glob("*.png")))


def read_train400(folder: Path) -> ItemDataset:
    images = _images(folder)
    return ItemDataset(train=images[:-20], validation=images[-20:])


def read_test_images(folder: Path) -> ItemDataset:
    return ItemDataset(test=_images(folder))


def read_brain_mri(folder: Path) -> ItemDataset:
    mask = scipy.io.loadmat(folder / "masks/mask_20.mat")["mask_matrix"] > 0
    return ItemDataset(test=_images(folder / "images"), shared={"mask": mask})


def read_video_sci(folder: Path) -> ItemDataset:
    """The first snapshot's frames of each scene, and the masks that the scenes share."""
    scenes = [scipy.io.loadmat(folder / f"{name}.mat") for name in ("drop", "runner", "traffic")]
    videos = (np.moveaxis(scene["orig"], -1, 0)[:_FRAMES] / np.float32(255) for scene in scenes)
    masks = np.moveaxis(scenes[0]["mask"], -1, 0) > 0
    return ItemDataset(test=tuple({"video": v} for v in videos), shared={"masks": masks})


def split_cube(cube: np.ndarray) -> ItemDataset:
    """Disjoint bands of rows: 55% train, 15% validate and 30% test. Training's peak becomes 1."""
    parts = np.split(cube, [int(share * cube.shape[1]) for share in (0.55, 0.7)], 1)
    train, validation, test = (({"cube": (x / parts[0].max()).astype("float32")},) for x in parts)
    return ItemDataset(train=train, validation=validation, test=test)


def read_jasper_ridge(folder: Path) -> ItemDataset:
    pixels = scipy.io.loadmat(folder / "jasperRidge2_R198.mat")["Y"]
    return split_cube(pixels.reshape(-1, 100, 100).swapaxes(1, 2))


def read_indian_pines(folder: Path) -> ItemDataset:
    return split_cube(np.moveaxis(np.load(folder / "Indian_pines_corrected.npy"), -1, 0))


def read_receive_array(folder: Path) -> ItemDataset:
    """The system matrix, whose columns are an 8 x 8 grid, and five scans with no true images."""

    def read(name: str) -> np.ndarray:
        with h5py.File(folder / f"{name}.mat") as file:
            return file[name]["real"] + 1j * file[name]["imag"]

    matrix = read("S").reshape(8, 8, -1).T.reshape(-1, 64)
    scans = np.concatenate([read(f"b{number}") for number in range(1, 6)])
    return ItemDataset(shared={"matrix": matrix, "scans": scans})


def read_alphamatting(folder: Path) -> ItemDataset:
    """GT01 to GT20 train, but for every seventh, which validates. Test images have Trimap1."""

    def read(number: int) -> Item:
        name = f"GT{number:02}.png"
        return {
            "image": read_image(folder / "input_training_lowres" / name),
            "trimap": read_trimap(folder / "trimap_training_lowres/Trimap1" / name),
            "alpha": read_image(folder / "gt_training_lowres" / name, 1),
        }

    return ItemDataset(
        train=tuple(read(number) for number in range(1, 21) if number % 7 != 3),
        validation=tuple(map(read, range(3, 21, 7))),
        test=tuple(map(read, range(21, 28))),
    )


def read_middlebury(folder: Path) -> ItemDataset:
    """In grey."""
    pairs = (
        {
            "first": read_image(path.with_name("frame10.png"), 1),
            "second": read_image(path.with_name("frame11.png"), 1),
            "flow": read_flow(path),
        }
        for path in sorted(folder.glob("*/flow10.flo"))
    )
    return ItemDataset(test=tuple(pairs))
