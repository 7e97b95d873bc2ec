"""Follows named info values through the episodes of a loop."""

from collections.abc import Sequence

from marl_wrappers.core.environment import Environment, refuse_overrides, stack_of
from marl_wrappers.core.infos import KeyWatch, LatestInfos, info_columns
from marl_wrappers.core.types import TimeStep

EPISODES_TO_WATCH = 10
"""A key that none of so many episodes had is an error."""


class InfoObserver:
    """An `Observer` whose metrics are `info/KEY`, as in an `EpisodeSummary`.

    Attributes:
        latest: Those of the latest episode, as arrays of `[agents, keys]`.
        watch: After fewer than `EPISODES_TO_WATCH` episodes in all, call its `check`.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._time = 0
        self.watch = KeyWatch(keys)

    def observe_first(self, env: Environment, timestep: TimeStep) -> None:
        self.latest = LatestInfos.blank(len(env.possible_agents), len(self._keys))
        self.observe(env, timestep, None)

    def observe(self, env: Environment, timestep: TimeStep, action: object) -> None:
        if not self._keys:
            return
        refuse_overrides(env, ["infos"], "info_keys")
        stack = stack_of(env)
        values = stack.info_values(self._keys)
        self._time += 1
        self.latest.note(values[0], self._time)
        self.watch.note(values)
        if self.watch.unsure and timestep.last():
            self.watch.note_ends(1, stack.info_keys())
            self.watch.check(EPISODES_TO_WATCH)

    def get_metrics(self) -> dict[str, float]:
        return info_columns(self._keys, self.latest.means().tolist())
