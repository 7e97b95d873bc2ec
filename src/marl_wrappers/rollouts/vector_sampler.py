"""Plays a vector environment with policies, and records it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.kernels import all_equal
from marl_wrappers.arrays.nests import map_leaves, take_rows, unstack
from marl_wrappers.core.infos import KeyWatch
from marl_wrappers.core.layout import Group, Layout
from marl_wrappers.core.rows import map_blocks
from marl_wrappers.core.stack import Stack
from marl_wrappers.core.step import FIRST, LAST, MID, Actions, ArrayStep, first_flags, present_flags
from marl_wrappers.rollouts.asking import AgentTimesteps, Answer
from marl_wrappers.rollouts.batch_size import BatchSize
from marl_wrappers.rollouts.episodes import Tally
from marl_wrappers.rollouts.recorder import Outcomes, Receipt, Recorder
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.sampler import Sampler

_NO_ENVS = np.zeros(0, np.int64)


class VectorSampler(Sampler):
    """If a step fails, or the user moves the vector, the open episodes end as truncated.

    Args:
        episodes_to_watch: An info key that so many episodes lack is an error, in place of a batch.
    """

    def __init__(
        self,
        env: Stack,
        size: BatchSize,
        roster: Roster,
        worker_index: int = 0,
        info_keys: Sequence[str] = (),
        episodes_to_watch: int = 1,
    ) -> None:
        super().__init__(size, roster, worker_index, info_keys)
        self._info_keys = info_keys
        self.key_watch = KeyWatch(info_keys)
        self._episodes_to_watch = episodes_to_watch
        self._env = env
        self._envs = np.arange(env.layout.num_envs or 0)
        self._reserve(len(self._envs))
        self._kinds = _blocks_by_kind(roster)
        self._next_episode = self._first_episode
        self._next_step = 0
        self._latest: ArrayStep | None = None
        """The step that is recorded and awaits its actions. None if the episodes cannot go on."""
        self._timesteps: list[AgentTimesteps] = []
        self._receipts: list[Receipt] = []
        self._takeover: _Takeover | None = None
        self._ended_envs = _NO_ENVS

    def advance(self) -> None:
        self._ended_envs = _NO_ENVS
        if self._recording:
            self._start_over()
        if self._recorder.may_be_full:
            self.key_watch.check(self._episodes_to_watch)
            self._cut()
            return
        step = self._env.awaiting()
        if step is None or step is not self._latest:
            self._begin(step)
        else:
            self._play(step)

    def ended_episodes(self) -> list[tuple[int, Tally]]:
        """The episodes that the latest call of `advance` has ended, each with its environment."""
        if not len(self._ended_envs):
            return []
        ended = take_rows(self._recorder.episodes.latest, self._ended_envs)
        return list(zip(self._ended_envs.tolist(), unstack(ended), strict=True))

    def _start_over(self) -> None:
        self._recorder = Recorder(self._size, self.roster, self._workers, self._info_keys)
        self._reserve(len(self._envs))
        self._latest = None
        self._recording = False

    def _begin(self, step: ArrayStep | None) -> None:
        """Starts episodes: at first, after a failure, or after the user moved the environment."""
        self._recording = True
        self._latest = self._takeover = None
        self._recorder.truncate()
        self._recording = False
        self._draw_line_ups(len(self._envs))
        status = self._env.status
        under_way = step is not None and not all_equal(step.step_type, FIRST)
        if step is None or (under_way and step is status.sampled):  # an evaluation left it there
            step = self._env.reset(status.reset_options)
        elif under_way:  # the user has set this position
            self._takeover = _Takeover(self._env.layout, step)
        infos = self._read_infos(step) if self._info_keys else None
        self._recording = True
        self._record(step, infos)
        self._recording = False

    def _play(self, latest: ArrayStep) -> None:
        if self.roster.fixed is None:
            self._draw_line_ups(int(np.count_nonzero(latest.has_type(LAST))))
        answers = self._ask(self._timesteps)
        actions = self._by_block(answers)
        status = self._env.status
        self._latest = None
        try:
            step = status.sampled = self._env.step(actions)
        except BaseException:
            status.sampled = status.latest  # so that it is not taken for a position of the user's
            raise
        infos = self._read_infos(step) if self._info_keys else None
        self._recording = True
        for receipt, answer in zip(self._receipts, answers, strict=True):
            self._recorder.act(receipt, answer)
            self._memories.keep(answer, self.roster.callers)
        self._record(step, infos)
        self._recording = False

    def _read_infos(self, step: ArrayStep) -> np.ndarray:
        values = self._env.info_values(self._info_keys)
        self.key_watch.note(values)
        if self.key_watch.unsure and (ended := int(np.count_nonzero(step.has_type(LAST)))):
            self.key_watch.note_ends(ended, self._env.info_keys())
        return values

    def _draw_line_ups(self, count: int) -> None:
        self._recorder.episodes.draw_line_ups(range(self._next_episode, self._next_episode + count))

    def _by_block(self, answers: list[Answer]) -> Actions:
        """Puts the actions where the blocks have their agents."""
        actions: Actions = [None] * len(self._env.layout.block_groups)
        for kind, answer in zip(self._kinds, answers, strict=True):
            for position, places in kind.blocks.items():
                actions[position] = take_rows(answer.actions, places)
        return actions

    def _record(self, played: ArrayStep, infos: np.ndarray | None) -> None:
        recorder = self._recorder
        step = played
        if self._takeover is not None:
            step = self._takeover.as_new(played)
            if self._takeover.over:
                self._takeover = None
        eventful = not all_equal(step.step_type, MID)
        started = step.has_type(FIRST).nonzero()[0] if eventful else _NO_ENVS
        if len(started):
            ids = range(self._next_episode, self._next_episode + len(started))
            self._next_episode = ids.stop
            recorder.episodes.start(started, ids)
        steps = self._envs + self._next_step
        self._next_step += len(steps)
        if step.state is not None:
            recorder.observe_states(steps, step.state)
        if infos is not None:
            recorder.episodes.latest.infos.note(infos, self._next_step)
        flat = [self._flattened(kind, step, steps, infos) for kind in self._kinds]
        self._timesteps = [timesteps for timesteps, _ in flat]
        self._receipts = [recorder.observe(timesteps, outcomes) for timesteps, outcomes in flat]
        # An agent's first turn is the outcome of no move, and no more is a reset.
        sequential = self._env.layout.sequential
        entered = np.count_nonzero(self._timesteps[0].first) if sequential else len(started)
        recorder.count(len(steps) - int(entered))
        if eventful and len(ended := played.has_type(LAST).nonzero()[0]):
            recorder.end(ended)
            self._ended_envs = ended
        self._latest = played

    def _flattened(
        self, kind: "_KindBlocks", step: ArrayStep, steps: np.ndarray, infos: np.ndarray | None
    ) -> tuple[AgentTimesteps, Outcomes]:
        """The blocks of one kind, with an entry for each timestep of an agent."""
        blocks = [step.blocks[position] for position in kind.blocks]
        block = blocks[0] if len(blocks) == 1 else map_blocks(_end_to_end, "", ..., *blocks)
        observation = block.observation
        legal_actions = block.legal_actions
        agents = step.agent
        if kind.agents is not None:
            observation = map_leaves(_flat, observation)
            legal_actions = map_leaves(_flat, legal_actions)
            agents = kind.agents
        envs = kind.envs
        slots = kind.first_slots + agents
        episodes = self._recorder.episodes.latest
        timesteps = AgentTimesteps(
            kind=kind.group,
            observation=observation,
            legal_actions=legal_actions,
            terminal=block.terminal.ravel(),
            first=first_flags(block).ravel(),
            env_index=envs,
            agent_index=agents,
            slots=slots,
            episode_id=episodes.ids[envs],
            t=step.moves[envs],
            policy=episodes.line_ups.take(slots),
            state=step.state,
        )
        outcomes = Outcomes(
            reward=block.reward.ravel(),
            raw_reward=block.raw_reward.ravel(),
            discount=block.discount.ravel(),
            step=steps[envs],
            infos=None if infos is None else _flat(infos).take(slots, 0),
        )
        return timesteps, outcomes


class _KindBlocks(NamedTuple):
    """Where a step has the agents of one kind. Their blocks are flattened and laid end to end.

    Attributes:
        blocks: By its position in `ArrayStep.blocks`, the entries of each block, in its shape.
        envs: The environment of each entry.
        first_slots: The slot of that environment's first agent.
        agents: The agent of each entry, or None if agents take turns.
    """

    group: Group
    blocks: dict[int, np.ndarray]
    envs: np.ndarray
    first_slots: np.ndarray
    agents: np.ndarray | None


def _blocks_by_kind(roster: Roster) -> list[_KindBlocks]:
    layout = roster.layout
    envs = np.arange(layout.num_envs or 0)
    num_agents = len(layout.agents)
    if layout.sequential:  # its agents are all of one kind, and share a block
        kind = next(iter(roster.kinds.values()))
        return [_KindBlocks(kind, {0: envs}, envs, envs * num_agents, agents=None)]
    positions: dict[Group, dict[int, np.ndarray]] = {}
    for position, name in enumerate(layout.groups):
        positions.setdefault(roster.kinds[name], {})[position] = layout.numbers[name]
    kinds = []
    for kind, members in positions.items():
        blocks = {}
        start = 0
        for position, numbers in members.items():
            blocks[position] = start + np.arange(len(envs) * len(numbers)).reshape(len(envs), -1)
            start += blocks[position].size
        entry_envs = np.concatenate([envs.repeat(len(numbers)) for numbers in members.values()])
        agents = np.concatenate([np.tile(numbers, len(envs)) for numbers in members.values()])
        kinds.append(_KindBlocks(kind, blocks, entry_envs, entry_envs * num_agents, agents))
    return kinds


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _end_to_end(*arrays: np.ndarray) -> np.ndarray:
    """One row of entries, so that the result has two leading axes like any parallel block."""
    return np.concatenate([_flat(array) for array in arrays])[None]


class _Takeover:
    """Plays on from a position that the user has set, as by `worker.env.restore`.

    It shows the rest of each episode that was under way as an episode of its own. There, time
    starts at 0, and each agent's first timestep is marked as first.

    Args:
        opening: The latest step of the vector when the worker takes over.
    """

    def __init__(self, layout: Layout, opening: ArrayStep) -> None:
        self._opening = opening
        self._under_way = ~opening.has_type(FIRST)
        self._unseen = {
            name: np.ones((len(self._under_way), len(group.agents)), bool)
            for name, group in layout.block_groups.items()
        }

    @property
    def over(self) -> bool:
        """Whether every environment has started another episode since."""
        return not self._under_way.any()

    def as_new(self, step: ArrayStep) -> ArrayStep:
        """Takes every step once, from the opening one on."""
        shown = step.copy()
        if step is self._opening:
            shown.step_type = np.full_like(step.step_type, int(FIRST))
        else:
            self._under_way &= ~step.has_type(FIRST)
        shown.moves = step.moves - np.where(self._under_way, self._opening.moves, 0)
        for block in shown.blocks:
            if step is self._opening:  # these rewards were paid before the new episodes began
                block.reward = block.raw_reward = np.zeros_like(block.reward)
            unseen = self._unseen[block.group]
            present = present_flags(block)
            block.first = first_flags(block) | (unseen[block.index] & present)
            unseen[block.index] &= ~present
        return shown
