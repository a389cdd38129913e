"""Solve 6·N·D = GPUs × peak × efficiency × time for whatever the question leaves open."""

import math
from dataclasses import dataclass, replace

from flax_transformer.config import STATE_BYTES
from flax_transformer.errors import InputError
from flax_transformer.planning.hardware import Cluster
from flax_transformer.planning.laws import Law
from flax_transformer.planning.question import Question

TABLE_GPUS = (128, 256, 512, 1024, 2048, 4096)
TABLE_DAYS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Run:
    params: float
    tokens: float

    @property
    def flops(self) -> float:
        """Each parameter costs a token 2 FLOPs forward, and in training 4 more backward."""
        return 6.0 * self.params * self.tokens

    def lifetime_flops(self, inference_tokens: float) -> float:
        return self.flops + 2.0 * self.params * inference_tokens


@dataclass(frozen=True)
class Plan:
    law: Law
    run: Run
    cluster: Cluster | None
    optimal: bool  # the law chose the run's proportions, not the user
    inference_tokens: int = 0
    replaces: Run | None = None  # the run of equal loss that ignores the cost of inference

    @property
    def days(self) -> float | None:
        return self.run.flops / self.cluster.flops_a_day if self.cluster else None

    @property
    def loss(self) -> float | None:
        return self.law.loss(self.run.params, self.run.tokens) if self.law.loss else None

    @property
    def optimal_tokens(self) -> float:
        return self.law.tokens_for(self.run.params)

    @property
    def optimum(self) -> Run:
        """The best use of the same training compute."""
        return Run(*self.law.optimum(self.run.flops))

    @property
    def state_bytes(self) -> float:
        return STATE_BYTES * self.run.params

    @property
    def least_gpus(self) -> int | None:
        """How many GPUs it takes to hold the training state, before any activations."""
        if self.cluster is None or math.isinf(self.cluster.gpu.memory_gb):
            return None
        return math.ceil(self.state_bytes / (self.cluster.gpu.memory_gb * 1e9))


def solve(question: Question) -> Plan | None:
    """The plan that answers `question`; None if it asks for the table alone."""
    law, cluster = question.chosen_law, question.cluster
    params, tokens, days = question.params, question.tokens, question.days
    # A duration is a budget, unless a model is given and the number of GPUs is what is asked.
    asks_gpus = bool(days and not question.gpus and (params or tokens or question.loss))
    budget = cluster.flops_a_day * days if cluster and days and not asks_gpus else None

    if params and tokens:
        run = Run(params, tokens)
    elif params:
        run = Run(params, budget / (6 * params) if budget else law.tokens_for(params))
    elif tokens:
        run = Run(budget / (6 * tokens) if budget else law.params_for(tokens), tokens)
    elif budget:
        run = Run(*law.optimum(budget))
    elif question.loss and law.loss:
        run = Run(*law.loss.cheapest(question.loss))
    else:
        return None
    _check_size(run, question)

    plan = Plan(law, run, cluster, optimal=sum(map(bool, (params, tokens, budget))) < 2)
    if question.inference_tokens and law.loss:
        loss = law.loss(run.params, run.tokens)
        cheapest = Run(*law.loss.cheapest(loss, question.inference_tokens))
        _check_size(cheapest, question)
        plan = Plan(law, cheapest, cluster, False, question.inference_tokens, replaces=run)
    if asks_gpus and cluster and days:
        count = math.ceil(plan.run.flops / (cluster.flops_a_day * days))
        plan = replace(plan, cluster=replace(cluster, count=max(count, plan.least_gpus or 1)))
    return plan


def budget_table(law: Law, cluster: Cluster) -> list[list[Run]]:
    """The optimal run for each of `TABLE_GPUS` (rows) and `TABLE_DAYS` (columns)."""
    daily = [replace(cluster, count=count).flops_a_day for count in TABLE_GPUS]
    return [[Run(*law.optimum(flops * days)) for days in TABLE_DAYS] for flops in daily]


def _check_size(run: Run, question: Question) -> None:
    if min(run.params, run.tokens) < 1:
        given = question.given(
            "params", "tokens", "loss", "inference_tokens", "gpus", "peak_tflops", "days"
        )
        raise InputError(
            f"that leaves less than one parameter or one token; check {', '.join(given)}"
        )
