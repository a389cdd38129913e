"""Tiny models from transformers 4.57, each with the Flax twin that ships beside it, and faults.

That version must be first on the path, so test_transformers.py runs this in a process of its own:
`python -m tests.porting.families` reads a case from each line, and prints a line of JSON for it.
"""

# ruff: noqa: E501  (a fault reads best as one row)

import copy
import importlib
import inspect
import json
import sys
import traceback
import types
import warnings
from functools import partial
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import optax
import torch

from flax_transformer.parity import (
    compare_decoding,
    compare_modules,
    compare_training,
    transfer_weights,
)

WIDTH, HEADS, HIDDEN, VOCAB, BATCH, LENGTH = 32, 4, 40, 50, 3, 9

BERT = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS}
BERT |= {"intermediate_size": HIDDEN, "max_position_embeddings": 24}
LLAMA = BERT | {"num_key_value_heads": 2, "head_dim": 8}
GPT = {"n_embd": WIDTH, "n_layer": 2, "n_head": HEADS, "n_positions": 24}
T5 = {"d_model": WIDTH, "d_kv": 6, "d_ff": HIDDEN, "num_layers": 2, "num_heads": HEADS}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
BART = {"d_model": WIDTH, "max_position_embeddings": 24, "decoder_start_token_id": 2}
BART |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": HEADS, f"{side}_ffn_dim": HIDDEN}
VIT = BERT | {"image_size": 12, "patch_size": 4}
WAV = BERT | {"conv_dim": (WIDTH, WIDTH), "conv_stride": (3, 2), "conv_kernel": (5, 3)}
WAV |= {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2, "conv_bias": True}
WAV |= {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}
WHISPER = BART | {"num_mel_bins": 5, "max_source_positions": 10, "max_target_positions": 24}
NEO = BERT | {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 3}
DISTILBERT = {"dim": WIDTH, "n_layers": 2, "n_heads": HEADS, "hidden_dim": HIDDEN}
RESNET = {"embedding_size": 6, "hidden_sizes": [8, 12], "depths": [1, 1]}

# The PyTorch class, what it reads, and its settings.
FAMILIES = {
    "bert": ("BertModel", "text", BERT),
    "roberta": ("RobertaForMaskedLM", "text", BERT),
    "albert": ("AlbertModel", "text", BERT | {"embedding_size": 12}),
    "distilbert": ("DistilBertModel", "text", DISTILBERT),
    "electra": ("ElectraModel", "text", BERT | {"embedding_size": 12}),
    "roformer": ("RoFormerModel", "text", BERT),
    "gpt2": ("GPT2LMHeadModel", "text", GPT),
    "gpt_neo": ("GPTNeoForCausalLM", "text", NEO),
    "gptj": ("GPTJForCausalLM", "text", GPT | {"rotary_dim": 4}),
    "opt": ("OPTForCausalLM", "text", BERT | {"ffn_dim": HIDDEN}),
    "bloom": ("BloomForCausalLM", "text", {"hidden_size": WIDTH, "n_layer": 2, "n_head": HEADS}),
    "llama": ("LlamaForCausalLM", "text", LLAMA),
    "mistral": ("MistralForCausalLM", "text", LLAMA | {"sliding_window": 4}),
    "gemma": ("GemmaForCausalLM", "text", LLAMA),
    "t5": ("T5ForConditionalGeneration", "pair", T5),
    "bart": ("BartForConditionalGeneration", "pair", BART),
    "marian": ("MarianMTModel", "pair", BART | {"scale_embedding": True}),
    "pegasus": ("PegasusForConditionalGeneration", "pair", BART),
    "clip": ("CLIPVisionModel", "image", VIT),
    "vit": ("ViTForImageClassification", "image", VIT),
    "dinov2": ("Dinov2Model", "image", VIT),
    "resnet": ("ResNetModel", "image", RESNET),
    "wav2vec2": ("Wav2Vec2ForCTC", "sound", WAV),
    "whisper": ("WhisperForConditionalGeneration", "spectrum", WHISPER),
}
PRETRAINED = {"google-t5/t5-small": "t5", "distilbert/distilgpt2": "gpt2"}

# What the Flax twins need to be right: GPT-2 and T5 share one dropout mask over the batch, ELECTRA's
# default token type is wrong, JAX has renamed a_max, and Mistral's window is one too wide.
REPAIRS = {
    "gpt2": ("dropout_rate=self", "broadcast_dropout=False, dropout_rate=self"),
    "electra": ("token_type_ids = jnp.ones_like", "token_type_ids = jnp.zeros_like"),
    "t5": ("a_max=", "max=", "broadcast_dropout=True", "broadcast_dropout=False"),
    "mistral": ("k=-(config.sliding_window or 0)", "k=1 - (config.sliding_window or 99)"),
}


