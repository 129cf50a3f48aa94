"""Data sets by name: from `SILVA_DATA_DIR`, else the user's cache, else a checked download."""

import dataclasses
import functools
import importlib.metadata
import importlib.resources
import os
import textwrap
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pooch

from silva_jax.data import algorithms, fields, imaging, molecules, scenes, synthetic
from silva_jax.data.cifar import read_cifar_subset
from silva_jax.data.datasets import ArrayDataset, Dataset, NodeDataset, random_split
from silva_jax.data.mnist import read_mnist
from silva_jax.data.planetoid import read_planetoid
from silva_jax.data.receipt import DataReceipt
from silva_jax.data.systems import read_cascaded_tanks, read_silverbox
from silva_jax.data.tu import read_tu
from silva_jax.graph.knn import make_knn_edge_index


class MissingDataError(FileNotFoundError):
    """A data set is not on this machine and was not downloaded. The message says how to get it."""


@dataclasses.dataclass(frozen=True)
class Published:
    """A data set that lives in files.

    Attributes:
        receipt: Its `source` is the address that the files' names are added to, and its `checksum`
            that of the arrays read.
        files: The checksum of each file as published. A long series has only the arrays' checksum.
        addresses: What to add to `source` for a file, where that is not its name.
        by_hand: For files that cannot simply be downloaded, how to make them.
    """

    folder: str
    read: Callable[[Path], Dataset]
    receipt: DataReceipt
    files: dict[str, str | None]
    by_hand: str = ""
    addresses: dict[str, str] = dataclasses.field(default_factory=dict)

    def load(self, download: bool) -> Dataset:
        folder = self._find(download)
        dataset = self.read(folder)
        if dataset.checksum() != self.receipt.checksum:
            raise ValueError(
                f"The files in {folder} do not hold the published data. Fetch them again from "
                f"{self.receipt.source}, or use the format's reader for data of your own."
            )
        return dataclasses.replace(dataset, receipt=self.receipt)

    def _find(self, download: bool) -> Path:
        cache = pooch.os_cache("silva_jax") / self.folder
        root = os.environ.get("SILVA_DATA_DIR")
        places = [Path(root) / self.folder, cache] if root else [cache]
        for place in places:
            if all((place / name).is_file() for name in self.files):
                return place
        names = textwrap.shorten(", ".join(self.files), 400, placeholder=" and so on")
        advice = f"Get {names} from {self.receipt.source} and put them in {places[0]}" + (
            "." if root else f", or in the folder {self.folder} under SILVA_DATA_DIR."
        )
        if self.by_hand or not download:
            raise MissingDataError(
                f"The data is not on this machine. {advice} {self.by_hand}".strip()
            )
        urls = {name: self.receipt.source + address for name, address in self.addresses.items()}
        fetcher = pooch.create(cache, self.receipt.source, registry=self.files, urls=urls)
        try:
            for name in self.files:
                fetcher.fetch(name)
        except (OSError, ValueError) as error:
            raise MissingDataError(f"The download failed. {advice} The cause: {error}") from error
        return cache


def load_dataset(name: str, *, download: bool = True) -> Dataset:
    """One of `dataset_names()`, with its receipt."""
    key = name.lower()
    if key in _BUILT_IN:
        return _BUILT_IN[key]()
    if key in published():
        return published()[key].load(download)
    raise ValueError(f"Unknown data set {name!r}. Choose one of {', '.join(dataset_names())}.")


def dataset_names() -> list[str]:
    return [*_BUILT_IN, *published()]


