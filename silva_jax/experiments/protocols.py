"""Each family's three tiers, read from `protocols/<family>.toml`."""

import difflib
import tomllib
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from silva_jax.arguments import check_choice
from silva_jax.experiments.report import Record
from silva_jax.experiments.settings import TrainConfig

TIERS = ("smoke", "workstation", "full")

TaskName = Literal[
    "classification",
    "robustness",
    "smoothing",
    "intervals",
    "uncertainty",
    "simulation",
    "economy",
    "reconstruction",
    "snapshot",
    "particles",
    "hyperspectral",
    "diffusion",
    "matting",
    "flow",
    "algorithm",
    "hamiltonian",
    "field",
    "dynamics",
    "inversion",
]


class Bounds(Record, frozen=True):
    at_least: float | None = None
    at_most: float | None = None

    def holds(self, value: float) -> bool:
        above = self.at_least is None or value >= self.at_least
        return above and (self.at_most is None or value <= self.at_most)


class Resources(Record, frozen=True):
    """What a run is expected to need."""

    hardware: str
    minutes: float | None = None


class TaskOptions(Record, frozen=True):
    """How a data set becomes a task.

    Attributes:
        samples: Train on only this many examples.
        normalize_rows: Scale each node's features to sum to one.
        consistency: The weight that pulls every node's or example's prediction under dropout or
            noise towards its sharpened prediction without. It uses no labels.
        count_edges: For graph tasks, add to each node's features the sum of its incoming edges'
            attributes, such as its bonds of each type.
        images: Give the model images, not flattened rows.
        shift: Move each training image by up to this many pixels.
        radius: The radius to certify.
        margin: For `MarginLoss`, with `temperature`.
        penalty: The weight of the interval or the KL term.
        assessed: How many test examples are attacked, or certified by sampling.
        draws: The noise or posterior samples for each of them.
        window: The steps in a training sequence. By default, the whole record.
        washout: The steps that come before a sequence to set the state. They are not scored.
        operator: How images are measured.
        noise: The standard deviation of the noise on a measurement.
        patch: The side of a training crop.
        crops: How many examples are simulated for each epoch.
        closed_form: Also score closed-form matting, which needs the `matting` extra.
        isotropic: Swap the two axes of half the training fields.
        through_root: Train a diffusion model on its chain's result, not its denoiser alone.
    """

    samples: pydantic.PositiveInt | None = None
    normalize_rows: bool = False
    consistency: pydantic.NonNegativeFloat = 0.0
    count_edges: bool = False
    images: bool = False
    shift: pydantic.NonNegativeInt = 0
    radius: pydantic.PositiveFloat = 0.5
    margin: pydantic.NonNegativeFloat = 1.0
    temperature: pydantic.PositiveFloat = 0.25
    penalty: pydantic.NonNegativeFloat = 1.0
    assessed: pydantic.PositiveInt = 500
    draws: pydantic.PositiveInt = 32
    window: pydantic.PositiveInt | None = None
    washout: pydantic.NonNegativeInt = 0
    operator: Literal["identity", "blur", "mask", "fourier", "radon"] = "identity"
    noise: pydantic.NonNegativeFloat = 0.1
    patch: pydantic.PositiveInt = 32
    crops: pydantic.PositiveInt = 256
    closed_form: bool = False
    isotropic: bool = False
    through_root: bool = False


class Explicit(Record, frozen=True):
    """A baseline: the same model, trained with `steps` steps in place of its solve.

    Attributes:
        model_options: Those to change, such as one that lifts a bound which it has no need of.
    """

    steps: pydantic.PositiveInt
    model_options: dict[str, Any] = {}


class Tier(Record, frozen=True):
    """One run, fully specified.

    Attributes:
        evidence_level: The level that the run aims for. It still has to earn it.
        route: For data that `load_dataset` does not know, where to get it.
        training_dataset: Where the training and validation items come from, if `dataset` has only
            test items.
        model: Another form of the protocol's model.
        model_options: Keywords for the model's constructor; `config` holds a `SolverConfig`'s.
            A table with the key `part` holds the name and keywords of a module, such as an encoder.
        acceptance: Bounds on the mean of each test metric.
        other_datasets: For each other data set that the tier is tuned for, the keys to replace.
    """

    evidence_level: Literal[
        "contract-verified", "compact-verified", "subset-verified", "source-scale-reproduced"
    ]
    dataset: str
    training_dataset: str | None = None
    route: str | None = None
    seeds: tuple[pydantic.NonNegativeInt, ...] = pydantic.Field(min_length=1)
    model: str | None = None
    model_options: dict[str, Any] = {}
    runtime_options: TrainConfig
    task_options: TaskOptions = TaskOptions()
    explicit: Explicit | None = None
    resources: Resources
    acceptance: dict[str, Bounds] = {}
    deviations: tuple[str, ...] = ()
    other_datasets: dict[str, dict[str, Any]] = {}

    def on(self, dataset: str | None) -> Self:
        """This tier on another data set. The bounds and the route do not carry over."""
        fields = self.model_dump(exclude={"other_datasets"})
        if dataset is not None and (name := dataset.lower()) != self.dataset:
            fields |= {"dataset": name, "acceptance": {}, "route": None}
            fields |= self.other_datasets.get(name, {})
        return self.model_validate(fields)


class Protocol(Record, frozen=True):
    """A family's experiments.

    Attributes:
        model: The public name of the model's class or constructor.
        task: What it is trained for and judged by.
    """

    format_version: Literal[1]
    family: str
    model: str
    summary: str
    task: TaskName = "classification"
    smoke: Tier
    workstation: Tier
    full: Tier

    def tier(self, name: str, dataset: str | None = None) -> Tier:
        check_choice("tier", name, TIERS)
        tier: Tier = getattr(self, name)
        return tier if dataset is None else tier.on(dataset)

    @pydantic.model_validator(mode="after")
    def _check_tiers(self) -> Self:
        if self.full.task_options.samples is not None:
            raise ValueError("full.task_options.samples: the full tier uses all of its data")
        for name in TIERS:
            for dataset in self.tier(name).other_datasets:
                try:
                    self.tier(name, dataset)
                except pydantic.ValidationError as error:
                    raise ValueError(explain(error, f"{name}.other_datasets.{dataset}.")) from None
        return self


def protocol_files() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = (
        package / "protocols" if (package / "protocols").is_dir() else package.parent / "protocols"
    )
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def silva_family_experiment_protocol(family: str | Path) -> Protocol:
    """The protocol of a built-in family, or the one in a `.toml` file of your own."""
    files = protocol_files()
    path = Path(family) if str(family).lower().endswith(".toml") else files.get(str(family).lower())
    if path is None:
        guess = "".join(
            f" Did you mean {x}?" for x in difflib.get_close_matches(str(family), files, 1)
        )
        raise ValueError(f"Unknown family {family!r}.{guess} The families are {', '.join(files)}.")
    try:
        return Protocol.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except pydantic.ValidationError as error:
        raise ValueError(f"{path}: {explain(error)}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None


def explain(error: pydantic.ValidationError, prefix: str = "") -> str:
    """Each bad key, and what is wrong with it."""
    plain = {"extra_forbidden": "unknown key", "missing": "missing key"}
    return "; ".join(
        f"{prefix}{'.'.join(map(str, item['loc']))}: {plain.get(item['type'], item['msg'])}".lstrip(
            ": "
        )
        for item in error.errors()
    )
