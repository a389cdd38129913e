"""Every small change to a piece of Python source, made on its syntax tree."""

import ast
from collections.abc import Iterator
from copy import deepcopy
from itertools import combinations
from typing import Any, NamedTuple

_OPERATORS: dict[type, list[type]] = {
    ast.Add: [ast.Sub, ast.Mult],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Add, ast.Div],
    ast.Div: [ast.Mult],
    ast.BitAnd: [ast.BitOr],
    ast.GtE: [ast.Gt],
    ast.Lt: [ast.LtE],
}
_ACTIVATIONS = ["relu", "relu6", "gelu", "silu", "elu", "leaky_relu", "sigmoid", "tanh"]
_RIVALS = [_ACTIVATIONS, ["sin", "cos"], ["sum", "mean", "max"], ["max_pool", "avg_pool"]]
_RIVALS += [["repeat", "tile"], ["softmax", "log_softmax"], ["LayerNorm", "RMSNorm"]]
_RIVALS += [["norm1", "norm2"], ["norm", "last"], ["var", "std"]]


class Mutant(NamedTuple):
    kind: str
    change: str  # the line, and the source before and after
    source: str


def mutants(source: str) -> Iterator[Mutant]:
    tree, seen = ast.parse(source), {ast.unparse(ast.parse(source))}
    for position, node in enumerate(ast.walk(tree)):
        for kind, replacement in _changes(node):
            copy = deepcopy(tree)
            target = list(ast.walk(copy))[position]
            mutated = ast.unparse(_Replace(target, replacement).visit(copy))
            if mutated not in seen:
                seen.add(mutated)
                change = f"{ast.unparse(node)} → {ast.unparse(replacement)}"
                yield Mutant(kind, f"line {getattr(node, 'lineno', 0)}: {change}", mutated)


class _Replace(ast.NodeTransformer):
    def __init__(self, target: ast.AST, replacement: ast.AST) -> None:
        self.target, self.replacement = target, replacement

    def visit(self, node: ast.AST) -> Any:
        return self.replacement if node is self.target else self.generic_visit(node)


def _with(node: Any, **fields: Any) -> Any:
    return type(node)(**(dict(ast.iter_fields(node)) | fields))


def _exchanges(items: list) -> Iterator[list]:
    for a, b in combinations(range(len(items)), 2):
        swapped = list(items)
        swapped[a], swapped[b] = items[b], items[a]
        yield swapped


def _changes(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    match node:
        case ast.Constant(value=bool(value)):
            yield "constant", ast.Constant(not value)
        case ast.Constant(value=float(value)):
            yield from (("constant", ast.Constant(value * k)) for k in (0.1, 1.01, 10))
        case ast.Constant(value=int(value)):
            yield from (("axis or size", ast.Constant(value + k)) for k in (-1, 1))
        case ast.Constant(value=str(value)) if "->" in value:
            inputs, _, output = value.partition("->")
            for letters in _exchanges(list(output)):
                yield "axis or size", ast.Constant(f"{inputs}->{''.join(letters)}")
        case ast.BinOp(left, op, right):
            yield from (("operator", _with(node, op=new())) for new in _OPERATORS.get(type(op), []))
            yield "order", _with(node, left=right, right=left)
            yield from (("dropped", side) for side in (left, right))
        case ast.Compare(ops=[op]):
            yield from (("operator", _with(node, ops=[new()])) for new in _OPERATORS[type(op)])
        case ast.UnaryOp(operand=operand):
            yield "operator", operand
        case ast.Attribute(value, "T"):
            yield "dropped", value
        case ast.Attribute(value, name):
            for other in (other for group in _RIVALS if name in group for other in group):
                if other in _ACTIVATIONS:
                    yield "activation", ast.parse(f"jax.nn.{other}", mode="eval").body
                else:
                    yield "function", _with(node, attr=other)
        case ast.Tuple(elts):
            yield from (("order", _with(node, elts=items)) for items in _exchanges(elts))
        case ast.Call(args=args, keywords=keywords):
            yield from (("dropped", argument) for argument in args[:2])
            yield from (("order", _with(node, args=items)) for items in _exchanges(args))
            for keyword in (keyword for keyword in keywords if keyword.arg not in ("name", "rngs")):
                yield "dropped", _with(node, keywords=[k for k in keywords if k is not keyword])
