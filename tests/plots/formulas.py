"""Works out a formula as a page prints it."""

import re

import numpy as np
from scipy.special import erf, expit, softmax

SIGNS = {"·": "@", "⊙": "*", "×": "*", "−": "-", "²": "**2", "^": "**", "ᵀ": ".mT", "√": "sqrt"}
FUNCTIONS = {
    "sqrt": np.sqrt,
    "max": np.maximum,
    "mean": lambda x: x.mean(-1, keepdims=True),
    "variance": lambda x: x.var(-1, keepdims=True),
    "softmax": lambda x: softmax(x, -1),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
}


def evaluate(formula, **values):
    code = re.sub(r"√(\d+)", r"√(\1)", formula).translate(str.maketrans(SIGNS))
    return eval(code, FUNCTIONS | values)


def number(text):
    return float(text.strip("<%").replace("−", "-").replace("∞", "inf"))
