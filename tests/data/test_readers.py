import collections
import dataclasses
import functools
import gzip
import http.server
import os
import pickle
import struct
import threading

import numpy as np
import pooch
import pytest
import scipy.sparse

import silva_jax as sj
from silva_jax.data.catalog import published
from silva_jax.experiments.tasks.catalog import load_task

TU = {
    "A": "1, 2\n2, 1\n3, 4\n",
    "graph_indicator": "1\n1\n2\n2\n2\n",
    "graph_labels": "1\n-1\n",
    "node_labels": "7\n3\n3\n7\n7\n",
    "edge_attributes": "0.5\n0.5\n2\n",
}


def write_tu(folder, style=str, **changes):
    for part, text in (TU | changes).items():
        (folder / f"T_{part}.txt").write_bytes(style(text).encode())
    return folder


def write_planetoid(folder, **changes):
    x, y = (
        scipy.sparse.csr_matrix(np.arange(10.0).reshape(5, 2)),
        np.eye(2, dtype=int)[[0, 1, 1, 0, 1]],
    )
    graph = collections.defaultdict(list, {0: [1, 0], 5: [2]})
    parts = {"y": y[:1], "allx": x[:3], "ally": y[:3], "tx": x[3:], "ty": y[3:], "graph": graph}
    for part, value in (parts | changes).items():
        (folder / f"ind.toy.{part}").write_bytes(pickle.dumps(value, protocol=3))
    (folder / "ind.toy.test.index").write_text("5\n3\n")
    return folder


def test_planetoid_rows_go_where_the_index_says(tmp_path):
    data = sj.read_planetoid(write_planetoid(tmp_path), "Toy")
    assert data.x[:, 0].tolist() == [0, 2, 4, 8, 0, 6] and data.y.tolist() == [0, 1, 1, 1, -1, 0]
    assert data.edge_index.T.tolist() == [[0, 1], [1, 0], [2, 5], [5, 2]]
    assert [rows.tolist() for rows in (data.train, data.validation, data.test)] == [
        [0],
        [1, 2],
        [3, 5],
    ]


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match="ind.toy.graph is not a Planetoid file.*mkdir"):
        sj.read_planetoid(write_planetoid(tmp_path, graph=Trap()), "toy")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"graph": {0: [6]}}, "outside 0 to 5"),
        ({"ty": np.eye(3)}, "disagree"),
        ({"tx": 1}, "toy.tx"),
    ],
)
def test_bad_planetoid_files_are_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        sj.read_planetoid(write_planetoid(tmp_path, **changes), "toy")


@pytest.mark.parametrize(
    "style", [str, lambda text: "\ufeff\n" + text.replace("\n", "\r\n").replace(", ", "\t") + " \n"]
)
def test_tu(tmp_path, style):
    data = sj.read_tu(write_tu(tmp_path, style), "T")
    assert data.edge_index.tolist() == [[0, 1, 2], [1, 0, 3]] and data.y.tolist() == [1, 0]
    assert data.x.argmax(1).tolist() == [1, 0, 0, 1, 1] and data.edge_attr[2] == 2
    assert data.batch.tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": "1, 2\n2, 3\n3, 4"}, "Edge 2 .* two different graphs"),
        ({"A": "0, 1"}, "outside 1 to 5"),
        ({"graph_labels": "1"}, "graph_labels.txt should have shape"),
        ({"node_labels": "a"}, "node_labels.txt must hold"),
        ({"graph_indicator": "1\n1\n3\n3\n3"}, "no gaps"),
    ],
)
def test_bad_tu_files_are_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        sj.read_tu(write_tu(tmp_path, **changes), "T")


