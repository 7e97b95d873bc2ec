"""Steps a vector environment with policies, and records it."""

import functools
import itertools
import math
import warnings
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.kernels import all_equal, any_true
from marl_wrappers.arrays.nests import Nest, Shape, map_leaves, put, take, take_rows
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.rows import map_blocks
from marl_wrappers.core.stack import Stack
from marl_wrappers.core.step import FIRST, LAST, MID, Actions, ArrayStep, first_flags
from marl_wrappers.rollouts.fragments import Fragments
from marl_wrappers.rollouts.memories import Memories
from marl_wrappers.rollouts.pairing import AgentTimesteps, RowPairing, narrowed
from marl_wrappers.rollouts.policies import Decisions
from marl_wrappers.rollouts.roster import Roster, kinds_of
from marl_wrappers.rollouts.sheet import Sheet
from marl_wrappers.rollouts.takeover import Takeover

_ToRecord = list[tuple[RowPairing, Decisions]]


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
    """The timesteps of one kind that need an action.

    Attributes:
        envs: The environment of each of `timesteps`.
        rows: Those that act, sorted by policy, or None if all do and one policy has them.
        places: Where those are in the kind, or None if they fill it in order.
        shares: Each policy's slice of `rows`.
    """

    kind: _Kind
    timesteps: AgentTimesteps
    envs: np.ndarray
    rows: np.ndarray | None
    places: np.ndarray | None
    shares: dict[int, slice]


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
        self, env: Stack, roster: Roster, fragments: Fragments, first_episode: int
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
        self._takeover: Takeover | None = None

    def advance(self) -> bool:
        """Takes one step. Returns whether more can follow, as they always can here."""
        try:
            self._step()
        except KeyboardInterrupt:
            self._interrupted = self._latest is None and self._next_step > 0
            raise
        return True

    def forget_memories(self, policies: list[int]) -> None:
        self._memories.forget(np.flatnonzero(np.isin(self._line_ups, policies)))

    def ended_in(self, rows: np.ndarray) -> list[int]:
        """The ids of the episodes that the latest step has ended, where `rows` is True."""
        assert self._latest is not None
        return self._episodes[rows & self._latest.has_type(LAST)].tolist()  # type: ignore[no-any-return]

    def _step(self) -> None:
        step = self._env.awaiting()
        if step is None or step is not self._latest:
            self._begin(step)
            return
        if self._roster.fixed is None:
            self._draw_line_ups(int(np.count_nonzero(step.has_type(LAST))))
        sheets = list(map(self._sheet, self._questions))
        decided, to_record = self._decide(sheets)
        actions = self._spread(sheets, decided)
        status = self._env.status
        try:
            self._latest = None  # if anything raises from here on, the episodes cannot go on
            for pairing, decisions in to_record:
                pairing.decisions.append(decisions)
            for sheet in sheets:
                sheet.keep_memories()
            self._record(self._env.step(actions))
        finally:
            status.sampled = status.latest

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
        self._takeover = None
        status = self._env.status
        if step is None or not all_equal(step.step_type, FIRST):
            if step is None or step is status.sampled:  # left by a failure or an evaluation
                step = self._env.reset(status.options)
            else:
                self._takeover = Takeover(self._env.layout, step)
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

    def _sheet(self, question: _Question) -> Sheet:
        _, timesteps, envs, rows, _, _ = question
        context = None
        if self._roster.takes_context:
            context = timesteps.context(envs, np.arange(len(envs)) if rows is None else rows)
        observation = timesteps.observation
        legal = timesteps.legal_actions
        agents = timesteps.agent_index
        if rows is None:
            return Sheet(map_leaves(np.array, observation), legal, agents, context, self._memories)
        observation = take_rows(observation, rows)
        return Sheet(observation, take_rows(legal, rows), agents[rows], context, self._memories)

    def _decide(self, sheets: list[Sheet]) -> tuple[dict[int, Decisions], _ToRecord]:
        """Each policy's decisions, and those that its pairing has admitted."""
        turns = [
            (policy, sheet, rows if len(question.shares) > 1 else None)
            for question, sheet in zip(self._questions, sheets, strict=True)
            for policy, rows in question.shares.items()
        ]
        turns.sort(key=itemgetter(0))  # since several policies may draw from one generator
        decided = {}
        to_record = []
        for policy, sheet, rows in turns:
            caller = self._roster.callers[policy]
            decided[policy] = sheet.ask_alone(caller) if rows is None else sheet.ask(caller, rows)
            if self._roster.recorded[policy]:
                pairing = self._fragments.pairing(policy)
                pairing.admit(decided[policy].columns)
                to_record.append((pairing, decided[policy]))
        return decided, to_record

    def _spread(self, sheets: list[Sheet], decided: dict[int, Decisions]) -> Actions:
        """Puts the actions where the blocks have their agents."""
        actions: Actions = [None] * len(self._env.layout.block_groups)
        for question, sheet in zip(self._questions, sheets, strict=True):
            kind, _, _, _, places, shares = question
            values = sheet.actions() if len(shares) > 1 else decided[next(iter(shares))].action
            if places is not None:
                put(everyone := _idle(kind), places, values)
                values = everyone
            _divide(kind, values, actions)
        if len(sheets) < len(self._kinds):
            for kind in self._kinds:
                if actions[next(iter(kind.blocks))] is None:
                    _divide(kind, _idle(kind), actions)
        return actions

    def _record(self, played: ArrayStep) -> None:
        step = played
        if self._takeover is not None:
            step = self._takeover.as_new(played)
            if self._takeover.over:
                self._takeover = None
        eventful = not all_equal(step.step_type, MID)
        if eventful and len(started := step.has_type(FIRST).nonzero()[0]):
            self._start(started)
        self._questions = []
        recorded = [self._record_kind(kind, step) for kind in self._kinds]
        self._next_step += len(self._envs)
        if self._fragments.by_agent_steps:
            gained = functools.reduce(np.add, recorded)
            total = gained.sum()
        else:
            gained = ~(first_flags(step.blocks[0]) if self._sequential else step.has_type(FIRST))
            total = np.count_nonzero(gained)
        self._lengths += gained
        self._fragments.count(int(total))
        if eventful and len(ended := played.has_type(LAST).nonzero()[0]):
            self._end(ended)
        self._latest = played

    def _record_kind(self, kind: _Kind, step: ArrayStep) -> Nest:
        """Returns the rows that each environment has added, if the fragment counts those."""
        blocks = [step.blocks[position] for position in kind.blocks]
        block = blocks[0] if len(blocks) == 1 else map_blocks(_end_to_end, "", ..., *blocks)
        observation = block.observation
        legal = block.legal_actions
        agents = step.agent
        if kind.agents is not None:
            observation = map_leaves(_flat, observation)
            legal = map_leaves(_flat, legal)
            agents = kind.agents
        envs = kind.envs
        timesteps = AgentTimesteps(
            observation,
            legal,
            block.terminal.ravel(),
            block.reward.ravel(),
            block.discount.ravel(),
            first_flags(block).ravel(),
            agents,
            self._episodes[envs],
            step.moves[envs],
            envs + self._next_step,
            None if step.state is None else take_rows(step.state, envs),
        )
        raw_reward = block.raw_reward.ravel()
        places = None
        if kind.agents is not None and block.present is not None:
            places = np.flatnonzero(block.present)
            if not len(places):
                return np.zeros_like(self._envs)
            timesteps = timesteps.only(places)
            envs = envs[places]
            raw_reward = raw_reward[places]
        policy = self._line_ups[envs, timesteps.agent_index] if kind.policy is None else kind.policy
        self._fragments.record(kind.number, policy, timesteps, raw_reward)
        rows, shares = _acting(policy, timesteps.terminal)
        if shares:
            if rows is not None:
                places = rows if places is None else places[rows]
            self._questions.append(_Question(kind, timesteps, envs, rows, places, shares))
        if not self._fragments.by_agent_steps:
            return None
        counted = ~timesteps.first & self._roster.recorded[policy]
        return np.bincount(envs[counted], minlength=len(self._envs))


