"""Steps a vector environment with policies, and records it."""

import math
import warnings
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from marl_wrappers.core.kernels import all_equal, any_true
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.lifecycle import Lifecycle
from marl_wrappers.core.nests import map_leaves, put, take, take_rows
from marl_wrappers.core.rows import map_blocks, places_by_value
from marl_wrappers.core.step import FIRST, LAST, MID, Actions, ArrayStep, Block, first_flags
from marl_wrappers.core.types import Nest, Shape
from marl_wrappers.rollouts.fragments import Fragments
from marl_wrappers.rollouts.memories import Memories, NewMemory
from marl_wrappers.rollouts.pairing import AgentTimesteps
from marl_wrappers.rollouts.policies import Decisions
from marl_wrappers.rollouts.policy import PolicyContext
from marl_wrappers.rollouts.roster import Roster, kinds_of

_fields = attrgetter("observation", "legal_actions", "terminal", "reward", "raw_reward", "discount")


class _Kind(NamedTuple):
    """The blocks of a step that have equal spaces, flattened and laid end to end.

    Attributes:
        blocks: Each one's place in the step, and its leading shape.
        envs: The environment of each entry.
        agents: The agent of each entry, or None if agents take turns.
        filler: The action of one that does not act.
        policy: The only one that plays here, if there is such a one.
    """

    number: int
    blocks: dict[int, Shape]
    envs: np.ndarray
    agents: np.ndarray | None
    filler: Nest
    policy: int | None


class _Question(NamedTuple):
    """What one policy must answer: some `rows` of `timesteps`, or all if None.

    `places` has each timestep's place in its kind, or is None if no entry is left out.
    """

    policy: int
    kind: _Kind
    timesteps: AgentTimesteps
    envs: np.ndarray
    places: np.ndarray | None
    rows: np.ndarray | None


def _kinds(layout: Layout, fixed: np.ndarray | None) -> list[_Kind]:
    rows = np.arange(layout.num_envs or 0)
    positions = {name: position for position, name in enumerate(layout.block_groups)}
    kinds: list[_Kind] = []
    for names in [list(positions)] if layout.sequential else kinds_of(layout):
        blocks = {positions[name]: layout.leading_shape(name) for name in names}
        envs = np.concatenate([rows.repeat(math.prod(shape[1:])) for shape in blocks.values()])
        agents = None
        if not layout.sequential:
            agents = np.concatenate([np.tile(layout.numbers[name], len(rows)) for name in names])
        seated = fixed if fixed is None or agents is None else fixed[agents]
        only = int(seated[0]) if seated is not None and (seated == seated[0]).all() else None
        filler = layout.block_groups[names[0]].checker.filler
        kinds.append(_Kind(len(kinds), blocks, envs, agents, filler, only))
    return kinds


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])


def _end_to_end(*arrays: np.ndarray) -> np.ndarray:
    """One row of entries, so that the result has two leading axes like any parallel block."""
    return np.concatenate([_flat(array) for array in arrays])[None]


