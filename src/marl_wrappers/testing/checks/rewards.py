"""Rewards."""

import math

from marl_wrappers.testing.check import Fault, step_check
from marl_wrappers.testing.steps import RawStep, amount

_LARGEST_FLOAT32 = 3.4e38


def _differ(first: float, second: float, scale: float) -> bool:
    """Allows for sums that a backend keeps in float32. NaN is left to `reward_finite`."""
    return abs(first - second) > 1e-4 * max(1.0, scale)


@step_check("Give every agent that acted one finite number.", unexercised="no reward was seen")
def reward_finite(step: RawStep) -> bool:
    for agent, reward in step.rewards:
        if not abs(amount(reward)) < _LARGEST_FLOAT32:
            raise Fault("a reward that is one finite float32 number", repr(reward), agent)
    return bool(step.rewards)


@step_check(
    "In an AEC step(), zero the mover's _cumulative_rewards, set all `rewards` afresh, then call "
    "_accumulate_rewards() once. In OpenSpiel, make rewards() add up to returns().",
    unexercised="the backend reported no accumulated rewards",
)
def rewards_accumulate(step: RawStep) -> bool:
    for agent, total in step.totals.items():
        earned = step.earned.get(agent, 0.0)
        if _differ(total, earned, abs(earned)):
            expected = f"accumulated rewards that add up to {earned:g}, as the per-step ones do"
            raise Fault(expected, f"{total:g}", agent)
    return bool(step.totals) and step.place.number > 0


@step_check(
    "Balance the payments on every way to end, draws included, or drop the declaration.",
    unexercised="no constant sum is declared, or no episode terminated",
)
def constant_sum_holds(step: RawStep) -> bool:
    declared = step.probe.constant_sum
    if declared is None or step.agents or not step.terminated:
        return False
    returns = step.earned.values()
    if _differ(sum(returns), declared, math.hypot(*returns)):
        found = f"{sum(returns):g}, from {step.earned}"
        raise Fault(f"returns that add up to the declared {declared:g}", found)
    return True
