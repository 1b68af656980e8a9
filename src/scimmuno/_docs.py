"""Docstring entries for the parameters that many public functions share."""

import re
from textwrap import indent
from typing import TypeVar

Documented = TypeVar("Documented")

_ENTRIES = {
    "adata": "adata\n    An AnnData or MuData object, with cells as observations.",
    "ax": "ax\n    The Matplotlib axes to draw on. Default: those of a new figure.",
    "copy": "copy\n    Whether to return a modified copy instead of writing to the input.",
    "key": "key\n    The key in ``uns`` of the result to read: the ``key_added`` of the tool that stored it.",
    "key_added": "key_added\n    The key of the result in ``uns``, and the prefix of its entries in other slots.",
    "n_jobs": "n_jobs\n    The number of threads; -1 uses all CPU cores.",
    "random_state": "random_state\n    The seed of the random number generator.",
    "design": (
        "sample_key, condition_key, subject_key, covariate_keys, batch_key, reference\n"
        "    Overrides of the design that :func:`scimmuno.pp.setup_cohort` recorded.\n"
        "duration_key, event_key\n"
        "    The follow-up time and the event indicator of a survival outcome. A recorded one is analyzed by default,\n"
        "    unless ``condition_key`` is passed."
    ),
    "contrast": (
        "contrast\n"
        "    ``(group, reference)``, or the group alone, to compare two conditions; ``'trend'`` for ordered groups.\n"
        "    Default: with three or more groups, the overall test and then each pair. See :doc:`/cohort/designs`.\n"
        "time_key\n"
        "    A column of time points. The test is then whether the *change* over time differs between the groups or,\n"
        "    without groups, whether there is any change.\n"
        "times\n"
        "    The values of ``time_key`` to compare, baseline first. Required if their names do not show the order."
    ),
    "formula": (
        "formula\n"
        "    A model such as ``'~ condition * sex + age'``. ``contrast`` is then a term, a linear constraint or a\n"
        "    contrast matrix. The subjects, the batch and the covariates still apply."
    ),
    "representation": (
        "use_rep, n_pcs\n"
        "    The representation (a key of ``obsm``, or ``'X'``) and the number of its leading dimensions to use.\n"
        "    Default: those of Scanpy's neighbor graph; without one, a batch-corrected embedding, else the PCA, else\n"
        "    ``X`` if it is a marker panel.\n"
        "neighbors_key\n"
        "    The key in ``uns`` of that neighbor graph."
    ),
}
_PLACEHOLDER = re.compile(r"^( *)\{(\w+)\}$", re.MULTILINE)


def inject_docs(documented: Documented) -> Documented:
    """Replace each docstring line of the form ``{name}`` with the shared entry of that name."""
    if documented.__doc__:
        documented.__doc__ = _PLACEHOLDER.sub(lambda match: indent(_ENTRIES[match[2]], match[1]), documented.__doc__)
    return documented
