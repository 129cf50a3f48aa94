"""The record of where a data set came from."""

from typing import Annotated

import pydantic

_Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class DataReceipt(pydantic.BaseModel, frozen=True, extra="forbid"):
    """What someone else needs to obtain the same data.

    Attributes:
        synthetic: Whether a program generated the data.
        complete: Whether all of the cited data set is used.
    """

    source: _Text
    revision: _Text
    split: _Text
    license: _Text
    checksum: _Text
    credit: str = ""
    synthetic: bool = False
    complete: bool = True
