"""The choice of experts in models whose files describe it: gating, a bias, groups, renormalising and a scale."""

from dataclasses import replace
from typing import Literal

from gguf import ExpertGatingFuncType

from forerun.graph.ops import Route
from forerun.models.blocks import Block
from forerun.models.parameters import Parameters

Gating = Literal["softmax", "sigmoid"]
_GATINGS: dict[int, Gating] = {ExpertGatingFuncType.SOFTMAX: "softmax", ExpertGatingFuncType.SIGMOID: "sigmoid"}


def described_route(
    parameters: Parameters, block: Block, plain: Route, gating: Gating, *, normalized: bool, epsilon: float = 1e-20
) -> Route:
    """`gating` and `normalized` hold where the file does not say. `epsilon` is added to the sum that normalises."""
    if number := parameters.count("expert_gating_func"):
        if number not in _GATINGS:
            raise parameters.error(f"unknown expert_gating_func {number}; known: 1 (softmax) and 2 (sigmoid)")
        gating = _GATINGS[number]
    experts = plain.scores.width
    route = replace(
        plain,
        scales=plain.scales * parameters.number("expert_weights_scale", 1.0),
        gating=gating,
        bias=parameters.optional(f"{block}.exp_probs_b.bias", experts),
        epsilon=epsilon if parameters.flag("expert_weights_norm", normalized) else None,
    )
    groups, used = parameters.count("expert_group_count"), parameters.count("expert_group_used_count")
    if groups <= 1:
        return route
    # With softmax, a group ranks by its best expert, and with sigmoids by its best two. llama.cpp always takes two.
    members, votes = experts // groups, 1 if gating == "softmax" else 2
    if experts % groups or used > groups or used * members < plain.count or members < votes:
        raise parameters.error(f"a token cannot use {plain.count} of {experts} experts from {used} of {groups} groups")
    return replace(route, groups=groups, groups_used=used, group_votes=votes)
