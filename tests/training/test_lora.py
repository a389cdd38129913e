import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from flax_transformer.config import TrainConfig
from flax_transformer.data.batches import Batch
from flax_transformer.fast.model import FastPaths, FastTransformer
from flax_transformer.fast.training.loss import batch_loss
from flax_transformer.fast.training.step import StepPlan, train_step
from flax_transformer.model import create_model
from flax_transformer.training import lora, mean_loss
from flax_transformer.training.state import init_state, weights_of

VOCAB, NEW = 23, 3
SIZES = {"embed_dim": 12, "num_layers": 1, "num_heads": 2, "ff_dim": 20, "dropout": 0.0}
IDS = np.array([[3, 22, 20, 19, 2], [21, 4, 5, 2, 1]], np.int32)
SEGMENTS = (IDS != 1).astype(np.int32)
BATCH = Batch(IDS, np.roll(IDS, 1, axis=1), IDS, SEGMENTS, SEGMENTS)


def test_updates_give_the_loss_and_the_gradients_of_the_merged_model(random_params):
    model = create_model(VOCAB, VOCAB, tie_embeddings=False, output_bias=True, **SIZES)
    frozen, rng = random_params(model), np.random.default_rng(1)
    updates = lora.create_updates(frozen, TrainConfig(lora=2, new_tokens=NEW))
    jax.tree.map(np.testing.assert_array_equal, lora.merged(frozen, updates), frozen)
    updates = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype("f4"), updates)

    def apart(updates):
        redoing = FastTransformer(model.config, fast=FastPaths(remat=True))
        return batch_loss(redoing, frozen, BATCH, 0.1, updates=updates)

    def together(updates):
        return mean_loss(model, lora.merged(frozen, updates), BATCH, 0.1) * SEGMENTS.sum()

    found, expected = (jax.jit(jax.value_and_grad(loss))(updates) for loss in (apart, together))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 2e-5), found, expected)
    assert all(np.any(gradient) for gradient in jax.tree.leaves(found))


@pytest.mark.parametrize("fast", [FastPaths(laid_out=True), FastPaths(bf16_products=True)])
def test_no_product_in_a_step_has_the_shape_of_a_frozen_weight(random_params, fast):
    model = create_model(VOCAB, VOCAB, **SIZES)
    weights, model = random_params(model), FastTransformer(model.config, fast=fast)

    def shapes_made(config, frozen):
        step = train_step.lower(
            StepPlan(model, config), init_state(weights, config), BATCH, 0.5, frozen
        )
        lines = [line for line in step.as_text().splitlines() if "dot_general" in line]
        made = {frozenset(line.rpartition("<")[2].split("x")[:-1]) for line in lines}
        return made & {frozenset(("12", "20")), frozenset(("12", "23"))}

    assert len(shapes_made(TrainConfig(), None)) == 2
    assert not shapes_made(TrainConfig(lora=2, new_tokens=NEW), weights)


@pytest.mark.parametrize("rank", [None, 2])
def test_new_tokens_move_by_a_share_of_their_table_whatever_its_scale(random_params, rank):
    model = create_model(VOCAB, VOCAB, **SIZES)
    config = TrainConfig(lora=rank, new_tokens=NEW, lr=1e-4, warmup=0, weight_decay=0)
    for scale in 0.03, 3.0:
        weights = random_params(model)
        table = weights["tgt_embedding"]["embedding"]
        table *= scale / np.sqrt(np.mean(table**2))
        frozen = weights if rank else None
        plan = StepPlan(FastTransformer(model.config), config)
        state, _ = train_step(plan, init_state(weights, config), BATCH, 0.0, frozen)
        after = weights_of(state, frozen)
        moved = np.abs(after["tgt_embedding"]["embedding"] - table)
        # Adam's first step moves each number by its whole rate.
        np.testing.assert_allclose(moved[-NEW:], lora.NEW_TOKEN_RATE * scale, rtol=0.01)
        np.testing.assert_allclose(moved[:-NEW].max(), 0 if rank else 1e-4, rtol=0.01)


def test_the_optimizer_has_state_only_for_the_updates(random_params):
    weights = random_params(create_model(VOCAB, VOCAB, **SIZES))
    state = init_state(weights, TrainConfig(lora=2, new_tokens=NEW))
    sides = 12 * (12 + 12) + 4 * (12 + 20)  # of three attentions and two feed-forwards
    assert sum(each.size for each in flatten_dict(state.opt_state[0].mu).values()) == (
        2 * sides + NEW * 12
    )
