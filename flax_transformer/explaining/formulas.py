"""The equations of each stage, for one model's settings. Tests work them out as printed."""

import re

from flax_transformer.config import ModelConfig

TERMS = {
    "memory": "memory is the encoder's output.",
    "rms_norm": "rms_norm brings each head's vector to a standard size, times a learned scale.",
    "rotate": "rotate turns each head's vector by angles that grow with the token's position.",
    "distance_bias": "distance_bias is learned, for each head and each distance from query to key.",
    "mask": "mask is 0 where the query may see the key, and −∞ where it may not.",
    "join": "Each head has its own scores and weights, and join puts the results side by side.",
    "norm": "norm(x) brings each token's vector to a standard size: {norm}.",
    "⊙": "⊙ multiplies number by number.",
    r"W\w+": "Each W is a learned matrix.",
    r"b[qkvo12]|b_gate": "Each b is a learned bias.",
}


def describe_formula(config: ModelConfig, stage: str) -> dict[str, list[str]]:
    """The `formula`, a line for each step, and a sentence for each of the `terms` in it."""
    lines = _equations(config, stage)
    words = re.findall(r"\w+|⊙", " ".join(lines))
    terms = [
        meaning.format(norm=_norm(config))
        for pattern, meaning in TERMS.items()
        if any(re.fullmatch(pattern, word) for word in words)
    ]
    return {"formula": lines, "terms": terms}


def _equations(config: ModelConfig, stage: str) -> list[str]:
    branch = "h" if config.pre_norm else "x"
    match stage:
        case "positions":
            return [f"result = {_embedding(config)}"]
        case "self_attention" | "cross_attention":
            return _with_residual(config, _attention(config, branch, stage == "cross_attention"))
        case "feed_forward":
            return _with_residual(config, _feed_forward(config, branch))
        case "norm":
            return [f"result = {_norm(config)}"]
        case "logits":
            return ["logits = x·Eᵀ + bias" if config.output_bias else "logits = x·Eᵀ"]
    return []  # a stage that the reader has added to the model


def _embedding(config: ModelConfig) -> str:
    vector = f"√{config.embed_dim} × E[token]" if config.scale_embeddings else "E[token]"
    if config.positions not in ("rotary", "relative"):
        vector += " + P[position]"
    return f"norm({vector})" if config.embed_norm else vector


def _norm(config: ModelConfig) -> str:
    if config.norm == "rms":
        return f"x / √(mean(x²) + {config.norm_eps:g}) ⊙ scale"
    return f"(x − mean(x)) / √(variance(x) + {config.norm_eps:g}) ⊙ scale + bias"


def _with_residual(config: ModelConfig, lines: list[str]) -> list[str]:
    if config.pre_norm:
        return ["h = norm(x)", *lines, "result = x + output"]
    return [*lines, "result = norm(x + output)"]


def _attention(config: ModelConfig, x: str, is_cross: bool) -> list[str]:
    def prepared(vectors: str) -> str:
        vectors = f"rms_norm({vectors})" if config.qk_norm else vectors
        return f"rotate({vectors})" if config.positions == "rotary" else vectors

    context = "memory" if is_cross else x
    scores = f"Q·Kᵀ / √{config.head_width}"
    if config.positions == "relative" and not is_cross:
        scores += " + distance_bias"
    return [
        f"Q = {prepared(_linear(config, x, 'q'))}",
        f"K = {prepared(_linear(config, context, 'k'))}",
        f"V = {_linear(config, context, 'v')}",
        f"scores = {scores} + mask",
        "weights = softmax(scores)",
        f"output = {_linear(config, 'join(weights·V)', 'o')}",
    ]


def _feed_forward(config: ModelConfig, x: str) -> list[str]:
    expanded = _linear(config, x, "1")
    hidden = f"{config.activation}({expanded})"
    if config.gated:
        hidden = f"{config.activation}({_linear(config, x, '_gate')}) ⊙ ({expanded})"
    return [f"hidden = {hidden}", f"output = {_linear(config, 'hidden', '2')}"]


def _linear(config: ModelConfig, x: str, name: str) -> str:
    return f"{x}·W{name} + b{name}" if config.bias else f"{x}·W{name}"
