"""Gives a `Policy` with `fixed_shape` the same number of rows on every call."""

from collections.abc import Sequence

import numpy as np

from marl_wrappers.arrays.nests import Nest, map_leaves, put, zeros_like_rows
from marl_wrappers.arrays.sizes import bytes_of, check_size
from marl_wrappers.core.layout import Group, Layout
from marl_wrappers.core.types import OLT
from marl_wrappers.rollouts.policy import PolicyContext


class FixedRows:
    """A row for each of some agents in each environment, or for each environment alone.

    A row that needs no action shows padding, and never what another player sees.

    Args:
        seats: The agents that the policy could play, ascending.
    """

    def __init__(self, layout: Layout, kind: Group, seats: Sequence[int]) -> None:
        self._in_turns = layout.sequential
        self._seats = np.array(seats[:1] if self._in_turns else seats, np.int64)
        self._num_envs = layout.num_envs or 1
        check_size(
            f"A call with fixed_shape for {self._num_envs} environments",
            self._num_envs * len(self._seats) * bytes_of((kind.observation_spec, kind.legal_spec)),
            "Use fewer. For an outside simulator, lower max_open_episodes.",
        )

    def padded(
        self, kind: Group, seen: OLT, context: PolicyContext
    ) -> tuple[OLT, PolicyContext, np.ndarray]:
        """All rows, from those that need an action. The third result says where those now are."""
        count = self._num_envs * len(self._seats)
        places = context.env_index * len(self._seats)
        if not self._in_turns:
            places = places + self._seats.searchsorted(context.agent_index)

        def spread(values: Nest, padding: Nest = None) -> Nest:
            rows = map_leaves(lambda leaf: zeros_like_rows(leaf, (count,)), values)
            if padding is not None:
                put(rows, ..., padding)
            put(rows, places, values)
            return rows

        agent_index = np.tile(self._seats, self._num_envs)
        agent_index[places] = context.agent_index
        all_seen = OLT(
            observation=spread(seen.observation, kind.blank_observation),
            legal_actions=spread(
                seen.legal_actions, map_leaves(lambda _: True, seen.legal_actions)
            ),
            terminal=spread(seen.terminal, True),
        )
        all_context = PolicyContext(
            env_index=np.arange(self._num_envs).repeat(len(self._seats)),
            agent_index=agent_index,
            episode_id=spread(context.episode_id, -1),
            t=spread(context.t),
            first=spread(context.first),
            state=None if context.state is None else spread(context.state),
            memory=None if context.memory is None else spread(context.memory),
        )
        return all_seen, all_context, places
