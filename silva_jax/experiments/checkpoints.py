"""Models and training states on disk, through Orbax, whose saves are whole or absent.

A checkpoint holds a JSON record and arrays by path, each with a leading axis of seeds.
"""

import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from silva_jax.experiments.description import describe, rebuild
from silva_jax.experiments.records import check_version, differences, plain

FORMAT_VERSION = 1
_MOST_DIFFERENCES = 4


class Checkpoints:
    """The checkpoints of one run. Only the latest is kept, once it is safely written."""

    def __init__(self, folder: str | os.PathLike[str], record: dict[str, Any]):
        self.folder = Path(folder).resolve()
        self.record = plain({"format_version": FORMAT_VERSION, **record})

    def save(self, epoch: int, state: Any) -> None:
        import orbax.checkpoint as ocp

        arrays = {name: np.asarray(x) for name, x in _by_path(state).items() if x.size}
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            step_prefix="epoch",
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        # Orbax stores each array under its key as a file name, so the paths go in the record.
        items = ocp.args.Composite(
            record=ocp.args.JsonSave(self.record | {"paths": list(arrays)}),
            arrays=ocp.args.StandardSave({str(i): x for i, x in enumerate(arrays.values())}),
        )
        with ocp.CheckpointManager(self.folder, options=options) as manager:
            manager.save(epoch, args=items, force=True)

    def resume[Tree](self, like: Tree) -> tuple[int, Tree] | None:
        """The epochs done and the state, if there is a checkpoint. It must be of this same run."""
        if (saved := _read(self.folder)) is None:
            return None
        epoch, record, arrays = saved
        _refuse_differences(
            record, self.record, f"The checkpoint in {self.folder} is of another run"
        )
        return epoch, _fill(like, arrays, "")


def save_model(folder: str | os.PathLike[str], model: Any) -> None:
    """Save a model's structure and arrays in a folder that holds no checkpoint yet."""
    checkpoints = Checkpoints(folder, {"model": describe(model), "seeds": None, "training": None})
    if _latest(checkpoints.folder):
        raise FileExistsError(f"{folder} already holds a checkpoint. Choose another folder.")
    weights = jax.tree.map(lambda x: np.asarray(x)[None], eqx.filter(model, eqx.is_array))
    checkpoints.save(0, {"best": weights})


def load_model(folder: str | os.PathLike[str], like: Any = None, *, seed: int | None = None) -> Any:
    """The model that `save_model` stored, or a run's best one. No stored code is run.

    Args:
        like: A model of the same structure, needed only if it holds functions of your own.
        seed: Which of a run's seeds. By default the first.
    """
    path = Path(folder).resolve()
    if (saved := _read(path) or _read(path / "model") or _read(path / "checkpoint")) is None:
        raise FileNotFoundError(f"{folder} holds no checkpoint.")
    _, record, arrays = saved
    seeds = record["seeds"] or []
    if seed is not None and seed not in seeds:
        raise ValueError(f"The checkpoint has no seed {seed}; its seeds are {seeds}.")
    lane = 0 if seed is None else seeds.index(seed)
    if "best_epoch" in arrays and arrays["best_epoch"][lane] < 0:
        raise ValueError(f"The run in {folder} failed before it had a model to keep.")
    if like is None:
        like = rebuild(record["model"])
    else:
        subject = f"The checkpoint in {folder} does not fit the model"
        _refuse_differences({"model": record["model"]}, {"model": describe(like)}, subject)
    weights, rest = eqx.partition(like, _is_array)
    weights = _fill(weights, {name: x[lane] for name, x in arrays.items()}, "best/")
    return eqx.combine(jax.tree.map(jnp.asarray, weights), rest)


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def _fill[Tree](like: Tree, arrays: dict[str, np.ndarray], prefix: str) -> Tree:
    leaves = []
    for name, wanted in _by_path(like).items():
        found = arrays.get(prefix + name) if wanted.size else np.zeros(wanted.shape, wanted.dtype)
        if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            held = "nothing" if found is None else f"{found.dtype}{list(found.shape)}"
            raise ValueError(
                f"The checkpoint holds {held} for {name}, not {wanted.dtype}{list(wanted.shape)}."
            )
        if jax.dtypes.canonicalize_dtype(found.dtype) != found.dtype:
            raise ValueError(f"{name} is {found.dtype}. Turn on jax_enable_x64 to load it whole.")
        leaves.append(found)
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _latest(folder: Path) -> tuple[int, Path] | None:
    """Orbax writes under another name, and renames the folder once it is complete."""
    steps = ((path.name.removeprefix("epoch_"), path) for path in folder.glob("epoch_*"))
    return max(((int(step), path) for step, path in steps if step.isdecimal()), default=None)


def _read(folder: Path) -> tuple[int, dict[str, Any], dict[str, np.ndarray]] | None:
    if (latest := _latest(folder)) is None:
        return None
    import orbax.checkpoint as ocp

    epoch, path = latest
    try:
        record = ocp.JsonCheckpointHandler().restore(path / "record")  # type: ignore[arg-type]
        check_version(record, FORMAT_VERSION, path)
        names = {str(index): name for index, name in enumerate(record.pop("paths"))}  # type: ignore[attr-defined]
        as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        stored = ocp.PyTreeCheckpointer().restore(path / "arrays", restore_args=as_numpy)
        return epoch, dict(record), {name: stored[index] for index, name in names.items()}
    except Exception as error:  # Damaged files fail in many ways.
        raise ValueError(f"Cannot read the checkpoint {path}: {error}") from error


def _refuse_differences(stored: Any, given: Any, subject: str) -> None:
    if found := list(differences(stored, given)):
        more = f"; and {len(found) - _MOST_DIFFERENCES} more" * (len(found) > _MOST_DIFFERENCES)
        raise ValueError(f"{subject}: {'; '.join(found[:_MOST_DIFFERENCES])}{more}.")