@functools.cache
def published() -> dict[str, Published]:
    readers: dict[str, Callable[[Path], Dataset]] = {
        "cora": lambda folder: read_planetoid(folder, "cora"),
        "citeseer": lambda folder: read_planetoid(folder, "citeseer"),
        "mutag": lambda folder: read_tu(folder, "MUTAG"),
        "mnist": read_mnist,
        "cifar10_subset": read_cifar_subset,
        "silverbox": read_silverbox,
        "cascaded_tanks": read_cascaded_tanks,
        "train400": imaging.read_train400,
        "bsd68": imaging.read_test_images,
        "set12": imaging.read_test_images,
        "brain_mri": imaging.read_brain_mri,
        "video_sci": imaging.read_video_sci,
        "jasper_ridge": imaging.read_jasper_ridge,
        "indian_pines": imaging.read_indian_pines,
        "mpi_receive_array": imaging.read_receive_array,
        "alphamatting": imaging.read_alphamatting,
        "middlebury_flow": imaging.read_middlebury,
        "darcy": fields.read_darcy,
        "rmd17_ethanol": molecules.read_ethanol,
    }
    text = importlib.resources.files(__package__).joinpath("published.toml").read_text("utf-8")
    return {name: _entry(readers[name], **entry) for name, entry in tomllib.loads(text).items()}


def _entry(read: Callable, folder: str, receipt: dict, **listed: Any) -> Published:
    addresses = {
        series["name"].format(each): series.get("address", series["name"]).format(each)
        for series in listed.get("series", ())
        for each in series.get("each") or range(1, series["count"] + 1)
    }
    files = dict.fromkeys(addresses) | listed.get("files", {})
    return Published(
        folder, read, DataReceipt(**receipt), files, listed.get("by_hand", ""), addresses
    )


def _digits(as_graph: bool) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = (digits.data / 16).astype(np.float32), digits.target.astype(np.int32)
    dataset = ArrayDataset(x=np.reshape(x, (-1, 1, 8, 8)), y=y, **random_split(len(y)))
    if as_graph:
        edges = make_knn_edge_index(x, 8, undirected=True)
        dataset = NodeDataset(**vars(dataset) | {"x": x}, edge_index=edges)
    receipt = DataReceipt(
        source="sklearn.datasets.load_digits",
        revision=f"scikit-learn {importlib.metadata.version('scikit-learn')}",
        split="60% train, 20% validation and 20% test, at random with seed 0",
        license="CC BY 4.0",
        credit="E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, 1998",
        checksum=dataset.checksum(),
    )
    return dataclasses.replace(dataset, receipt=receipt)


def _generated(make: Callable[..., Dataset], *arguments: Any) -> Dataset:
    dataset = make(*arguments, seed=0)
    receipt = DataReceipt(
        source=f"silva_jax.{make.__name__}",
        revision="seed 0",
        split="at random",
        license="generated",
        checksum=dataset.checksum(),
        synthetic=True,
    )
    return dataclasses.replace(dataset, receipt=receipt)


_BUILT_IN: dict[str, Callable[[], Dataset]] = {
    "digits": lambda: _digits(as_graph=False),
    "digits_graph": lambda: _digits(as_graph=True),
    "communities": lambda: _generated(synthetic.make_communities),
    "rings": lambda: _generated(synthetic.make_rings),
    "spirals": lambda: _generated(synthetic.make_spirals),
    "oscillator": lambda: _generated(synthetic.make_oscillator),
    "leaves": lambda: _generated(scenes.make_leaves),
    "mixtures": lambda: _generated(scenes.make_mixtures),
    "composites": lambda: _generated(scenes.make_composites),
    "coils": lambda: _generated(scenes.make_coils),
    "molecules": lambda: _generated(molecules.make_molecules),
    "screened_poisson": lambda: _generated(fields.make_screened_poisson),
    "reaction_diffusion": lambda: _generated(fields.make_reaction_diffusion, 128, 40),
    "small_reaction_diffusion": lambda: _generated(fields.make_reaction_diffusion, 16, 4),
    "small_bfs": lambda: _generated(
        algorithms.make_algorithm_runs, "bfs", (128, 16, 8), (8, 8, 16)
    ),
    **{
        name: functools.partial(_generated, algorithms.make_algorithm_runs, name)
        for name in algorithms.ALGORITHMS
    },
    # Around the steady states of the default economy, and of one with full depreciation.
    "growth": lambda: _generated(synthetic.make_growth_states, 5.4),
    "brock_mirman": lambda: _generated(synthetic.make_growth_states, 0.19),
}
