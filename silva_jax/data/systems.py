"""Measured dynamical systems from nonlinearbenchmark.org, in volts."""

from pathlib import Path

import numpy as np
import scipy.io

from silva_jax.data.datasets import SequenceDataset


def read_silverbox(folder: Path) -> SequenceDataset:
    """The multisine record. The last tenth of the official training range validates."""
    record = scipy.io.loadmat(folder / "SNLS80mV.mat")
    x, y = (record[name].T.astype(np.float32) for name in ("V1", "V2"))
    train, validation, test = np.split(np.arange(40650, 127400), [58556, 65062])
    return SequenceDataset(x=x, y=y, train=train, validation=validation, test=test)


def read_cascaded_tanks(folder: Path) -> SequenceDataset:
    """The training record and then the test record, which start from the same unknown state."""
    path = folder / "dataBenchmark.csv"
    table = np.loadtxt(path, np.float32, delimiter=",", skiprows=1, usecols=range(4))
    x, y = table.T.reshape(2, -1, 1)
    train, test = np.split(np.arange(len(x)), 2)
    return SequenceDataset(x=x, y=y, train=train, validation=train[:0], test=test)