def _idle(kind: _Kind) -> Nest:
    return map_leaves(lambda leaf: np.full((len(kind.envs), *leaf.shape), leaf), kind.filler)


def _divide(kind: _Kind, values: Nest, actions: Actions) -> None:
    """Gives each block of a kind its part of the values."""
    if kind.agents is None:  # in turns, the only block is flat already
        actions[0] = values
        return
    start = 0
    for position, shape in kind.blocks.items():
        stop = start + math.prod(shape)
        own = values if len(kind.blocks) == 1 else take(values, slice(start, stop))
        actions[position] = map_leaves(lambda x, shape=shape: x.reshape(shape + x.shape[1:]), own)
        start = stop


def _acting(
    policy: int | np.ndarray, terminal: np.ndarray
) -> tuple[np.ndarray | None, dict[int, slice]]:
    """The `rows` and `shares` of a question."""
    acting = (~terminal).nonzero()[0] if any_true(terminal) else None
    if isinstance(policy, int):
        return acting, {policy: slice(None)} if acting is None or len(acting) else {}
    if acting is not None:
        policy = policy[acting]
    order = narrowed(policy).argsort(kind="stable")
    ordered = policy[order]
    stops = [*((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(order)]
    shares = {ordered.item(a): slice(a, b) for a, b in itertools.pairwise([0, *stops]) if a < b}
    return order if acting is None else acting[order], shares
