"""What a test function refers to, in its own source and in the definitions that it uses."""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path


@cache
def list_identifiers(path: Path, test_name: str) -> frozenset[str]:
    """Return the names in a test and in the module's functions, fixtures and lists that it uses."""
    return frozenset().union(*map(_collect_identifiers, _list_used_statements(path, test_name)))


@cache
def reads_private_attribute(path: Path, test_name: str) -> bool:
    """Return whether a test, or a function that it uses, has `x._name` where x is not `self`."""
    return any(
        isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and getattr(node.value, "id", None) != "self"
        for statement in _list_used_statements(path, test_name)
        if isinstance(statement, ast.FunctionDef)
        for node in ast.walk(statement)
    )


@cache
def _list_used_statements(path: Path, test_name: str) -> set[ast.stmt]:
    definitions, pending, used = _index_definitions(path), [test_name], set()
    while pending:
        for statement in definitions.get(pending.pop(), ()):
            if statement not in used:
                used.add(statement)
                pending.extend(_collect_identifiers(statement))
    return used


@cache
def _index_definitions(path: Path) -> dict[str, list[ast.stmt]]:
    """Return the top-level statements that define or extend each name."""
    definitions = defaultdict(list)
    for statement in ast.parse(path.read_text(encoding="utf-8")).body:
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                definitions[name].append(statement)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))):
                definitions[name].append(statement)
            case _:
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        definitions[node.id].append(statement)
    return definitions


@cache
def _collect_identifiers(statement: ast.stmt) -> set[str]:
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}
    nodes = ast.walk(statement)
    return {getattr(node, fields[type(node)]) for node in nodes if type(node) in fields}
