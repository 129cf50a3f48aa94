"""Solutions of PDEs. An item has an `input` and an `output` field, or a `trajectory`."""

import os
from pathlib import Path

import numpy as np
import scipy.integrate
import scipy.ndimage

from silva_jax.data.datasets import Item, ItemDataset
from silva_jax.extras import h5py

_MOST_ENTRIES = 2**31


def _pairs(x: np.ndarray, y: np.ndarray) -> tuple[Item, ...]:
    x, y = (np.reshape(v, (len(v), -1, *v.shape[-2:])).astype(np.float32) for v in (x, y))
    return tuple({"input": a, "output": b} for a, b in zip(x, y, strict=True))


def _split(items: tuple[Item, ...], **shared: np.ndarray) -> ItemDataset:
    tenth = max(len(items) // 10, 1)
    parts = items[: -2 * tenth], items[-2 * tenth : -tenth], items[-tenth:]
    return ItemDataset(train=parts[0], validation=parts[1], test=parts[2], shared=shared)


def read_darcy(folder: Path) -> ItemDataset:
    """The last 50 training fields validate. The test fields also come at twice the resolution."""
    train, test, fine = (
        _pairs(*map(np.load(folder / f"darcy_{name}.npz").get, "xy"))
        for name in ("train_16", "test_16", "test_32")
    )
    test = tuple(
        a | {f"fine_{k}": v for k, v in b.items()} for a, b in zip(test, fine, strict=True)
    )
    return ItemDataset(train=train[:-50], validation=train[-50:], test=test)


def read_pdebench(
    path: str | os.PathLike[str], stride: int = 1, limit: int | None = None
) -> ItemDataset:
    """A steady PDEBench file, such as Darcy's: `nu` is each input, and `tensor` each output.

    It takes the first `limit` fields, at every `stride`-th point. The last tenth tests, as in
    PDEBench, and the tenth before validates.
    """
    with h5py.File(path) as file:
        shapes = {name: getattr(file[name], "shape", ()) for name in file}
        x, y = (tuple(shapes.get(name, ())) for name in ("nu", "tensor"))
        if len(x) != 3 or y not in (x, (x[0], 1, *x[1:])):
            raise ValueError(
                f"{path} must hold nu of shape (fields, height, width) and tensor of shape "
                f"(fields, 1, height, width). It holds {dict(list(shapes.items())[:6])}."
            )
        count = min(x[0], x[0] if limit is None else limit)
        if count < 3 or stride < 1 or count * x[1] * x[2] > _MOST_ENTRIES * stride**2:
            raise ValueError(
                f"Expected stride >= 1, and from 3 fields up to 2^31 entries; got stride={stride} "
                f"and {count} fields of size {x[1:]}."
            )
        part = np.s_[:count, ..., ::stride, ::stride]
        return _split(_pairs(file["nu"][part], file["tensor"][part]))


def make_screened_poisson(*, seed: int) -> ItemDataset:
    """`u - laplacian(u) = f` on a periodic 8 x 8 grid."""
    forcing = np.random.default_rng(seed).normal(size=(200, 8, 8))
    rates = 4 * np.sin(np.pi * np.fft.fftfreq(8)) ** 2
    return _split(
        _pairs(forcing, np.fft.ifft2(np.fft.fft2(forcing) / (1 + rates + rates[:, None])).real)
    )


def make_reaction_diffusion(points: int, steps: int, *, seed: int) -> ItemDataset:
    """`du/dt = 0.01 u'' + sin(pi u) - u^3 / 2` on a ring of length 1, seen every 0.05 with noise.

    `shared` holds those constants, and the reaction's `rates` at some `values`, to score against.
    """
    random, coefficient, dt = np.random.default_rng(seed), 0.01, 0.05

    def reaction(u: np.ndarray) -> np.ndarray:
        return np.sin(np.pi * u) - u**3 / 2

    def rate(_: float, u: np.ndarray) -> np.ndarray:
        u = u.reshape(-1, points)
        bend = scipy.ndimage.convolve1d(u, [1, -2, 1], mode="wrap") * points**2
        return (coefficient * bend + reaction(u)).ravel()

    starts = scipy.ndimage.gaussian_filter1d(
        random.normal(size=(80, points)), points / 12, mode="wrap"
    )
    times = dt * np.arange(steps + 1)
    starts = 0.6 * starts.ravel() / starts.std()
    paths = scipy.integrate.solve_ivp(
        rate, (0, times[-1]), starts, t_eval=times, rtol=1e-7, atol=1e-9
    ).y
    paths = random.normal(paths, 0.002).reshape(80, 1, points, -1).transpose(0, 3, 1, 2)
    values = np.linspace(-1, 1, 101)
    return _split(
        tuple({"trajectory": path.astype(np.float32)} for path in paths),
        constants=np.array([coefficient, 1 / points, dt]),
        values=values,
        rates=reaction(values),
    )