def test_mnist(tmp_path):
    for part, count in (("train", 6), ("t10k", 2)):
        images = struct.pack(">4I", 2051, count, 1, 2) + bytes([0, 255] * count)
        labels = struct.pack(">2I", 2049, count) + bytes(range(count))
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    data = sj.read_mnist(tmp_path)
    assert data.x[7].tolist() == [[[0, 1]]] and data.y[data.validation] == 5
    assert data.test.tolist() == [6, 7]
    for damaged in (gzip.compress(images[:-1]), gzip.compress(labels), b"<html>"):
        (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(damaged)
        with pytest.raises(ValueError, match="t10k-images-idx3-ubyte.gz is not"):
            sj.read_mnist(tmp_path)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A data set published on a loopback server, with an empty cache and data folder."""
    (site := tmp_path / "site").mkdir()
    files = {path.name: pooch.file_hash(path) for path in write_tu(site).iterdir()}
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("SILVA_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        real, read = published()["mutag"], functools.partial(sj.read_tu, name="T")
        facts = {
            "source": f"http://127.0.0.1:{server.server_port}/",
            "checksum": read(site).checksum(),
        }
        receipt = real.receipt.model_copy(update=facts)
        yield dataclasses.replace(real, read=read, files=files, receipt=receipt)
        server.shutdown()


def test_a_download_is_checked_and_cached(served, tmp_path):
    with pytest.raises(sj.MissingDataError, match="T_A.txt.* from http.* in .*data/MUTAG"):
        served.load(download=False)
    write_tu(tmp_path / "site", graph_labels="1\n1\n")
    with pytest.raises(sj.MissingDataError, match="download failed.*does not match"):
        served.load(download=True)
    write_tu(tmp_path / "site")
    assert (
        served.load(download=True).receipt == served.load(download=False).receipt == served.receipt
    )


def test_changed_local_files_get_no_receipt(served, tmp_path):
    (folder := tmp_path / "data/MUTAG").mkdir(parents=True)
    write_tu(folder, graph_labels="-1\n1\n")
    with pytest.raises(ValueError, match="do not hold the published data"):
        served.load(download=False)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "edges"),
    [
        ("cora", (2708, 1433), 7, 10556),
        ("citeseer", (3327, 3703), 6, 9104),
        ("MUTAG", (3371, 7), 2, 7442),
        ("mnist", (70000, 1, 28, 28), 10, None),
        ("cifar10_subset", (5000, 3, 32, 32), 10, None),
    ],
)
def test_real_data_has_its_published_size(data_dir, name, shape, classes, edges):
    data = sj.load_dataset(name, download=False)
    assert (data.x.shape, data.num_classes) == (shape, classes)
    assert edges is None or data.edge_index.shape[1] == edges


@pytest.mark.parametrize(("name", "error"), [("silverbox", 0.00698), ("cascaded_tanks", 0.62)])
def test_the_linear_baseline_on_a_measured_system_is_as_strong_as_published(data_dir, name, error):
    tier = sj.silva_family_experiment_protocol("silva_recurrent_equilibrium_network").workstation
    _, task = load_task("simulation", tier.on(name))
    assert task.baselines(0, None)["linear ARX"] == pytest.approx(error, 0.03)


@pytest.mark.parametrize("make", [sj.make_communities, sj.make_rings, sj.make_spirals])
def test_synthetic_sets_follow_their_seed(make):
    assert make(seed=1).checksum() == make(seed=1).checksum() != make(seed=2).checksum()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_knn_edges_match_brute_force_and_stay_in_their_graph(metric):
    random = np.random.default_rng(0)
    x, batch = random.normal(size=(20, 3)), random.permutation([0] * 16 + [1] * 3 + [5])
    points = x / np.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x
    distance = np.linalg.norm(points[:, None] - points, axis=2)
    distance[(batch[:, None] != batch) | np.eye(20, dtype=bool)] = np.inf
    expected = {
        (j, i) for i in range(20) for j in distance[i].argsort()[:4] if distance[i, j] < np.inf
    }
    assert set(zip(*sj.make_knn_edge_index(x, 4, batch, metric), strict=True)) == expected
