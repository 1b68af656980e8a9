"""The registry of prediction methods, and the parser of their names and options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from scimmuno._errors import InvalidInputError

from .base import Learner, Representation
from .cells import InputName, InputNames
from .learners.averaging import BayesianRidgeEnsemble
from .learners.distance_based import PseudoMixture, Relief
from .learners.estimator import Estimator
from .learners.fisher_neighbors import FisherNeighbors
from .learners.forest import Forest
from .learners.linear import ElasticNet, Logistic, Svm
from .learners.neighbors import Neighbors
from .learners.set_network import SetNetwork
from .learners.supercell_svm import SupercellSvm
from .representations.mixtures import Coordinates, MawDistances, PrecomputedDistances
from .representations.populations import Populations
from .representations.sets import CellSets, Supercells
from .representations.spade import TreeDistances
from .representations.tables import Means, Proportions, ProportionSets, TypeMeans


@dataclass(frozen=True)
class Method:
    """The representations whose features are concatenated, and the learner that is fitted to them."""

    representations: tuple[Representation, ...]
    learner: Learner

    @property
    def options(self) -> dict[str, Any]:
        """The user options of all components, by name."""
        components: tuple[Any, ...] = (*self.representations, self.learner)
        values = {entry.name: getattr(component, entry.name) for component in components for entry in fields(component)}
        return {name: value for name, value in values.items() if name not in ("source", "estimator")}

    @property
    def uses_covariates(self) -> bool:
        return self.learner.layout == "table"

    @property
    def requests(self) -> list[InputNames]:
        """The inputs of each representation."""
        return [representation.inputs for representation in self.representations]

    @property
    def inputs(self) -> InputNames:
        return frozenset().union(*self.requests)

    @property
    def novelty_input(self) -> InputName:
        """The array from which novelty is computed, unless the user supplies distances."""
        if "points" in self.inputs or not self.representations:
            return "points"
        return "markers" if self.inputs & {"expression", "markers"} else "types"

    def with_options(self, options: Mapping[str, Any]) -> "Method":
        """Return a copy with the validated ``options`` set on the components that have them."""
        for name, value in options.items():
            _check_option(name, value, self.options)

        def configure_component(component: Any) -> Any:
            names = [entry.name for entry in fields(component) if entry.name in options]
            return replace(component, **{name: options[name] for name in names})

        return Method(tuple(map(configure_component, self.representations)), configure_component(self.learner))


TABLES: dict[str, Representation] = {
    "proportions": Proportions(),
    "means": Means(),
    "type_means": TypeMeans(),
    "maw": Coordinates(MawDistances()),
    "spade": Coordinates(TreeDistances()),
    "distances": Coordinates(PrecomputedDistances()),
}
DEFAULT_TABLE = "proportions+means"

TABLE_LEARNERS: dict[str, Learner] = {
    "lasso": ElasticNet(1.0),
    "ridge": ElasticNet(0.0),
    "elastic_net": ElasticNet(0.5),
    "logistic": Logistic(),
    "forest": Forest(),
    "knn": Neighbors(),
    "svm": Svm(),
    "fisher": FisherNeighbors(),
}

NAMED_METHODS: dict[str, Method] = {
    "auto": Method((Populations(),), BayesianRidgeEnsemble()),
    "maw": Method((MawDistances(),), PseudoMixture()),
    "maw_raw": Method((MawDistances(sqrt_weights=False),), PseudoMixture()),
    "maw_means": Method((MawDistances(covariance=False),), PseudoMixture()),
    "supercell": Method((Supercells(),), SupercellSvm()),
    "spade": Method((TreeDistances(),), Relief()),
    "deepsets": Method((CellSets(),), SetNetwork()),
    "cytoset": Method((CellSets(),), SetNetwork(equivariant=True, max_pooling=True)),
    "covariates": Method((), BayesianRidgeEnsemble()),
}

_SURVIVAL_AUTO = Method((Populations(), ProportionSets()), BayesianRidgeEnsemble())
"""A censored time tells little about which of many feature sets is right, so the prior favors the proportions."""

ALL_METHODS = [
    "auto",
    *TABLE_LEARNERS,
    *("lasso:proportions", "lasso:type_means", "ridge:maw"),
    *("maw", "maw_raw", "maw_means", "supercell", "spade", "deepsets", "cytoset"),
]

_FRACTION_OPTIONS = ("l1_ratio", "agreement", "share")
_MAX_INTEGER_OPTION = 100_000


def _check_option(name: str, value: Any, defaults: Mapping[str, Any]) -> None:
    if name not in defaults:
        raise InvalidInputError(f"This method has no option {name!r}.", f"Available: {', '.join(defaults) or 'none'}.")
    default = defaults[name]
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if isinstance(default, bool | str):
        is_valid = isinstance(value, type(default))
        expected = f"of type {type(default).__name__}"
    elif name in _FRACTION_OPTIONS:
        is_valid = is_number and 0 <= value <= 1
        expected = "from 0 to 1"
    elif name.startswith("n_") or isinstance(default, int):
        is_valid = is_number and isinstance(value, Integral) and 0 < int(value) <= _MAX_INTEGER_OPTION
        expected = f"an integer from 1 to {_MAX_INTEGER_OPTION:,}"
    else:
        is_valid = is_number and 0 < value < float("inf")
        expected = "a positive number"
    if not is_valid and value is not default:
        raise InvalidInputError(f"Option {name!r} must be {expected}, got {value!r}.")


def parse_tables(text: str) -> tuple[Representation, ...]:
    """Return the representations that ``text`` names, separated by ``+``."""
    names: Sequence[str] = list(dict.fromkeys(name.strip() for name in text.split("+")))
    if unknown := [name for name in names if name not in TABLES]:
        raise InvalidInputError(f"There is no table {unknown[0]!r}.", f"Join any of {', '.join(TABLES)} with '+'.")
    return tuple(TABLES[name] for name in names)


def parse_method(method: Any, *, has_distances: bool, is_survival: bool = False) -> Method:
    """Parse a method name, ``"learner:table+table"``, an estimator, or a pair ``(estimator, tables)``."""
    if isinstance(method, str):
        if method == "maw" and has_distances:
            return Method((PrecomputedDistances(),), PseudoMixture())
        if method == "auto" and is_survival:
            return _SURVIVAL_AUTO
        if method in NAMED_METHODS:
            return NAMED_METHODS[method]
        name, _, tables = method.partition(":")
        if name in TABLE_LEARNERS:
            return Method(parse_tables(tables or DEFAULT_TABLE), TABLE_LEARNERS[name])
    else:
        estimator, tables = method if isinstance(method, tuple) and len(method) == 2 else (method, DEFAULT_TABLE)
        if hasattr(estimator, "fit") and hasattr(estimator, "get_params") and not isinstance(estimator, type):
            return Method(parse_tables(tables), Estimator(estimator))
    raise InvalidInputError(
        f"There is no method {method!r}.",
        f"Choose from {', '.join(NAMED_METHODS)}; from {', '.join(TABLE_LEARNERS)}, which may name their tables, as "
        "in 'lasso:proportions'; or pass a scikit-learn estimator.",
    )
