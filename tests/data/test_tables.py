import io
import json
import re

import numpy as np
import pandas as pd
import pytest

import silva_jax as sj
from silva_jax.cli import main


def plants(rows=150):
    """The class is the sign of a product, which no linear model finds."""
    random = np.random.default_rng(0)
    height, soil = random.normal(size=rows).round(2), random.choice(["clay", "sand"], rows)
    table = pd.DataFrame(
        {"Height": height, "Soil": soil, "Mass": random.integers(9000, size=rows) + 0.5}
    )
    table.loc[3, "Mass"], table.loc[4, "Soil"] = np.nan, None
    return table.assign(Kind=np.where((height > 0) == (soil == "clay"), "=fern", "möss"))


def load(tmp_path, content, target="Kind", **options):
    (path := tmp_path / "table.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return sj.load_tabular_dataset(path, target, **options)


def csv(table=None, **options):
    return (plants() if table is None else table).to_csv(index=False, **options)


FORMS = {
    "tabs": csv(sep="\t"),
    "semicolons and decimal commas": csv(sep=";", decimal=",", lineterminator="\r\n"),
    "a title": "Plants, by site\n\n" + csv(),
    "empty rows": csv().replace("\n", "\n,,,\n\n", 5),
    "capitals": csv().replace("Kind", " KIND").replace("clay", "Clay", 7),
    "written gaps": csv(na_rep="N/A"),
    "grouped digits": csv(plants().assign(Mass=plants().Mass.map("{:,}".format))),
    "a byte order mark": csv().encode("utf-8-sig"),
    "decomposed accents": csv().replace("ö", "o\N{COMBINING DIAERESIS}", 3),
    "a trailing minus": re.sub(r"-([\d.]+)", r"\1-", csv()),
    "utf-16": csv(sep="\t").encode("utf-16"),
    "windows": csv().encode("cp1252"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    assert load(tmp_path, FORMS[form]).checksum() == load(tmp_path, csv()).checksum()


def test_a_workbook_and_a_frame_read_like_the_clean_file(tmp_path):
    table = plants().replace("=fern", "fern")
    table.to_excel(path := tmp_path / "plants.xlsx", index=False, startrow=2, startcol=1)
    checksums = {sj.load_tabular_dataset(source, "kind").checksum() for source in (path, table)}
    assert checksums == {load(tmp_path, csv(table)).checksum()}


def test_only_training_rows_shape_features_and_edges(tmp_path):
    data, table = load(tmp_path, csv()), plants()
    height = table.Height.to_numpy()
    expected = (height - height[data.train].mean()) / height[data.train].std()
    np.testing.assert_allclose(data.x[:, 0], expected, atol=1e-6)
    assert sorted([*data.train, *data.validation, *data.test]) == list(range(len(table)))
    senders, receivers = data.edge_index
    row = data.test[0]
    nearest = np.argsort(np.linalg.norm(data.x[data.train] - data.x[row], axis=1))[:8]
    assert set(senders[receivers == row]) == set(data.train[nearest])
    assert set(senders) <= set(data.train)


def test_a_row_without_a_target_is_kept_and_named(tmp_path):
    table = plants()
    table.loc[10, "Kind"] = None
    data = load(tmp_path, csv(table))
    assert (len(data.x), data.y[10]) == (150, -1)
    assert "rows 12." in " ".join(data.notes)


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        (csv(), "Kidn", "no column 'Kidn'. Its columns are 'Height', 'Soil', 'Mass', 'Kind'"),
        (csv() + "1,clay,2,möss,extra\n", "Kind", "Row 152 has more cells"),
        (csv() + "tall,clay,2,möss\n", "Kind", "row 152 has 'tall'"),
        (csv() + '1,"clay,2,möss\n', "Kind", "Check its quotes"),
        (csv().replace("Mass", "height"), "Kind", "names 'height' twice"),
        ("a;b\n" + "1,234;x\n2,345;y\n" * 9, "b", "can be read two ways"),
        (csv(plants(5)), "Kind", "10 rows with a target"),
        ("", "Kind", "empty"),
        (csv().replace("clay", "cl\0y", 1), "Kind", "NUL bytes"),
    ],
    ids=range(9),
)
def test_a_bad_table_gets_a_message(tmp_path, content, target, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content, target)


@pytest.mark.parametrize(
    ("name", "rows", "task"),
    [
        ("iris", 150, "classification"),
        ("wdbc", 569, "classification"),
        ("diabetes", 442, "regression"),
    ],
)
def test_built_in_tables(name, rows, task):
    data = sj.load_tabular_dataset(name)
    assert (len(data.x), data.task) == (rows, task)


def test_fit_beats_the_linear_baseline_and_predicts_new_rows(tmp_path, capsys):
    table, path, folder = plants(400), tmp_path / "plants.csv", str(tmp_path / "run")
    table[:300].to_csv(path, index=False)
    assert main(["fit", str(path), "--target", "kind", "--work-dir", folder]) == 0
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["metrics"]["accuracy"]["mean"] > 0.9
    assert result["baselines"]["logistic regression"]["mean"] < 0.75

    new = table[300:].assign(Note="x")[["Note", "Mass", "Soil", "Height"]]
    new.to_csv(path, index=False, sep=";")
    capsys.readouterr()
    assert main(["predict", folder, str(path)]) == 0
    written = pd.read_csv(io.StringIO(capsys.readouterr().out)).prediction
    assert set(written) == {"'=fern", "möss"}
    assert np.mean(written.str.lstrip("'").values == table.Kind[300:].values) > 0.9
    assert main(["predict", folder, str(path), "--output", str(path)]) == 2

    model = sj.load_model(folder)
    together, alone = model.predict(new), model.predict(new[:1])
    assert alone.probability[300] == pytest.approx(together.probability[300], 1e-4)


def test_a_numeric_target_is_scored_and_predicted_in_its_own_units(tmp_path):
    table = plants(300).drop(columns="Kind").eval("Price = 5000 + 100 * Height ** 2")
    table.to_csv(path := tmp_path / "plants.csv", index=False)
    assert main(["fit", str(path), "--target", "Price", "--work-dir", str(tmp_path / "run")]) == 0
    result, test = (
        json.loads((tmp_path / "run/result.json").read_text()),
        sj.load_tabular_dataset(path, "Price").test,
    )
    errors = (sj.load_model(tmp_path / "run").predict(table).prediction - table.Price)[test]
    assert result["metrics"]["rmse"]["mean"] == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-2)
    assert result["metrics"]["rmse"]["mean"] < result["baselines"]["ridge regression"]["mean"] / 2