class Fault(NamedTuple):
    family: str
    change: dict | tuple  # settings for the port alone, or text to replace in its source
    place: str
    cause: str | None  # None where only the place is found


ROTATE = (
    "(-tensor[..., tensor.shape[-1] // 2 :], tensor[..., : tensor.shape[-1] // 2]), axis=-1\n    )"
)
NEIGHBOURS = "(-tensor[..., 1::2, None], tensor[..., ::2, None]), axis=-1).reshape(tensor.shape)"
TABLE = ("np.concatenate((freqs, freqs), axis=-1)", "np.repeat(freqs, 2, axis=-1)")
TILE = ("self.num_key_value_groups, axis=2)", "(self.num_key_value_groups, 1))")
O_PROJ = "model.layers.0.self_attn.o_proj"
T5_O = "encoder.block.0.layer.0.SelfAttention.o"
FAULTS = {
    "rotary layout": Fault("llama", (ROTATE, NEIGHBOURS, *TABLE), O_PROJ, "rotary layout"),
    "rotary partners": Fault("llama", (ROTATE, NEIGHBOURS), O_PROJ, None),
    "rotary tables": Fault("llama", TABLE, O_PROJ, None),
    "rotary base": Fault("llama", ("10000 **", "500000 **"), O_PROJ, "rotary base"),
    "rotary scaling": Fault("llama", ("(num_pos), inv_freq", "(num_pos) / 2, inv_freq"), O_PROJ, "other angles"),
    "rotary direction": Fault("llama", (") + (rotate_half", ") - (rotate_half"), O_PROJ, "other angles"),
    "keys not rotated": Fault("llama", ("key = apply_rotary_pos_emb(key, sin_pos, cos_pos)", ""), O_PROJ, "or by none"),
    "rotary width": Fault("gptj", {"rotary_dim": 8}, "transformer.h.0.attn.out_proj", "rotary"),
    "grouped heads": Fault("llama", ("jnp.repeat(", "jnp.tile(", *TILE), O_PROJ, "order of grouped heads"),
    "no causal mask": Fault("llama", ("(attention_mask, causal_mask)", "(attention_mask)"), O_PROJ, "causal mask"),
    "no window": Fault("mistral", {"sliding_window": 20}, O_PROJ, "sliding window of 4"),
    "narrow window": Fault("gpt_neo", {"window_size": 2}, "transformer.h.1.attn.attention.out_proj", "sliding window of 2"),
    "wide window": Fault("mistral", ("k=1 - (", "k=-("), O_PROJ, "sliding window of 4"),
    "weak mask": Fault("llama", ("jnp.finfo(self.dtype).min", "-3.0"), O_PROJ, "missing or too weak"),
    "heads merged": Fault("llama", ("->...qhd", "->...hqd", "shape[:2] + (self.embed_dim,)", "shape[:1] + (-1, self.embed_dim)"), O_PROJ, "transpose is missing"),
    "no padding mask": Fault("bert", ("attention_mask > 0", "attention_mask > -1"), "encoder.layer.0.attention.self", "namely the padding"),
    "mask polarity": Fault("bert", ("attention_mask > 0", "attention_mask < 1"), "encoder.layer.0.attention.self", "polarity"),
    "no embedding scale": Fault("gemma", (" * (self.config.hidden_size**0.5)", ""), "model.layers.0.input_layernorm", "goes on with the output of model.embed_tokens"),
    "extra embedding scale": Fault("bart", {"scale_embedding": True}, "model.encoder.layernorm_embedding", "times 5.657"),
    "w for 1 + w": Fault("gemma", ("(1 + self.weight)", "self.weight"), "model.layers.0.input_layernorm", "input_layernorm.weight by 1"),
    "1 + w for w": Fault("llama", ("self.weight * ", "(1 + self.weight) * "), "model.layers.0.input_layernorm", "PyTorch's plus 1"),
    "centred norm": Fault("t5", ("variance = jnp", "hidden_states -= hidden_states.mean(-1, keepdims=True); variance = jnp"), "encoder.block.0.layer.0.layer_norm", "less its mean"),
    "buckets": Fault("t5", {"relative_attention_max_distance": 128}, "encoder.block.0.layer.0.SelfAttention.relative_attention_bias", "result of div at modeling_t5.py"),
    "scaled scores": Fault("t5", ("query_states *= jnp.sqrt(query_states.shape[-1])", ""), T5_O, "times 0.4082"),
    "no logit scale": Fault("t5", (" * (self.model_dim**-0.5)", ""), "lm_head", "by 0.176777"),
    "position offset": Fault("bart", ("position_ids + self.offset", "position_ids"), "model.encoder.embed_positions", "off by -2"),
    "sinusoid layout": Fault("marian", ("out[:, 0:sentinel]", "out[:, 0::2]", "out[:, sentinel:]", "out[:, 1::2]"), "model.encoder.embed_positions", "another order along axis 1"),
    "slopes": Fault("bloom", ("alibi = slopes[..., None]", "alibi = slopes[::-1, None]"), "transformer.h.0.self_attention.dense", "another order along axis 0"),
    "epsilon": Fault("roberta", {"layer_norm_eps": 1e-5}, "roberta.embeddings.LayerNorm", "epsilon is 1e-05"),
    "gelu form": Fault("gpt2", {"activation_function": "gelu"}, "transformer.h.0.mlp.act", "GELU's form"),
    "activation": Fault("clip", {"hidden_act": "gelu"}, "vision_model.encoder.layers.0.mlp.activation_fn", "gelu in the port but quick_gelu"),
    "no residual": Fault("vit", ("attention_output + hidden_states", "attention_output"), "vit.encoder.layer.0.layernorm_after", "residual connection is missing"),
    "pooled token": Fault("bert", ("hidden_states[:, 0]", "hidden_states[:, 1]"), "pooler.dense", None),
    "no token types": Fault("electra", (" + token_type_embeddings", ""), "embeddings.LayerNorm", "does not add the output of embeddings.token_type_embeddings"),
    "wrong end cut": Fault("wav2vec2", ("[:, : -self.num_pad_remove, :]", "[:, self.num_pad_remove :, :]"), "wav2vec2.encoder.pos_conv_embed.padding", None),
}  # fmt: skip


