"""Splits a formula into its target, terms and fixed effects, with formulaic's parser."""

import ast
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor

from dmlstats.formula._expressions import Expression

# formulaic would take a column named "1" for the intercept, so it is parsed under this name.
_ALIAS_OF_ONE = 'Q("1")'


@dataclass(frozen=True)
class ParsedFormula:
    """Each term, and each fixed effect, is a product of the `factors` with these names."""

    target: Expression
    factors: dict[str, Expression]
    terms: list[list[str]]
    fixed_effects: list[list[str]]
    has_intercept: bool

    @property
    def columns(self) -> set[str]:
        expressions = self.target, *self.factors.values()
        return {name for expression in expressions for name in expression.variables.values()}

    def list_free_names(self) -> set[str]:
        """Return the identifiers in the formula's code that are not columns."""
        return {
            node.id
            for expression in (self.target, *self.factors.values())
            if (tree := expression.parse())
            for node in ast.walk(tree)
            if isinstance(node, ast.Name) and node.id not in expression.variables
        }


def parse_formula(
    text: str, columns: Collection[str], reserved: Collection[Any] = ()
) -> ParsedFormula:
    """Parse a formula over `columns`. A dot stands for all but the target's and the `reserved`."""
    aliases = {_ALIAS_OF_ONE if name == "1" else name: name for name in columns}
    available = [alias for alias, name in aliases.items() if name not in reserved]
    specification = text.replace("`1`", f"`{_ALIAS_OF_ONE}`")
    try:
        parsed = Formula.from_spec(
            specification, context={"__formulaic_variables_available__": available}
        )
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"formula={text!r} is invalid: {error}") from None
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    parts = right if isinstance(right, tuple) else (right,)
    if len(parts) > 2 or not all(isinstance(part, SimpleFormula) for part in (left, *parts)):
        raise ValueError(
            f"formula={text!r} must have the form 'target ~ terms' or 'target ~ terms | factors'."
        )
    factors: dict[str, Expression] = {}

    def list_terms(part: Iterable[Any]) -> list[list[str]]:
        terms = [term.factors for term in part if term != "1"]
        for factor in (factor for term in terms for factor in term):
            if factor.eval_method is Factor.EvalMethod.LITERAL:
                raise ValueError(f"formula={text!r} has the constant {factor}. Put it in I().")
            expression = Expression.from_factor(factor, list(dict.fromkeys([*columns, *aliases])))
            variables = {key: aliases.get(name, name) for key, name in expression.variables.items()}
            factors.setdefault(factor.expr, replace(expression, variables=variables))
        return [[factor.expr for factor in term] for term in terms]

    if [len(term) for term in list_terms(left or ())] != [1]:
        raise ValueError(f"formula={text!r} must have one target. Combine columns with I().")
    _, target = factors.popitem()
    terms, fixed_effects = list_terms(parts[0]), list_terms(parts[1]) if parts[1:] else []
    has_intercept = bool(fixed_effects) or "1" in list(parts[0])
    if not (terms or has_intercept):
        raise ValueError(f"formula={text!r} has neither a term nor an intercept.")
    return ParsedFormula(target, factors, terms, fixed_effects, has_intercept)