class VectorSampler:
    def __init__(
        self, env: Lifecycle, roster: Roster, fragments: Fragments, first_episode: int
    ) -> None:
        layout = env.layout
        self._env = env
        self._roster = roster
        self._fragments = fragments
        self._sequential = layout.sequential
        self._envs = np.arange(layout.num_envs or 0)
        self._kinds = _kinds(layout, roster.fixed)
        self._memories = Memories(len(layout.agents), len(self._envs))
        self._next_episode = first_episode
        self._next_step = 0
        """Moves on only once a step is recorded for all policies."""
        self._interrupted = False
        self._episodes = np.full_like(self._envs, -1)
        self._lengths = np.zeros_like(self._envs)
        self._line_ups = np.zeros((len(self._envs), len(layout.agents)), np.int64)
        if roster.fixed is not None:
            self._line_ups[:] = roster.fixed
        self._coming_line_ups: dict[int, np.ndarray] = {}
        self._latest: ArrayStep | None = None
        self._questions: list[_Question] = []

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
        if self._roster.fixed is None:
            self._draw_line_ups(int(step.has_type(LAST).sum()))
        answers = [self._decide(question) for question in self._questions]
        actions = self._spread([decisions for decisions, _ in answers])
        self._latest = None  # if anything raises from here on, the episodes cannot go on
        for question, (decisions, memory) in zip(self._questions, answers, strict=True):
            if self._roster.recorded[question.policy]:
                self._fragments.pairing(question.policy).decisions.append(decisions)
            self._memories.keep(memory)
        self._record(self._env.step(actions))

    def _begin(self, step: ArrayStep | None) -> None:
        """Starts episodes: at first, after a failure, or after the user moved the environment."""
        self._latest = None
        if self._interrupted:
            self._interrupted = False
            warnings.warn(
                "The last sample() was interrupted during a step, which is dropped. Its episodes "
                "end as truncated, and new ones begin.",
                stacklevel=6,
            )
        self._fragments.truncate(before_step=self._next_step)
        self._end(self._envs)
        if self._roster.fixed is None:
            self._draw_line_ups(len(self._envs))
        if step is None or not all_equal(step.step_type, FIRST):
            step = self._env.reset(self._env.status.options)
        self._record(step)

    def _draw_line_ups(self, count: int) -> None:
        """Before the step that starts the episodes, so that a matchmaker's error loses nothing."""
        for episode in range(self._next_episode, self._next_episode + count):
            if episode not in self._coming_line_ups:
                self._coming_line_ups[episode] = self._roster.line_up(episode)

    def _start(self, envs: np.ndarray) -> None:
        first = self._next_episode
        self._next_episode += len(envs)  # before all else, so that no id is ever given twice
        self._episodes[envs] = np.arange(first, self._next_episode)
        if self._roster.fixed is None:
            coming = self._coming_line_ups
            self._line_ups[envs] = [coming.pop(each) for each in range(first, self._next_episode)]

    def _end(self, envs: np.ndarray) -> None:
        line_ups = self._line_ups.take(envs, 0)
        self._fragments.end(self._episodes[envs], line_ups, int(self._lengths[envs].sum()))
        self._lengths[envs] = 0

    def _decide(self, question: _Question) -> tuple[Decisions, NewMemory | None]:
        policy, _, timesteps, envs, _, rows = question
        caller = self._roster.callers[policy]
        observation = timesteps.observation
        legal = timesteps.legal_actions
        agents = timesteps.agent_index
        if rows is not None:
            observation = take_rows(observation, rows)
            legal = take_rows(legal, rows)
            agents = agents[rows]
        memory = None
        if caller.takes_context:
            rows = np.arange(len(envs)) if rows is None else rows
            context = PolicyContext(
                envs[rows],
                timesteps.agent_index[rows],
                timesteps.episode_id[rows],
                timesteps.t[rows],
                timesteps.first[rows],
                None if timesteps.state is None else take_rows(timesteps.state, rows),
                None,
            )
            decisions, memory = self._memories.ask(caller, observation, legal, context)
        else:
            decisions, _ = caller(observation, legal, agents)
        if self._roster.recorded[policy]:
            self._fragments.pairing(policy).admit(decisions.columns)
        return decisions, memory

    def _spread(self, decided: Sequence[Decisions]) -> Actions:
        """Puts each policy's actions where the blocks have its agents."""
        by_kind: list[Nest] = [None] * len(self._kinds)
        for question, decisions in zip(self._questions, decided, strict=True):
            _, kind, _, _, places, rows = question
            if rows is not None:
                places = rows if places is None else places[rows]
            if places is None:
                by_kind[kind.number] = decisions.action
                continue
            if by_kind[kind.number] is None:
                by_kind[kind.number] = _idle(kind)
            put(by_kind[kind.number], places, decisions.action)
        actions: Actions = [None] * len(self._env.layout.block_groups)
        for kind, chosen in zip(self._kinds, by_kind, strict=True):
            values = _idle(kind) if chosen is None else chosen
            start = 0
            for position, shape in kind.blocks.items():
                own = take(values, slice(start, start := start + math.prod(shape)))
                actions[position] = map_leaves(
                    lambda leaf, shape=shape: leaf.reshape(shape + leaf.shape[1:]), own
                )
        return actions

    def _record(self, step: ArrayStep) -> None:
        eventful = not all_equal(step.step_type, MID)
        if eventful and len(started := step.has_type(FIRST).nonzero()[0]):
            self._start(started)
        self._questions = []
        recorded = [self._record_kind(kind, step) for kind in self._kinds]
        if len(recorded) > 1:  # in the order of the policies, which may draw from one generator
            self._questions.sort(key=attrgetter("policy"))
        self._next_step += len(self._envs)
        if self._fragments.by_agent_steps:
            gained = np.sum(recorded, 0)
        else:
            gained = ~(first_flags(step.blocks[0]) if self._sequential else step.has_type(FIRST))
        self._lengths += gained
        self._fragments.count(int(gained.sum()))
        if eventful and len(ended := step.has_type(LAST).nonzero()[0]):
            self._end(ended)
        self._latest = step

    def _record_kind(self, kind: _Kind, step: ArrayStep) -> Nest:
        """Returns the rows that each environment has added, if the fragment counts those."""
        block = _joined([step.blocks[position] for position in kind.blocks])
        fields = [*_fields(block), first_flags(block)]
        envs = kind.envs
        agents = step.agent
        places = None
        if kind.agents is not None:
            agents = kind.agents
            fields = [map_leaves(_flat, field) for field in fields]
            if block.present is not None:
                places = np.flatnonzero(block.present)
                envs, agents, *fields = (take_rows(x, places) for x in (envs, agents, *fields))
                if not len(places):
                    return np.zeros_like(self._envs)
        observation, legal, terminal, reward, raw_reward, discount, first = fields
        timesteps = AgentTimesteps(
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
            None if step.state is None else take_rows(step.state, envs),
        )
        policy = self._line_ups[envs, agents] if kind.policy is None else kind.policy
        self._fragments.record(kind.number, policy, timesteps, raw_reward)
        for number, rows in _acting(policy, terminal):
            self._questions.append(_Question(number, kind, timesteps, envs, places, rows))
        if not self._fragments.by_agent_steps:
            return None
        return np.bincount(envs[~first & self._roster.recorded[policy]], minlength=len(self._envs))


def _joined(blocks: list[Block]) -> Block:
    return blocks[0] if len(blocks) == 1 else map_blocks(_end_to_end, "", ..., *blocks)


def _idle(kind: _Kind) -> Nest:
    return map_leaves(lambda leaf: np.full((len(kind.envs), *leaf.shape), leaf), kind.filler)


def _acting(
    policy: int | np.ndarray, terminal: np.ndarray
) -> Sequence[tuple[int, np.ndarray | None]]:
    """Each policy that must act, with its rows, or with None if it has all."""
    if not any_true(terminal):
        return [(policy, None)] if isinstance(policy, int) else places_by_value(policy)
    (acting,) = (~terminal).nonzero()
    if isinstance(policy, int):
        return [(policy, acting)] if len(acting) else []
    return [(number, acting[places]) for number, places in places_by_value(policy[acting])]
