"""Every check. Those of the raw backend come first, since they are nearest to a fault's cause."""

from marl_wrappers.testing.check import Check
from marl_wrappers.testing.checks import (
    actions,
    agents,
    batches,
    hints,
    lifecycle,
    masks,
    rewards,
    seeds,
    snapshots,
    time_limits,
    values,
)

_RAW = values, masks, agents, rewards, seeds, batches, snapshots
_MODULES = *_RAW, lifecycle, hints, time_limits, actions
_DEFINED = [
    each for module in _MODULES for each in vars(module).values() if isinstance(each, Check)
]
CHECKS = list(dict.fromkeys([lifecycle.loads, lifecycle.plays_without_error, *_DEFINED]))
BY_NAME = {check.name: check for check in CHECKS}

_THROUGH_LIBRARY = {
    lifecycle.reset_gives_first,
    lifecycle.actions_reach_backend,
    lifecycle.step_gives_mid,
    lifecycle.last_then_reset,
    lifecycle.timesteps_fit_specs,
    lifecycle.loop_runs_one_episode,
    lifecycle.loop_runs_several_episodes,
    lifecycle.wrappers_stack,
}
"""These play as a user does, so a failure among `_SPOIL_TIMESTEPS` explains theirs."""
_SPOIL_TIMESTEPS = _THROUGH_LIBRARY | {
    lifecycle.plays_without_error,
    lifecycle.lists_agents,
    values.observation_shape,
    values.observation_bounds,
    values.observation_finite,
    masks.mask_size,
    masks.mask_not_empty,
    masks.allowed_actions_accepted,
    agents.agents_are_possible,
    agents.agents_match_flags,
    agents.final_observation_exists,
    agents.gone_agents_not_paid,
    agents.gone_agents_not_asked,
    rewards.reward_finite,
}
EXPLAINED_BY = dict.fromkeys(_THROUGH_LIBRARY, _SPOIL_TIMESTEPS) | {
    rewards.rewards_accumulate: {agents.agents_match_flags},
    time_limits.truncation_is_time_limit: {seeds.seed_repeats_when_reused},
}
"""For some checks, the earlier ones whose failure is the likely cause of what they find."""