def flax_class(family, name, replacements):
    """The Flax twin's class, from its source with each old text replaced by the new."""
    real = importlib.import_module(f"transformers.models.{family}.modeling_flax_{family}")
    source, edits = inspect.getsource(real), (*REPAIRS.get(family, ()), *replacements)
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    module = types.ModuleType(real.__name__)
    module.__package__ = real.__package__
    exec(compile(source, real.__file__, "exec"), vars(module))
    return getattr(module, f"Flax{name}")


def example(kind, side):
    """Inputs, and for text the positions of the output that are not padding."""
    random = np.random.default_rng(0)
    if kind == "image":
        return {"pixel_values": random.standard_normal((2, 3, 12, 12), np.float32)}, None
    if kind == "sound":
        mask = np.arange(70) < np.array([[70], [50], [61]])
        sound = random.standard_normal(mask.shape, np.float32)
        return {"input_values": sound, "attention_mask": mask.astype(int)}, mask[:, 9::6][:, :10]
    target = {"decoder_input_ids": random.integers(3, VOCAB, (BATCH, 7))}
    if kind == "spectrum":
        return {"input_features": random.standard_normal((BATCH, 5, 20), np.float32)} | target, None
    mask = np.arange(LENGTH) < np.array([[LENGTH], [5], [7]])
    mask = mask[:, ::-1] if side == "left" else mask
    inputs = {"input_ids": np.where(mask, random.integers(3, VOCAB, mask.shape), 1)}
    inputs["attention_mask"] = mask.astype(int)
    return (inputs | target, None) if kind == "pair" else (inputs, mask)


def randomized(model):
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("running_var") or (tensor.ndim == 1 and name.endswith("weight")):
            tensor.data.uniform_(0.5, 1.5)
        elif tensor.requires_grad or name.endswith("running_mean"):
            tensor.data.normal_(0, 0.2)
    return model.eval()


def relative_gap(actual, expected, positions):
    actual, expected = np.asarray(actual), expected.detach().numpy()
    actual = actual if actual.shape == expected.shape else np.moveaxis(actual, -1, 1)
    return np.abs(actual - expected)[positions].max() / np.abs(expected).max()


def train_both(original, apply, params, inputs):
    """AdamW with clipping, on the squared logits of the positions that are not padding."""
    is_pair = "decoder_input_ids" in inputs
    counted = (inputs["decoder_input_ids"] > 0 if is_pair else inputs["attention_mask"])[..., None]

    def loss(result, counted):
        return (result["logits"] ** 2 * counted).mean()

    return compare_training(
        original,
        apply,
        params,
        [(inputs, counted.astype(np.float32))] * 3,
        torch_loss=loss,
        flax_loss=loss,
        torch_optimizer=torch.optim.AdamW(original.parameters(), 1e-3, weight_decay=0.1),
        flax_optimizer=optax.chain(
            optax.clip_by_global_norm(1), optax.adamw(1e-3, weight_decay=0.1)
        ),
        torch_clip_norm=1,
    )


