"""Steps a vector environment with policies, and records it."""

import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from marl_wrappers.core.kernels import all_equal, any_true
from marl_wrappers.core.lifecycle import Lifecycle
from marl_wrappers.core.nests import concatenate, map_leaves, put, take, take_rows
from marl_wrappers.core.rows import places_by_value
from marl_wrappers.core.step import (
    FIRST,
    LAST,
    MID,
    Actions,
    ArrayStep,
    Block,
    first_flags,
    present_flags,
)
from marl_wrappers.core.types import Array, Nest
from marl_wrappers.rollouts.fragments import Fragments
from marl_wrappers.rollouts.pairing import AgentTimesteps
from marl_wrappers.rollouts.policies import Decisions, PolicyCaller


class _Share(NamedTuple):
    """The part of one block that goes to one policy. `places` count the flattened leading axes."""

    policy: str
    block: int
    places: np.ndarray
    envs: np.ndarray
    agents: np.ndarray

    def only(self, kept: np.ndarray) -> "_Share":
        return _Share(
            self.policy, self.block, self.places[kept], self.envs[kept], self.agents[kept]
        )


class _Question(NamedTuple):
    share: _Share
    observation: Nest
    legal_actions: Nest


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])


class VectorSampler:
    def __init__(
        self,
        env: Lifecycle,
        callers: Mapping[str, PolicyCaller],
        fragments: Fragments,
        first_episode: int,
    ) -> None:
        layout = env.layout
        self._env = env
        self._callers = callers
        self._fragments = fragments
        self._sequential = layout.sequential
        self._envs = np.arange(layout.num_envs or 0)
        self._names = list(callers)
        self._policy_of = np.zeros(len(layout.agents), int)
        for position, caller in enumerate(callers.values()):
            self._policy_of[caller.numbers] = position
        self._shapes = [layout.leading_shape(name) for name in layout.block_groups]
        self._fillers = [group.checker.filler for group in layout.block_groups.values()]
        self._shares: list[_Share] = []
        for block, numbers in enumerate(() if layout.sequential else layout.numbers.values()):
            agents = np.tile(numbers, len(self._envs))
            self._shares += self._divide(block, self._envs.repeat(len(numbers)), agents)
        self._next_episode = first_episode
        self._next_step = 0
        """Moves on only once a step is recorded for all policies."""
        self._interrupted = False
        self._episodes = np.full_like(self._envs, -1)
        self._lengths = np.zeros_like(self._envs)
        self._latest: ArrayStep | None = None
        self._questions: dict[str, list[_Question]] = {}

    def _divide(self, block: int, envs: np.ndarray, agents: np.ndarray) -> list[_Share]:
        if len(self._names) == 1:
            return [_Share(self._names[0], block, np.arange(len(envs)), envs, agents)]
        return [
            _Share(self._names[policy], block, places, envs[places], agents[places])
            for policy, places in places_by_value(self._policy_of[agents])
        ]

    def advance(self) -> bool:
        """Takes one step. Returns whether more can follow, as they always can here."""
        try:
            self._step()
        except KeyboardInterrupt:
            self._interrupted = self._latest is None and self._next_step > 0
            raise
        return True

    def _step(self) -> None:
        step = self._env.awaiting()
        if step is None or step is not self._latest:
            self._begin(step)
            return
        # In the order of the policies, since several may draw from one random generator.
        names = sorted(self._questions, key=lambda name: self._callers[name].numbers[0])
        decided = {name: self._decide(name) for name in names}
        actions = self._spread(decided)
        self._latest = None  # if anything raises from here on, the episodes cannot go on
        for name, decisions in decided.items():
            self._fragments.pairings[name].decisions.append(decisions)
        self._record(self._env.step(actions))

    def _begin(self, step: ArrayStep | None) -> None:
        """Starts episodes: at first, after a failure, or after the user moved the environment."""
        self._latest = None
        if self._interrupted:
            self._interrupted = False
            warnings.warn(
                "The last sample() was interrupted during a step, which is dropped. Its episodes "
                "end as truncated, and new ones begin.",
                stacklevel=5,
            )
        for pairing in self._fragments.pairings.values():
            pairing.truncate(before_step=self._next_step)
        self._end(self._envs)
        if step is None or not all_equal(step.step_type, FIRST):
            step = self._env.reset(self._env.status.options)
        self._record(step)

    def _end(self, envs: np.ndarray) -> None:
        self._fragments.end(self._episodes[envs].tolist(), int(self._lengths[envs].sum()))
        self._lengths[envs] = 0

    def _decide(self, name: str) -> Decisions:
        rows = [(seen, legal, share.agents) for share, seen, legal in self._questions[name]]
        decisions = self._callers[name](*(rows[0] if len(rows) == 1 else concatenate(rows)))
        self._fragments.pairings[name].admit(decisions.columns)
        return decisions

    def _spread(self, decided: Mapping[str, Decisions]) -> Actions:
        """Puts each policy's actions where the blocks have its agents."""
        actions: Actions = [None] * len(self._shapes)
        for name, questions in self._questions.items():
            start = 0
            for share, _, _ in questions:
                shape = self._shapes[share.block]
                values = take(decided[name].action, slice(start, start + len(share.places)))
                start += len(share.places)
                if len(share.places) == math.prod(shape):
                    actions[share.block] = map_leaves(
                        lambda leaf, shape=shape: leaf.reshape(shape + leaf.shape[1:]), values
                    )
                    continue
                if actions[share.block] is None:
                    actions[share.block] = self._idle(share.block)
                put(actions[share.block], np.unravel_index(share.places, shape), values)
        return [self._idle(block) if each is None else each for block, each in enumerate(actions)]

    def _idle(self, block: int) -> Nest:
        shape = self._shapes[block]
        return map_leaves(lambda leaf: np.full(shape + leaf.shape, leaf), self._fillers[block])

    def _record(self, step: ArrayStep) -> None:
        eventful = not all_equal(step.step_type, MID)
        if eventful:
            (started,) = step.has_type(FIRST).nonzero()
            self._next_episode += len(started)  # first, so that no id is ever given twice
            self._episodes[started] = self._next_episode + np.arange(-len(started), 0)
        if self._sequential:
            self._shares = self._divide(0, self._envs, step.agent)
        self._questions = {}
        for share in self._shares:
            self._record_share(share, step.blocks[share.block], step)
        self._next_step += len(self._envs)
        gained = self._outcomes(step)
        self._lengths += gained
        self._fragments.count(int(gained.sum()))
        if eventful:
            self._end(step.has_type(LAST).nonzero()[0])
        self._latest = step

    def _outcomes(self, step: ArrayStep) -> Array:
        """How many steps each environment has added, in the unit of the fragment's length."""
        if self._sequential:
            return ~first_flags(step.blocks[0])
        if self._fragments.by_agent_steps:
            return sum((present_flags(each) & ~first_flags(each)).sum(1) for each in step.blocks)
        return ~step.has_type(FIRST)

    def _record_share(self, share: _Share, block: Block, step: ArrayStep) -> None:
        fields = [
            block.observation,
            block.legal_actions,
            block.terminal,
            block.reward,
            block.discount,
        ]
        if not self._sequential:
            fields = [map_leaves(_flat, field) for field in fields]
            if block.present is not None:
                share = share.only(block.present.ravel()[share.places])
        if len(share.places) < block.terminal.size:
            fields = [take_rows(field, share.places) for field in fields]
        observation, legal, terminal, reward, discount = fields
        first = np.zeros_like(terminal) if block.first is None else block.first.take(share.places)
        timesteps = AgentTimesteps(
            observation,
            legal,
            terminal,
            reward,
            discount,
            first,
            share.agents,
            self._episodes[share.envs],
            step.moves[share.envs],
            share.envs + self._next_step,
            None if step.state is None else take_rows(step.state, share.envs),
        )
        self._fragments.pairings[share.policy].timesteps.append(timesteps)
        question = _Question(share, observation, legal)
        if any_true(terminal):
            (acting,) = (~terminal).nonzero()
            question = _Question(share.only(acting), *take_rows((observation, legal), acting))
        if len(question.share.places):
            self._questions.setdefault(share.policy, []).append(question)
