"""Who enters and who leaves."""

from marl_wrappers.testing.check import Fault, step_check
from marl_wrappers.testing.steps import RawStep, amount

_NO_STEP = "the backend could not be reset"


@step_check("List every agent that can ever appear in possible_agents.", unexercised=_NO_STEP)
def agents_are_possible(step: RawStep) -> bool:
    paid = (agent for agent, _ in step.rewards)
    for agent in (*step.agents, *step.movers, *step.observations, *paid):
        if agent not in step.probe.spaces:
            raise Fault(f"only the agents {list(step.probe.spaces)}", repr(agent), agent)
    return True


@step_check(
    "Remove an agent from `agents` exactly when its termination or truncation is set. In an AEC "
    "environment, leave that to self._was_dead_step(action).",
    unexercised="no agent entered or left",
)
def agents_match_flags(step: RawStep) -> bool:
    if len(set(step.agents)) < len(step.agents):
        raise Fault("each agent in play to be listed once", str(list(step.agents)))
    for agent in step.agents:
        if step.flagged(agent):
            raise Fault("a terminated or truncated agent to leave", "it still in play", agent)
    for agent in step.left:
        if not step.flagged(agent):
            raise Fault("a flag for an agent that leaves", "neither flag set", agent)
    return step.place.number > 0 and set(step.agents) != set(step.before)


@step_check(
    "Observe an agent on the step on which it finishes. In an AEC environment, keep it in "
    "`agents` until it has had its closing turn.",
    unexercised="no agent finished",
)
def final_observation_exists(step: RawStep) -> bool:
    for agent in step.left:
        excused = agent in step.terminated and not step.probe.observes_terminated
        if step.observations.get(agent) is None and not excused:
            raise Fault("a final observation, for learners to bootstrap from", "none", agent)
    return bool(step.left)


@step_check(
    "Pay an agent no later than on the step on which it finishes. If later rewards are meant, as "
    "a team's are, make(..., keep_all_agents=True) passes them on.",
    unexercised="no agent left before the end, or keep_all_agents says what becomes of it",
)
def gone_agents_not_paid(step: RawStep) -> bool:
    if step.probe.options.keep_all_agents is not None:
        return False
    for agent, reward in step.rewards:
        if agent in step.gone and agent not in step.agents and abs(amount(reward)) > 0:
            raise Fault("no reward for an agent that has gone", f"a reward of {reward}", agent)
    return bool(step.gone)


@step_check(
    "Take a finished agent out of the turn order for good. Give one that is reborn a new id.",
    unexercised="no agent left before the end",
)
def gone_agents_not_asked(step: RawStep) -> bool:
    for agent in step.movers:
        if agent not in step.agents and agent in step.probe.spaces:
            raise Fault("only agents in play to be asked to act", "one that is not", agent)
    if step.probe.used_directly:  # an adapter may give an agent several lives
        for agent in step.agents:
            if agent in step.gone:
                raise Fault("an agent that has gone to stay away", "it in play again", agent)
    return bool(step.gone or (step.left and step.agents))
