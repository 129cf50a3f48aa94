"""How to train. This imports no JAX, so that protocols load quickly."""

from typing import Annotated, Literal

import pydantic

_Count = Annotated[int, pydantic.Field(ge=1, strict=True)]
_Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class TrainConfig(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The settings that decide a training run's result.

    Attributes:
        batch_size: `None` takes all examples at once.
        optimizer: `"adamw"` decouples the weight decay; the others add it to the gradient.
            `"sgd"` has momentum 0.9.
        schedule: `"cosine"` decays the learning rate to zero over the run.
        clip_norm: The most that the gradient's global norm may be.
        accumulate: The batches whose gradients are averaged into one update.
        jacobian_penalty: The weight on the squared Frobenius norm of each transition's Jacobian
            at its root, per entry of the state.
        mixed_precision: Compute training steps in bfloat16, and so solve them only to 1.6e-2.
            Weights, updates and evaluation stay in float32.
    """

    epochs: _Count = 10
    batch_size: _Count | None = None
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    learning_rate: _Positive = 1e-3
    weight_decay: _Weight = 0.0
    schedule: Literal["constant", "cosine"] = "constant"
    clip_norm: _Positive | None = None
    accumulate: _Count = 1
    jacobian_penalty: _Weight = 0.0
    mixed_precision: bool = False