def decode_both(original, twin, apply, inputs):
    mask = inputs["attention_mask"]

    def step(cache, tokens, position):
        positions = jax.numpy.broadcast_to(position + np.arange(tokens.shape[1]), tokens.shape)
        result = apply(
            input_ids=tokens, attention_mask=mask, position_ids=positions, past_key_values=cache
        )
        return result.logits, result.past_key_values

    cache = twin.init_cache(*mask.shape)
    return compare_decoding(
        original, jax.jit(step), cache, inputs["input_ids"], prompt=3, attention_mask=mask
    )


def run(case):
    """`case` is a family, a fault or a checkpoint, then options: `llama, left, nameless`."""
    import transformers
    from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

    subject, *options = case.split(", ")
    family, change, *_ = FAULTS.get(subject) or (PRETRAINED.get(subject, subject), ())
    name, kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    make = getattr(transformers, name)
    configure = getattr(transformers, f"Flax{name}").config_class
    if subject in PRETRAINED:
        original = make.from_pretrained(subject)
    else:
        original = randomized(make(configure(vocab_size=VOCAB, **settings)))
    if "eager" in options:
        original.set_attn_implementation("eager")
    config = copy.deepcopy(original.config)
    config.update(change if isinstance(change, dict) else {})
    inputs, real = example(kind, "left" if "left" in options else "right")
    shape = {"input_shape": (1, 70)} if kind == "sound" else {}
    shape = {"input_shape": (1, 12, 12, 3)} if kind == "image" else shape
    make = flax_class(family, name, change if isinstance(change, tuple) else ())
    twin = make(config, _do_init=False, **shape)
    twin._is_initialized, twin._params = True, twin.params_shape_tree
    by_name = convert_pytorch_state_dict_to_flax(dict(original.state_dict()), twin)
    shapes, tree = jax.tree.flatten(twin.params_shape_tree)
    by_name = dict(jax.tree.leaves_with_path(by_name))
    by_name = [by_name[path] for path, _ in jax.tree.leaves_with_path(twin.params_shape_tree)]

    def apply(params, train=False, **inputs):
        params = jax.tree.unflatten(tree, jax.tree.leaves(params))
        dropout = {"train": True, "dropout_rng": jax.random.key(0)} if train else {}
        return twin(**inputs, params=params, **dropout)

    # The truth owes nothing to the checker: weights paired by name, and both models run.
    expected = original(**jax.tree.map(torch.tensor, inputs))
    actual = jax.jit(lambda params: apply(params, **inputs))(by_name)
    gap = relative_gap(actual[0], expected[0], ... if real is None else real)
    if kind == "text" and "pooler_output" in expected:
        gap = max(gap, relative_gap(actual.pooler_output, expected.pooler_output, ...))
    expected[0].sum().backward()
    trained = sum(parameter.grad is not None for parameter in original.parameters())
    original.zero_grad()

    port, given, settings = (
        apply,
        [shapes if "nameless" in options else twin.params_shape_tree],
        inputs,
    )
    if "module" in options:  # the Linen module inside the twin, called as the twin calls it
        with mock.patch.object(type(twin.module), "apply") as spy:
            apply(by_name, **inputs)
        (_, *args), keywords = spy.call_args
        port, given = twin.module, []
        settings = {"torch_kwargs": inputs, "flax_inputs": tuple(args), "flax_kwargs": keywords}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        params = transfer_weights(original, port, *given, **settings)
    if "training" in options:
        report = train_both(original, apply, params, inputs)
    elif "decoding" in options:
        report = decode_both(original, twin, partial(apply, params), inputs)
    else:
        report = compare_modules(original, port, params, **settings)
    return {
        "case": case,
        "gap": float(gap),
        "same_weights": all(map(np.array_equal, jax.tree.leaves(params), by_name)),
        "guessed": any("likeliest" in str(warning.message) for warning in caught),
        "gradients": sum(check.what.startswith("gradient") for check in report.checks),
        "trained": trained,
        "first": report.to_dict()["first_difference"],
        "checks": len(report.checks),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        try:
            result = run(line.strip())
        except Exception:
            result = {"traceback": traceback.format_exc()}
        print(json.dumps(result), flush=True)
