"""Action masks."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import CONVERSION_ERRORS
from marl_wrappers.arrays.masks import offers_a_choice
from marl_wrappers.arrays.nests import Nest
from marl_wrappers.core.types import Agent
from marl_wrappers.testing.check import Fault, Skip, check, step_check
from marl_wrappers.testing.steps import RawStep
from marl_wrappers.testing.subject import Subject

_NO_MASKS = "there is no mask to read"
_OWN_MASKS = " make(..., legal_actions_fn=...) gives masks without a change to the game."


def _masks(step: RawStep, agents: Iterable[Agent]) -> dict[Agent, Any]:
    known = (agent for agent in agents if agent in step.probe.spaces)
    return {agent: step.masks[agent] for agent in known if step.masks.get(agent) is not None}


@step_check("Give the mask one entry for each declared action." + _OWN_MASKS, unexercised=_NO_MASKS)
def mask_size(step: RawStep) -> bool:
    masks = _masks(step, [*step.movers, *(step.truncated - step.terminated)])
    for agent, mask in masks.items():
        try:
            step.probe.legal_actions(agent, mask)
        except CONVERSION_ERRORS as error:
            expected = f"a mask for {step.probe.action_space(agent)}"
            raise Fault(expected, f"one that does not fit: {error}", agent) from None
    return bool(masks)


@step_check(
    "Add an action that passes, skip the agent's turn, or end its game.",
    unexercised=_NO_MASKS,
)
def mask_not_empty(step: RawStep) -> bool:
    examined = False
    for agent, mask in _masks(step, step.movers).items():
        try:
            legal = step.probe.legal_actions(agent, mask)
        except CONVERSION_ERRORS:
            continue
        if not (step.flagged(agent) or offers_a_choice(step.probe.action_space(agent), legal)):
            raise Fault("a legal action for an agent that must act", "an empty mask", agent)
        examined = True
    return examined


@check(
    "If the last action of the replay is illegal there, mask it. If not, make step() take it."
    + _OWN_MASKS
)
def allowed_actions_accepted(subject: Subject) -> None:
    """Prefers actions that are untried from the same observation, then the least tried ones."""
    at_random = subject.random_policy(1)
    rng = subject.rng(2)
    tried_here: dict[Hashable, list[int]] = defaultdict(list)
    tries: dict[Agent, Any] = {}

    def least_tried(step: RawStep, agent: Agent, legal: Nest) -> Nest:
        space = step.probe.action_space(agent)
        if not isinstance(space, spaces.Discrete):
            return at_random(step, agent, legal)
        if agent not in tries:
            tries[agent] = np.zeros(space.n)
        here = tried_here[agent, step.fingerprints.get(("observation", agent))]
        allowed = np.flatnonzero(legal)
        untried = legal.copy()
        untried[here] = False
        if untried.any():
            allowed = np.flatnonzero(untried)
        else:
            here.clear()
        # The noise is wide enough to keep play from settling into one cycle.
        choice = allowed[np.argmin(tries[agent][allowed] + 3 * rng.random(len(allowed)))]
        tries[agent][choice] += 1
        here.append(choice)
        return choice + space.start

    if not subject.episodes[0][0].place.actions:
        raise Skip("no action could be taken")
    for _ in subject.play(subject.probe(), least_tried):
        pass
