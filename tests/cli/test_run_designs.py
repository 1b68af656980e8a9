import anndata as ad
import pandas as pd
import pytest
from click.testing import CliRunner
from synthetic.cohorts import make_blobs, make_sample_table, make_typed_blobs
from synthetic.survival import make_survival_blobs

import scimmuno as si
from scimmuno._cli.analysis import _TASKS
from scimmuno._cli.main import main
from scimmuno._errors import InvalidInputError

pytestmark = pytest.mark.usefixtures("no_figures")


def test_a_survival_run_tests_predicts_and_scores_new_patients(run, tmp_path):
    adata = make_survival_blobs(30, cells_per_sample=60)
    del adata.uns["cohort"]
    adata.obs["event"] = adata.obs["event"].map({True: "1:DECEASED", False: "0:LIVING"})
    result = run(adata, "--duration-key", "days", "--event-key", "event", "--batch-key", "batch", "--n-jobs", "1")
    assert result.exit_code == 0, result.output
    results = ad.read_h5ad(tmp_path / "out" / "results.h5ad").uns
    for key in ("daseq", "differential_abundance", "differential_state", "maw_test", "outcome"):
        assert results[key]["params"]["duration_key"] == "days"
    assert pd.read_csv(tmp_path / "out" / "prediction_metrics.csv")["c_index"].item() > 0.65
    paths = [tmp_path / "out" / "model.npz", tmp_path / "cells.h5ad", "-o", tmp_path / "risk.csv"]
    assert CliRunner().invoke(main, ["predict", *map(str, paths)]).exit_code == 0
    abundance = (adata.obs["blob"] == 0).groupby(adata.obs["sample"], observed=True).mean()
    assert pd.read_csv(tmp_path / "risk.csv", index_col="sample")["predicted"].corr(abundance) > 0.7


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"duration_key": "days"}),
        ("--condition-key condition", {"duration_key": None, "contrast": None}),
        ("--trend --order b --order a", {"duration_key": None, "contrast": ("trend", "b", "a")}),
        ("--formula ~condition*age --term age", {"formula": "~condition*age", "contrast": ("age",)}),
        ("--time-key age --visit 1 --visit 2 --visit 3", {"duration_key": "days", "times": ("1", "2", "3")}),
    ],
)
def test_options_select_the_question(run, monkeypatch, options, expected):
    calls = []

    def record_call(data, **arguments):
        calls.append(arguments | {"duration_key": data.uns["cohort"].get("duration_key")})
        raise InvalidInputError("The arguments are recorded.")

    monkeypatch.setattr("scimmuno.tl.daseq", record_call)
    monkeypatch.setattr("scimmuno._cli.analysis._prepare_cells", lambda analysis: None)
    monkeypatch.setattr("scimmuno._cli.analysis.Analysis.get_groupby", lambda analysis: None)
    adata = make_blobs(make_sample_table(age=range(12), days=range(12), event=1), cells_per_sample=5)
    si.pp.setup_cohort(adata, sample_key="sample", duration_key="days", event_key="event")
    run(adata, *options.split())
    assert expected.items() <= calls[0].items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--duration-key age", "needs two columns, `--duration-key` and `--event-key`"),
        ("--duration-key age --contrast a b", "`--contrast` cannot be combined with `--duration-key`"),
        ("--term age", "`--terms` needs `--formula`"),
    ],
)
def test_incomplete_or_contradictory_options_are_refused(run, options, message):
    result = run(make_blobs(cells_per_sample=5), *options.split())
    assert result.exit_code == 1
    assert message in result.output


def test_gene_sets_are_tested_in_three_groups_without_counts(run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "scimmuno._cli.analysis._TASKS", [task for task in _TASKS if task.section in ("Pathways", "Topics")]
    )
    samples = make_sample_table().assign(condition=list("abc") * 4)
    adata = make_typed_blobs(samples, fold=1, cells_per_sample=40, n_blobs=2, n_dims=60)
    adata.X[(adata.obs["condition"] == "c").to_numpy(), :8] += 2
    sets = {"planted": adata.var_names[:8], "other": adata.var_names[8:16]}
    (tmp_path / "sets.gmt").write_text("".join("\t".join([name, "", *genes]) + "\n" for name, genes in sets.items()))
    result = run(adata, "--gene-sets", str(tmp_path / "sets.gmt"), "--use-rep", "X", "--n-jobs", "1")
    assert result.exit_code == 0, result.output
    table = pd.read_csv(tmp_path / "out" / "differential_pathways.csv").query("qvalue <= 0.1")
    assert set(table["gene_set"]) == {"planted"}
    assert {"c versus a", "c versus b"} <= set(table["contrast"])
    assert "not tested in topics" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
