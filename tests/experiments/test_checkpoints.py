import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import silva_jax as sj
from tests.experiments.toys import CONFIG, Toy, fit, flat, spirals
from tests.oracles import assert_close

KEY = jax.random.key(0)
ROOT = Path(__file__).parents[2]
X, EDGES = np.arange(8, dtype="float32").reshape(4, 2) / 8, np.array([[0, 1, 2], [1, 2, 3]])

# Dies as if the power had gone, when its second checkpoint is written but not yet committed.
DYING_RUN = """
import os, signal, sys, jax
from tests.experiments.toys import Toy, fit
commits = []
def die(event, arguments):
    if event == "os.rename" and os.path.basename(str(arguments[1])).startswith("epoch_"):
        commits.append(arguments)
        if len(commits) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
fit(Toy(jax.random.key(0), dropout=0.2), checkpoint_dir=sys.argv[1], checkpoint_seconds=0)
"""

HOST = """
import sys, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
address, index, folder = sys.argv[1:]
jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
import silva_jax as sj
from tests.experiments.toys import fit, flat
assert jax.device_count() == 2
result = fit(parallel=sj.Parallel(), checkpoint_dir=f"{folder}/run", checkpoint_seconds=0)
np.save(f"{folder}/{index}.npy", flat(result.model))
"""


def test_a_run_killed_during_a_save_resumes_to_the_unbroken_result(tmp_path):
    killed = subprocess.run([sys.executable, "-c", DYING_RUN, tmp_path], cwd=ROOT, check=False)
    assert killed.returncode == -9 and len(list(tmp_path.glob("epoch_*"))) == 2
    model = Toy(KEY, dropout=0.2)
    resumed, unbroken = fit(model, checkpoint_dir=tmp_path), fit(model)
    np.testing.assert_array_equal(flat(resumed.last_model), flat(unbroken.last_model))
    np.testing.assert_equal(resumed.history, unbroken.history)
    np.testing.assert_array_equal(flat(sj.load_model(tmp_path)), flat(unbroken.model))
    assert [path.name for path in tmp_path.glob("epoch_*")] == ["epoch_12"]


def test_two_hosts_match_one_process(tmp_path):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    command = [sys.executable, "-c", HOST, address]
    hosts = [subprocess.Popen([*command, index, tmp_path], cwd=ROOT) for index in "01"]
    try:
        assert [host.wait(240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    first, second = (np.load(tmp_path / f"{index}.npy") for index in "01")
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, flat(sj.load_model(tmp_path / "run")))
    assert_close(first, flat(fit().model), 1e-3)


def test_another_run_is_refused_with_the_difference_named(tmp_path):
    fit(checkpoint_dir=tmp_path)
    other_data = spirals()._replace(train=spirals().train.subset(range(90)))
    for change, message in [
        ({"model": Toy(KEY, width=5)}, r"encoder.weight.@array was 'float32\[8, 2\]'"),
        ({"model": Toy(KEY, tol=1e-3)}, "config.tol was None and is now 0.001"),
        ({"model": Toy(jax.random.key(5))}, "initial weights"),
        ({"config": CONFIG.model_copy(update={"epochs": 13})}, "epochs was 12 and is now 13"),
        ({"splits": other_data}, "training.data"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(checkpoint_dir=tmp_path, **change)
    with pytest.raises(
        ValueError, match="does not fit the model: model.gain was 0.6 and is now 0.5"
    ):
        sj.load_model(tmp_path, like=Toy(KEY, gain=0.5))
    with pytest.raises(FileExistsError):
        sj.save_model(tmp_path, Toy(KEY))


def network(**options):
    config = [sj.SolverConfig(), sj.SolverConfig(solver="anderson", history=3)]
    return sj.SILVAGraphNetwork(2, [4, 3], 2, activation="relu", config=config, key=KEY, **options)


def test_a_model_loads_without_being_rebuilt_by_hand(tmp_path):
    model = network(normalize=True), eqx.nn.MLP(2, 2, 3, 1, key=KEY), np.zeros((0, 2), "float32")
    sj.save_model(tmp_path, model)
    assert eqx.tree_equal(sj.load_model(tmp_path), model)


def test_a_function_of_ones_own_needs_a_template(tmp_path):
    def damp(y):
        return 0.1 * y

    sj.save_model(tmp_path, network(self_term=damp))
    with pytest.raises(ValueError, match="damp.*like="):
        sj.load_model(tmp_path)
    blank = jax.tree.map(np.zeros_like, network(self_term=damp))
    assert eqx.tree_equal(sj.load_model(tmp_path, blank), network(self_term=damp))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"format_version": 2}, "format_version 2"),
        ({"model": {"@function": "posix.system"}}, "stores no code"),
        ({"model": {"@class": "subprocess.Popen", "args": "true"}}, "stores no code"),
        ({"paths": ["best/other"]}, "holds nothing for weight"),
    ],
)
def test_an_edited_checkpoint_is_refused(tmp_path, edit, message):
    sj.save_model(tmp_path, eqx.nn.Linear(2, 2, use_bias=False, key=KEY))
    record = tmp_path / "epoch_0/record/metadata"
    record.write_text(json.dumps(json.loads(record.read_text()) | edit))
    with pytest.raises(ValueError, match=message):
        sj.load_model(tmp_path)


def test_a_damaged_or_absent_checkpoint_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        sj.load_model(tmp_path)
    sj.save_model(tmp_path, Toy(KEY))
    shutil.rmtree(tmp_path / "epoch_0/arrays")
    with pytest.raises(ValueError, match="Cannot read the checkpoint"):
        sj.load_model(tmp_path)
