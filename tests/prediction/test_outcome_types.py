"""The extension points: a new outcome type and a new learner need no change in the tools, the model or the plots."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.stats import rankdata
from synthetic.cohorts import make_sample_table, make_typed_blobs

import scimmuno as si
from scimmuno._core.prediction import cell_limit, methods
from scimmuno._core.prediction.base import Learner
from scimmuno._core.prediction.outcome import OUTCOME_TYPES, Outcome


@dataclass(frozen=True)
class RankOutcome(Outcome):
    description = "ranked"
    metric_key = "concordance"
    metric_label = "C-index"
    chance_performance = 0.5

    def encode_values(self, values):
        return np.log(values)[..., None]

    def compute_performance(self, scores, values, weights):
        pair_weights = (values[..., :, None] > values[..., None, :]) * weights[..., :, None] * weights[..., None, :]
        is_concordant = scores > scores.swapaxes(-1, -2)
        return (pair_weights * is_concordant).sum(axis=(-1, -2)) / pair_weights.sum(axis=(-1, -2))


@dataclass(frozen=True)
class LeastSquares(Learner):
    penalty: float = 1.0

    def fit(self, features, rows, outcome, seed):
        center = features.values.mean(axis=0)
        table = features.values - center
        slopes = np.linalg.solve(table.T @ table + self.penalty * np.eye(len(center)), table.T @ outcome.target)
        return {"center": center, "slopes": slopes}

    def compute_outputs(self, state, values):
        return (values - state["center"]) @ state["slopes"]


@pytest.fixture
def adata():
    log_fold = np.linspace(-1.5, 1.5, 16)
    return make_typed_blobs(make_sample_table(8, 8, level=rankdata(log_fold) + 0.5), log_fold=log_fold)


def test_a_new_outcome_type_is_validated_plotted_and_saved(adata, monkeypatch, tmp_path):
    monkeypatch.setattr("scimmuno._design.target.ContinuousOutcome", RankOutcome)
    monkeypatch.setattr("scimmuno._results.prediction.OUTCOME_TYPES", [*OUTCOME_TYPES, RankOutcome])
    arguments = {"target": "level", "groupby": "cell_type"}
    si.tl.predict_outcome(adata, methods=["auto", "ridge:proportions", "maw"], cv=4, n_permutations=39, **arguments)
    result = adata.uns["outcome"]
    assert (result["metrics"]["concordance"] > 0.65).all()
    assert "better than chance: C-index" in result["verdict"]
    assert "C-index" in si.pl.outcome_methods(adata).get_xlabel()
    assert "C-index" in si.pl.outcome_scores(adata).get_title()
    si.models.OutcomeModel(**arguments).fit(adata).save(tmp_path / "model.npz")
    predicted = si.models.OutcomeModel.load(tmp_path / "model.npz").predict(adata)
    assert predicted.iloc[:4].max() < predicted.iloc[-4:].min()
    with pytest.raises(ValueError, match="only categorical outcomes, but `target='level'` is ranked"):
        si.tl.predict_outcome(adata, methods="svm", **arguments)


def test_a_registered_learner_gets_options_validation_and_model_files(adata, monkeypatch, tmp_path):
    monkeypatch.setitem(methods.TABLE_LEARNERS, "ols", LeastSquares())
    name = "ols:proportions"
    si.tl.predict_outcome(adata, methods=name, options={name: {"penalty": 0.5}}, groupby="cell_type", n_permutations=0)
    assert adata.uns["outcome"]["metrics"].loc[name, "auc"] > 0.9
    model = si.models.OutcomeModel(name, options={"penalty": 0.5}, groupby="cell_type").fit(adata)
    model.save(tmp_path / "model.npz")
    assert si.models.OutcomeModel.load(tmp_path / "model.npz").predict_table(adata).equals(model.predict_table(adata))


def test_methods_that_read_the_same_input_share_one_subsample(monkeypatch):
    draw_subsample = cell_limit._draw_subsample
    sort_inputs = []

    def record_draw(cells, sort_input, limit):
        sort_inputs.append(sort_input)
        return draw_subsample(cells, sort_input, limit)

    monkeypatch.setattr(cell_limit, "_draw_subsample", record_draw)
    adata = make_typed_blobs(cells_per_sample=[40] * 6 + [400] * 6)
    si.tl.predict_outcome(adata, methods=["auto", "maw", "maw_raw"], groupby="cell_type", cv=3, n_permutations=0)
    assert sort_inputs == ["points"]
