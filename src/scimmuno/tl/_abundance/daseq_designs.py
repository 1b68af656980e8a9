"""The designs of a DA-seq result, stored so that its regions can be tested again without the arguments."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.inference.design import Design, deserialize_design, serialize_design
from scimmuno._data.accessors import Data
from scimmuno._design.contrast import Comparison, restore_design
from scimmuno._design.question import Question

_GROUP_WORDING = {"down": "less in one group", "up": "more in one group", "ratio": "one group / the rest"}
_CONTRAST_WORDING = {"down": "negative effect", "up": "positive effect", "ratio": "strongest contrast"}


class StoredDesign(NamedTuple):
    design: Design
    rows: NDArray[np.intp]
    """Its rows of ``uns["samples"]``."""
    effect_labels: Mapping[str, str]


def compares_groups(question: Question) -> bool:
    """Return whether the directions of ``question`` are each of several groups against the rest."""
    first = question.directions[0]
    return question.overall is not None and first.group is not None and "time" not in first.samples


def store_designs(question: Question) -> dict[str, Any]:
    """Return the entries ``wording``, ``variables`` and ``designs`` of the result."""
    overall = question.comparisons[0]

    def serialize_comparisons(comparisons: list[Comparison]) -> dict[str, Any]:
        return {
            str(index): {
                "design": serialize_design(comparison.design),
                "rows": overall.samples.index.get_indexer(comparison.samples.index),
                "wording": comparison.effect_labels,
            }
            for index, comparison in enumerate(comparisons)
        }

    wording = overall.effect_labels
    designs: dict[str, Any] = {"directions": serialize_comparisons(question.directions)}
    if question.overall is not None:
        wording = {"title": question.title} | (_GROUP_WORDING if compares_groups(question) else _CONTRAST_WORDING)
        designs |= {"contrasts": serialize_comparisons(question.contrasts), "max_true_nulls": question.max_true_nulls}
    return {"wording": wording, "variables": question.variables, "designs": designs}


def iter_stored_designs(uns: Mapping[str, Any], name: str) -> Iterator[StoredDesign]:
    """Yield the ``"directions"`` or the ``"contrasts"`` of a result."""
    entries = uns["designs"].get(name, {})
    for entry in (entries[str(index)] for index in range(len(entries))):
        yield StoredDesign(deserialize_design(entry["design"]), np.asarray(entry["rows"]), entry["wording"])


def load_directions(data: Data, uns: Mapping[str, Any], cell_samples: pd.Categorical) -> list[StoredDesign]:
    """Return the designs in which cells were tested. That of a result of format 1 is rebuilt from its samples."""
    if "designs" in uns:
        return list(iter_stored_designs(uns, "directions"))
    design = restore_design(data, uns["samples"], uns["params"]["covariate_keys"], cell_samples)
    return [StoredDesign(design, np.arange(len(design.label)), uns["wording"])]
