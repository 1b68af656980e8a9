from collections.abc import Iterable, Sequence
from typing import Any

from scimmuno._data.accessors import Data, to_list
from scimmuno._data.groups import resolve_groups
from scimmuno._design.cohort import BatchKey, get_design_key, resolve_cohort
from scimmuno._design.model_matrix import list_formula_keys
from scimmuno._design.undeclared import resolve_undeclared
from scimmuno._docs import inject_docs
from scimmuno._results.storage import check_key, get_writable_data, store_result
from scimmuno._results.topics import TopicSelection, resolve_topics
from scimmuno._validation import check_number

from .topic_cell_types import create_cell_type_table
from .topic_tests import TopicTest
from .traits import resolve_trait_question, resolve_traits

_MIN_MEAN_PROPORTION = 0.01


@inject_docs
def topic_association(
    mdata: Data,
    *,
    traits: str | Iterable[str] | None = None,
    groupby: str | None = None,
    topics: TopicSelection = None,
    min_cells: int = 10,
    adjust_for_condition: bool = True,
    contrast: Any = None,
    time_key: str | None = None,
    times: Sequence[Any] | None = None,
    formula: str | None = None,
    sample_key: str | None = None,
    condition_key: str | None = None,
    subject_key: str | None = None,
    covariate_keys: str | Iterable[str] | None = None,
    batch_key: BatchKey = None,
    reference: Any = None,
    duration_key: str | None = None,
    event_key: str | None = None,
    random_state: int = 0,
    n_jobs: int = -1,
    key: str = "moetm",
    key_added: str = "topic_association",
    copy: bool = False,
) -> "Data | None":
    """Test topic proportions for association with cell types and with subject traits. See :doc:`/topics/topics`.

    Parameters
    ----------
    mdata
        An AnnData or MuData with a result of :func:`moetm`.
    traits
        Columns with one value per sample, such as severity, sex or age. Default: survival or the condition.
        Samples with a missing value are excluded. An empty list tests none.
    groupby
        The column of cell types. Topics are tested against them, and traits within each. Default: all cells together.
    topics
        The topic indices. Default: all except unused and duplicate topics.
    min_cells
        The minimum number of cells that a sample needs in a group to be included in that group's test.
    adjust_for_condition
        Whether the condition is a covariate in the tests of other traits.
    {contrast}
    {formula}
    {design}
    {random_state}
    {n_jobs}
    key, key_added
        The keys in ``uns`` of the topic model and of this result.
    {copy}

    Returns
    -------
    Sets the following, described in :doc:`/reference/results`, and returns the copy if ``copy=True``.

    - ``uns["topic_association"]["table"]``: a row per comparison, group and topic, with overall tests first
    - ``uns["topic_association"]["tests"]``: each test's subjects and adjustments
    - ``uns["topic_association"]["cell_types"]``: with ``groupby``, a row per group and topic
    """
    check_number("min_cells", min_cells, 1, integer=True)
    check_key(mdata, key_added, "topic_association")
    model = resolve_topics(mdata, key)
    topic_indices = model.resolve_indices(topics)
    group, names = resolve_groups(mdata, groupby)
    keys: dict[str, Any] = {"sample_key": sample_key, "condition_key": condition_key, "subject_key": subject_key}
    keys |= {"covariate_keys": covariate_keys, "batch_key": batch_key}
    keys |= {"duration_key": duration_key, "event_key": event_key}
    has_samples = get_design_key(mdata, "sample") or any(value is not None for value in keys.values())
    cohort = resolve_cohort(mdata, **keys) if has_samples or traits or formula or groupby is None else None
    arguments = {"contrast": contrast, "time_key": time_key, "times": times, "formula": formula}
    traits = resolve_traits(cohort, traits, groupby, arguments, reference)
    params: dict[str, Any] = {"traits": traits if formula is None else [], "groupby": groupby, "min_cells": min_cells}
    params |= {"random_state": random_state, "key": key}
    params |= {"time_key": time_key, "contrast": None if contrast is None else list(map(str, to_list(contrast)))}
    uns: dict[str, Any] = {}
    if cohort is not None and traits:
        ignored_keys = [time_key, groupby, *traits, *list_formula_keys(formula)]
        cohort = resolve_undeclared(mdata, cohort, use_rep=f"{key}_topics", ignored_keys=ignored_keys)
        questions = [
            resolve_trait_question(mdata, cohort, trait, arguments, reference, adjust_for_condition) for trait in traits
        ]
        min_proportion = _MIN_MEAN_PROPORTION if groupby is not None and topics is None else 0
        test = TopicTest(model, topic_indices, group, names, min_cells, min_proportion, random_state)
        uns = test.create_tables(questions, n_jobs)
        params |= questions[0].question.arguments
    if groupby is not None:
        uns["cell_types"] = create_cell_type_table(model, topic_indices, cohort, group, names, min_cells)
    if cohort is not None:
        params |= (cohort if cohort.duration_key in traits else cohort.drop_survival()).keys
    uns["params"] = params | ({} if reference is None else {"reference": str(reference)})
    mdata = get_writable_data(mdata, copy=copy)
    store_result(mdata, key_added, "topic_association", uns, inputs=[key, groupby])
    return mdata if copy else None
