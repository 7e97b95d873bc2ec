"""Steps a vector environment with policies, and records it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from dm_env import StepType

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.nests import map_leaves, put, take
from marl_wrappers.core.source import Actions
from marl_wrappers.core.step import Block, Step, flags, join_turns, split_rows
from marl_wrappers.core.types import Nest
from marl_wrappers.rollouts.fragments import Fragments
from marl_wrappers.rollouts.policies import Decisions, PolicyCaller
from marl_wrappers.rollouts.sample_batch import join
from marl_wrappers.rollouts.tape import Sightings

# NumPy compares an array with a plain int much faster than with a member of an enum.
_FIRST, _LAST = int(StepType.FIRST), int(StepType.LAST)


class _Share(NamedTuple):
    """The rows of one block, counted with its leading axes flattened, that go to one policy."""

    block: int
    rows: np.ndarray
    envs: np.ndarray
    agents: np.ndarray

    def only(self, kept: np.ndarray) -> "_Share":
        return _Share(self.block, self.rows[kept], self.envs[kept], self.agents[kept])


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])


class VectorStepper:
    def __init__(
        self,
        env: Environment,
        callers: Mapping[str, PolicyCaller],
        fragments: Fragments,
        first_episode: int,
    ) -> None:
        self._stack, self._callers, self._fragments = env._stack, callers, fragments
        layout = env._layout
        self._sequential, self._envs = layout.sequential, np.arange(env.num_envs or 0)
        self._all_mid = bytes([StepType.MID]) * len(self._envs)
        self._plays = {
            name: np.isin(np.arange(len(layout.agents)), caller.numbers)
            for name, caller in callers.items()
        }
        names = list(layout.groups)[: 1 if self._sequential else None]
        self._shapes = [layout.leading_shape(name) for name in names]
        self._fillers = [env._edge._gate.checkers[name].filler for name in names]
        blocks = []
        for position, numbers in enumerate(() if self._sequential else layout.numbers.values()):
            envs, agents = self._envs.repeat(len(numbers)), np.tile(numbers, len(self._envs))
            blocks.append(_Share(position, np.arange(len(envs)), envs, agents))
        self._shares = self._divide(blocks)
        self._next_episode, self._next_step = first_episode, 0
        self._episodes, self._lengths = np.full_like(self._envs, -1), np.zeros_like(self._envs)
        self._latest: Step | None = None
        self._acting: dict[str, list[tuple[_Share, Nest, Nest]]] = {}

    def _divide(self, blocks: list[_Share]) -> list[tuple[str, _Share]]:
        if len(self._plays) == 1:
            return [(name, block) for name in self._plays for block in blocks]
        shares = [(n, b.only(plays[b.agents])) for n, plays in self._plays.items() for b in blocks]
        return [(name, share) for name, share in shares if len(share.rows)]

    def advance(self) -> bool:
        """Takes one step. Returns whether more can follow, as they always can here."""
        step = self._stack.awaiting()
        if step is None or step is not self._latest:
            self._begin(step)
            return True
        decided = {name: self._decide(name, parts) for name, parts in self._acting.items()}
        actions = self._spread({name: action for name, (action, _) in decided.items()}, step)
        self._latest = None  # if anything raises from here on, the episodes cannot go on
        for name, decisions in decided.items():
            self._fragments.tapes[name].decisions.append(decisions)
        self._record(self._stack.step(actions))
        return True

    def _begin(self, step: Step | None) -> None:
        """Starts episodes: at first, after a failure, or after the user moved the environment."""
        for tape in self._fragments.tapes.values():
            tape.truncate()
        self._end(self._envs)
        if step is None or (step.step_type != _FIRST).any():
            step = self._stack.reset(self._stack.source.options)
        self._record(step)

    def _end(self, envs: np.ndarray) -> None:
        self._fragments.end(self._episodes[envs].tolist(), int(self._lengths[envs].sum()))
        self._lengths[envs] = 0

    def _decide(self, name: str, parts: list[tuple[_Share, Nest, Nest]]) -> Decisions:
        rows = [(observation, legal, share.agents) for share, observation, legal in parts]
        decisions = self._callers[name](*(rows[0] if len(rows) == 1 else join(rows)))
        self._fragments.tapes[name].admit(decisions.columns)
        return decisions

    def _spread(self, decided: Mapping[str, Nest], step: Step) -> Actions:
        """Puts each policy's actions where the blocks have its rows."""
        actions: Actions = [None] * len(self._shapes)
        for name, parts in self._acting.items():
            start = 0
            for share, _, _ in parts:
                shape, end = self._shapes[share.block], start + len(share.rows)
                values = (
                    decided[name] if len(parts) == 1 else take(decided[name], slice(start, end))
                )
                if end - start == math.prod(shape):
                    actions[share.block] = map_leaves(
                        lambda leaf, shape=shape: leaf.reshape(shape + leaf.shape[1:]), values
                    )
                else:
                    if actions[share.block] is None:
                        actions[share.block] = self._idle(share.block)
                    put(actions[share.block], np.unravel_index(share.rows, shape), values)
                start = end
        actions = [self._idle(n) if each is None else each for n, each in enumerate(actions)]
        return split_rows(step.blocks, actions[0]) if self._sequential else actions

    def _idle(self, block: int) -> Nest:
        shape, filler = self._shapes[block], self._fillers[block]
        return map_leaves(lambda leaf: np.full(shape + leaf.shape, leaf), filler)

    def _record(self, step: Step) -> None:
        blocks, eventful = step.blocks, step.step_type.tobytes() != self._all_mid
        if eventful:
            (started,) = (step.step_type == _FIRST).nonzero()
            self._episodes[started] = self._next_episode + np.arange(len(started))
            self._next_episode += len(started)
        if self._sequential:
            blocks = [join_turns(blocks)]
            self._shares = self._divide([_Share(0, self._envs, self._envs, step.agent)])
        self._acting = {}
        for name, share in self._shares:
            self._record_share(name, share, blocks[share.block], step)
        self._next_step += len(self._envs)
        gained = self._outcomes(step, blocks)
        self._lengths += gained
        self._fragments.count(int(gained.sum()))
        if eventful:
            self._end((step.step_type == _LAST).nonzero()[0])
        self._latest = step

    def _outcomes(self, step: Step, blocks: list[Block]) -> Any:
        """How many steps each environment has added, in the unit of the fragment's length."""
        if self._sequential:
            return ~flags(blocks[0], "first")
        if self._fragments.by_agent_steps:
            return sum((flags(b, "present") & ~flags(b, "first")).sum(1) for b in blocks)
        return step.step_type != _FIRST

    def _record_share(self, name: str, share: _Share, block: Block, step: Step) -> None:
        fields: Any = (block.terminal, block.reward, block.discount, flags(block, "first"))
        observation, legal = block.observation, block.legal_actions
        if not self._sequential:
            observation, legal = map_leaves(_flat, observation), map_leaves(_flat, legal)
            fields = [field.ravel() for field in fields]
            if block.present is not None:
                share = share.only(block.present.ravel()[share.rows])
        _, rows, envs, agents = share
        if len(rows) < block.terminal.size:
            observation, legal = take(observation, rows), take(legal, rows)
            fields = [field[rows] for field in fields]
        terminal, reward, discount, first = fields
        self._fragments.tapes[name].sightings.append(
            Sightings(
                observation,
                legal,
                terminal,
                reward,
                discount,
                first,
                agents,
                self._episodes[envs],
                step.moves[envs],
                envs + self._next_step,
                None if step.state is None else take(step.state, envs),
            )
        )
        idle = np.count_nonzero(terminal)
        if idle < len(terminal):
            if idle:
                (acting,) = (~terminal).nonzero()
                share = share.only(acting)
                observation, legal = take(observation, acting), take(legal, acting)
            self._acting.setdefault(name, []).append((share, observation, legal))
