"""A trained model of a table, which predicts new rows."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from silva_jax.data.tables.columns import NumericColumn
from silva_jax.data.tables.dataset import Decimal, TableEncoder, anchor_edges
from silva_jax.data.tables.numbers import decimal_mark
from silva_jax.data.tables.reading import Source, fold, read_table
from silva_jax.extras import pandas as pd
from silva_jax.graph.structure import make_graph


class TableModel(eqx.Module):
    """It holds the features of the training rows that serve as neighbours: keep it as private."""

    network: Any
    encoder: TableEncoder
    anchors: Float[Array, "anchors features"]
    k: int = eqx.field(static=True)

    def predict(
        self, source: Source, sheet: str | None = None, decimal: Decimal | None = None
    ) -> pd.DataFrame:
        """A `prediction` for each row, and for classes its `probability`.

        The index is the row's number in the file, or a DataFrame's own. Columns may come in any
        order, and no row's answer depends on the others.
        """
        table = read_table(source, [column.name for column in self.encoder.features], sheet)
        if table.empty:
            raise ValueError("The table has a header but no rows.")
        numeric = {fold(c.name) for c in self.encoder.features if isinstance(c, NumericColumn)}
        x = self.encoder(
            table, decimal or decimal_mark(table, (n for n in table if fold(n) in numeric))
        )
        anchors = np.asarray(self.anchors)
        edges, rows = anchor_edges(anchors, x, self.k), np.vstack([anchors, x])
        output = np.asarray(self.network(make_graph(rows, edges)), float)[len(anchors) :]

        index = source.index if isinstance(source, pd.DataFrame) else table.index.rename("row")
        if isinstance(target := self.encoder.target, NumericColumn):
            return pd.DataFrame(
                {"prediction": target.mean + target.deviation * output[:, 0]}, index
            )
        labels, chances = np.array(target.categories)[output.argmax(1)], jax.nn.softmax(output)
        return pd.DataFrame({"prediction": labels, "probability": np.max(chances, 1)}, index)
