"""Checks on the arguments that models and settings share."""

import numbers
from collections.abc import Collection
from typing import Any, get_args


def check_choice(name: str, value: Any, choices: Any, others: str = "") -> None:
    """`choices` is a collection or a `Literal` type. `others` names what else is allowed."""
    choices = list(choices if isinstance(choices, Collection) else get_args(choices))
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"Unknown {name} {value!r}. Choose one of {listed}{others}.")


def check_count(name: str, value: int, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)


def check_counts(**counts: int) -> None:
    for name, value in counts.items():
        check_count(name, value)


def check_rate(name: str, rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {rate}.")
    return float(rate)


def require_contraction(value: float, name: str = "contraction") -> float:
    if value is None or not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1; got {value}.")
    return value


def check_contraction(name: str, value: float | None) -> float | None:
    """`None` stands for no bound."""
    return None if value is None else require_contraction(value, name)
