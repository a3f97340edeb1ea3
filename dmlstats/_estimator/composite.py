"""The base of estimators that hold a list of named member estimators."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

from sklearn import get_config
from sklearn.frozen import FrozenEstimator

from dmlstats._engine.dataset import Dataset
from dmlstats._engine.inputs.column_roles import FeatureSchema
from dmlstats._estimator.base import Estimator
from dmlstats._estimator.fusion import is_drop, is_passthrough, needs_fit, unfreeze_step
from dmlstats._estimator.serialization import list_fitted_attributes


class FirstMemberAttribute:
    """An attribute about the input that, until a fit sets it, is that of the first member."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, composite: "Composite | None", owner: type) -> Any:
        if composite is None:
            return self
        return getattr(next(iter(composite._list_steps()), None), self._name)


class Composite(Estimator):
    """`_members_parameter` names the parameter that lists (name, estimator, ...) tuples.

    A subclass implements `_get_members`, which returns the adapted members that a fit uses.
    """

    _members_parameter: ClassVar[str]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. `deep` adds each member, and its own as `name__parameter`."""
        params = super().get_params(deep)
        for name, member in self._get_named_members().items() if deep else ():
            params[name] = member
            if hasattr(member, "get_params") and not isinstance(member, type):
                params |= {f"{name}__{key}": value for key, value in member.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, replace members by name, or set theirs as `name__parameter`."""
        if self._members_parameter in params:
            setattr(self, self._members_parameter, params.pop(self._members_parameter))
        if replacements := {
            name: params.pop(name) for name in self._get_named_members() if name in params
        }:
            entries = getattr(self, self._members_parameter)
            entries = [
                (name, replacements.get(name, member), *extra_fields)
                for name, member, *extra_fields in entries
            ]
            setattr(self, self._members_parameter, entries)
        return super().set_params(**params)

    @property
    def _target_types(self) -> set[str | None]:
        return {None}.union(*(member._target_types for member in self._get_members()))

    @property
    def _needs_cross_fitting(self) -> bool:
        steps = self._list_steps()
        return any(isinstance(step, Estimator) and step._needs_cross_fitting for step in steps)

    def _get_named_members(self) -> dict[str, Any]:
        """Return the members by name, or {} for a list that `fit` would reject."""
        try:
            return {entry[0]: entry[1] for entry in getattr(self, self._members_parameter)}
        except (TypeError, IndexError, KeyError):
            return {}

    def _list_steps(self) -> list[Any]:
        """Return the members that are neither "passthrough" nor "drop"."""
        members = self._get_named_members().values()
        return [member for member in members if not (is_passthrough(member) or is_drop(member))]

    def _list_steps_fitted_in_place(self) -> list[Any]:
        """Return the steps, at any depth, for a composite that does not clone them."""
        mutated: list[Any] = []
        for step in self._list_steps():
            if isinstance(step, Estimator):
                mutated += step._list_mutated_estimators()
            elif not isinstance(step, FrozenEstimator):
                mutated.append(step)
        return mutated

    def _check_distinct_steps(self) -> None:
        mutated = self._list_mutated_estimators()
        for index, step in enumerate(mutated):
            if isinstance(step, Estimator) and any(step is other for other in mutated[:index]):
                raise ValueError(
                    f"One {type(step).__name__} object is two steps of the {type(self).__name__}, "
                    "so its second fit would replace its first. Create one of them with "
                    "sklearn.base.clone."
                )

    def _find_feature_schema(self) -> Any:
        """Return the schema from the last fit or else from the first step, or None without one."""
        if not hasattr(self, "n_features_in_"):
            return None
        if "n_features_in_" in vars(self):
            return super()._get_feature_schema()
        names = list(getattr(self, "feature_names_in_", ()))
        return FeatureSchema(type(self).__name__, self.n_features_in_, names or None)

    def _uses_routing(self, params: dict[str, Any]) -> bool:
        """Return whether scikit-learn's router distributes a call's weights and `params`.

        Otherwise the weights go to every step that has not declined them.
        """
        is_enabled = get_config()["enable_metadata_routing"]
        return is_enabled and (bool(params) or any(map(needs_fit, self._list_steps())))

    def _check_names(self, tuple_length: int, description: str) -> None:
        entries = getattr(self, self._members_parameter)
        self._require_parameter(
            self._members_parameter,
            isinstance(entries, list | tuple)
            and all(
                isinstance(entry, list | tuple)
                and len(entry) == tuple_length
                and isinstance(entry[0], str)
                for entry in entries
            ),
            f"a list of {description} tuples",
        )
        names = [entry[0] for entry in entries]
        if len(set(names)) < len(names):
            raise ValueError(f"Names provided are not unique: {names}.")
        reserved = self.get_params(deep=False)
        if invalid_names := [name for name in names if "__" in name]:
            raise ValueError(f"Estimator names must not contain __: got {invalid_names}.")
        if invalid_names := [name for name in names if name in reserved]:
            raise ValueError(
                f"Estimator names conflict with constructor arguments: {invalid_names}."
            )
        for step in self._list_steps():
            if isinstance(step, type):
                raise TypeError(
                    f"Expected an estimator instance ({step.__name__}()), got estimator class "
                    f"instead ({step.__name__})."
                )


def find_vectorizer(steps: Iterable[Any]) -> Any:
    """Return the first estimator that gets the input of one of `steps` as documents, or None."""
    members = (step for step in map(unfreeze_step, steps) if isinstance(step, Estimator))
    vectorizers = (member._get_vectorizer() for member in members)
    return next((vectorizer for vectorizer in vectorizers if vectorizer is not None), None)


def set_table_attributes(estimator: Estimator, X: Any) -> None:
    """Replace the attributes that describe the input, for a fit on X that makes no pass."""
    for name in list_fitted_attributes(Estimator):
        estimator.__dict__.pop(name, None)
    estimator._column_names = None
    if len(getattr(X, "shape", ())) == 2 and X.shape[1]:
        Estimator._set_input_attributes(estimator, Dataset.from_arguments(X, raw=True))


def generate_names(members: Sequence[Any]) -> list[str]:
    """Return each member's class name in lower case, with a number if it is repeated."""
    names = [item if isinstance(item, str) else type(item).__name__.lower() for item in members]
    return [
        f"{name}-{names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def set_members_output(members: Sequence[Any], transform: str | None) -> None:
    for member in members:
        if hasattr(member, "transform") and hasattr(member, "set_output"):
            member.set_output(transform=transform)


def is_transformer(step: Any) -> bool:
    return hasattr(step, "transform") and (hasattr(step, "fit") or hasattr(step, "fit_transform"))
