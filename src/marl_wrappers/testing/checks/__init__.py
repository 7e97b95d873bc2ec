"""Every check. Those of the raw backend come first, since they are nearest to a fault's cause."""

from marl_wrappers.testing.check import Check
from marl_wrappers.testing.checks import agents, hints, lifecycle, masks, rewards, seeds, values

_DEFINED = [
    value
    for module in (values, masks, agents, rewards, seeds, lifecycle, hints)
    for value in vars(module).values()
    if isinstance(value, Check)
]
CHECKS = list(dict.fromkeys([lifecycle.loads, lifecycle.plays_without_error, *_DEFINED]))
