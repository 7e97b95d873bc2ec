"""Records timesteps and actions, pairs each action with its outcome, and cuts batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.kernels import any_true
from marl_wrappers.arrays.nests import Nest, take, zeros
from marl_wrappers.arrays.spaces import spec_of
from marl_wrappers.batches.columns import COLUMNS, Columns, form_of
from marl_wrappers.batches.episode_ids import Workers
from marl_wrappers.batches.sample_batch import SampleBatch, batch_from
from marl_wrappers.batches.storage import BatchParts
from marl_wrappers.core.infos import PREFIX
from marl_wrappers.core.layout import Group
from marl_wrappers.rollouts.asking import AgentTimesteps, Answer, slices_by_policy
from marl_wrappers.rollouts.attached import AttachedColumns
from marl_wrappers.rollouts.batch_size import BatchSize
from marl_wrappers.rollouts.episodes import Episodes
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.table import Table, lengthened

_NONE = -1
_NO_PLACES = np.zeros(0, np.int64)


class Outcomes(NamedTuple):
    """The part of some timesteps that no policy sees.

    Attributes:
        step: Numbers the environment step whose outcome each shows. Later ones have higher numbers.
        infos: The values under the `info_keys`, as `[timesteps, keys]`. None if there are no keys.
    """

    reward: np.ndarray
    raw_reward: np.ndarray
    discount: np.ndarray
    step: np.ndarray
    infos: np.ndarray | None = None


class Receipt(NamedTuple):
    """What `observe` gives, and `act` needs to find the same timesteps.

    Attributes:
        stored: True for those that may become part of a row. None if all may.
    """

    numbers: np.ndarray
    stored: np.ndarray | None


class _Facts(NamedTuple):
    """The small values of timesteps, which have one form for all kinds of agent."""

    previous: np.ndarray
    terminal: np.ndarray
    first: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    step: np.ndarray
    env_index: np.ndarray
    agent_index: np.ndarray
    episode_id: np.ndarray
    t: np.ndarray
    policy: np.ndarray
    infos: Nest


class Recorder:
    """Serves vectors and outside simulators alike. What does not fit a batch opens the next one.

    Every timestep gets a running number, under which tables hold its parts. It keeps these true:

    - A timestep's `previous` is the number of the one whose action it answers. So the pair is one
      row. Once a batch has that row, or if there is none, `previous` is `_NONE`.
    - For each agent in each environment, `_awaited` is the number of its latest timestep, or
      `_NONE` if the agent is not in play.
    - `_available` is at least the length of the batch that could be cut now. It grows as steps or
      rows come in, or with whole episodes as those end, and each `cut` makes it exact again.

    The timesteps of a policy that gives no rows still count as steps. Only their facts are kept.

    Args:
        workers: Tells the worker apart from others, when batches are joined.
    """

    def __init__(
        self, size: BatchSize, roster: Roster, workers: Workers, info_keys: Sequence[str]
    ) -> None:
        self._size = size
        self._roster = roster
        self._workers = workers
        self.episodes = Episodes(roster, info_keys)
        self._info_columns = [PREFIX + key for key in info_keys]
        self._next_number = 0
        self._awaited = np.zeros((0, len(roster.layout.agents)), np.int64)
        self._available = 0
        self._counted = _NONE
        """The latest step that a batch has counted. Further rows of it add no environment step."""
        dtypes = {"terminal": bool, "first": bool, "reward": np.float32, "discount": np.float32}
        empty = _Facts(*(np.zeros(0, dtypes.get(field, np.int64)) for field in _Facts._fields))
        infos = np.zeros((0, len(info_keys)), np.float32) if info_keys else None
        self._facts = Table(empty._replace(infos=infos))
        self._seen: dict[Group, Table] = {}
        """By kind, the observations and masks."""
        self._actions: dict[Group, Table] = {}
        for kind in set(roster.kinds.values()):
            self._seen[kind] = Table(zeros((kind.observation_spec, kind.legal_spec), (0,)))
            self._actions[kind] = Table(zeros(kind.action_spec, (0,)))
        self._attached: dict[int, AttachedColumns] = {}
        space = roster.layout.state_space
        self._states = None if space is None else Table(zeros(spec_of(space), (0,)))
        """All agents share a state, so it is held once, under the number of its step."""

    @property
    def may_be_full(self) -> bool:
        return self._available >= self._size.length

    def reserve(self, num_envs: int) -> None:
        """Makes room for at least this many environments."""
        self.episodes.reserve(num_envs)
        self._awaited = lengthened(self._awaited, num_envs, _NONE)

    def resize(self, size: BatchSize) -> None:
        """Takes another length. All else about the size must stay the same."""
        self._size = size

    def count(self, env_steps: int) -> None:
        """Notes steps whose outcomes are being recorded. Too high a count only costs time."""
        if not (self._size.whole_episodes or self._size.by_agent_steps):
            self._available += env_steps

    def observe_states(self, steps: np.ndarray, states: Nest) -> None:
        """Takes each environment's state. It is kept if the episode has a recorded policy."""
        assert self._states is not None
        wanted = None
        if self._roster.record is not None:
            wanted = self._roster.recorded[self.episodes.latest.line_ups].any(1)
        self._states.add(steps, states, wanted)

    def observe(
        self, timesteps: AgentTimesteps, outcomes: Outcomes, wanted: np.ndarray | None = None
    ) -> Receipt:
        """Records timesteps, of which each agent of an environment has at most one.

        Args:
            wanted: False where a timestep belongs to an episode that no batch may show.
        """
        slots = timesteps.slots
        numbers = np.arange(self._next_number, self._next_number + len(slots))
        self._next_number += len(slots)
        previous = self._awaited.take(slots)
        self._awaited.put(slots, numbers)
        idle = timesteps.terminal if wanted is None else timesteps.terminal | ~wanted
        real = None
        if any_true(idle):
            self._awaited.put(slots[idle], _NONE)
            real = ~idle | (previous != _NONE)  # padding is neither answered nor an outcome
        facts = _Facts(
            previous=previous,
            terminal=timesteps.terminal,
            first=timesteps.first,
            reward=outcomes.reward,
            discount=outcomes.discount,
            step=outcomes.step,
            env_index=timesteps.env_index,
            agent_index=timesteps.agent_index,
            episode_id=timesteps.episode_id,
            t=timesteps.t,
            policy=timesteps.policy,
            infos=outcomes.infos,
        )
        self._facts.add(numbers, facts, real)
        stored = real
        if self._roster.record is not None:
            recorded = self._roster.recorded[timesteps.policy]
            stored = recorded if real is None else recorded & real
        seen = timesteps.observation, timesteps.legal_actions
        self._seen[timesteps.kind].add(numbers, seen, stored)
        episodes = self.episodes.latest
        episodes.returns.put(slots, episodes.returns.take(slots) + outcomes.raw_reward)
        episodes.wrapped_returns.put(slots, episodes.wrapped_returns.take(slots) + outcomes.reward)
        episodes.lengths[timesteps.env_index] = timesteps.t
        if self._size.by_agent_steps:
            self._count_rows(facts)
        return Receipt(numbers, stored)

    def admit(self, answer: Answer) -> None:
        """Refuses the policies' columns if they cannot share a batch with those recorded."""
        for policy, _, columns, _ in answer.replies:
            if columns is None or not self._roster.recorded[policy]:
                continue
            held = self._attached.get(policy)
            if held is not None and held.form == form_of(columns):
                continue
            name = self._roster.callers[policy].name
            new = AttachedColumns(name, columns, [*COLUMNS, *self._info_columns])
            if held is not None and self._awaits_a_batch(held):
                raise ValueError(
                    f"Policy {name!r} attached columns with the shapes {new.form}, but actions "
                    f"that still await their batch have {held.form}. Attach the same columns "
                    "every time."
                )
            self._attached[policy] = new

    def act(self, receipt: Receipt, answer: Answer) -> None:
        """Records the actions that answer some timesteps. Call `admit` first."""
        numbers, stored = receipt
        self._actions[answer.timesteps.kind].add(numbers, answer.actions, stored)
        for policy, places, columns, _ in answer.replies:
            if columns is not None and policy in self._attached:
                only = None if stored is None else stored[places]
                self._attached[policy].add(numbers[places], columns, only)

    def end(self, envs: np.ndarray) -> None:
        """Notes that the episodes in these environments have had their last timestep."""
        ended = self.episodes.end(envs)
        self._awaited[envs] = _NONE
        if self._size.whole_episodes:
            lengths = ended.rows if self._size.by_agent_steps else ended.lengths
            self._available += int(lengths.sum())

    def truncate(self) -> None:
        """Ends every episode that is under way, and every life at its latest timestep."""
        _, facts = self._facts.read()
        facts.terminal[self._facts.places(self._awaited[self._awaited != _NONE])] = True
        self.end(np.flatnonzero(self.episodes.under_way))

    def cut(self, short: bool = False) -> SampleBatch | None:
        """The next batch, or None if it is not full after all. With `short`, any row will do."""
        roster = self._roster
        facts: _Facts = self._facts.read()[1]
        undelivered = facts.previous != _NONE
        due = undelivered
        if self._size.whole_episodes:
            open_ids = np.where(self.episodes.under_way, self.episodes.latest.ids, _NONE)
            due = undelivered & (facts.episode_id != open_ids.take(facts.env_index))
        choice = _choose(self._size, roster.recorded, facts, np.flatnonzero(due), self._counted)
        self._available = choice.length
        if not len(choice.taken) or (choice.length < self._size.length and not short):
            return None
        chosen = choice.taken
        columns = self._columns_by_policy(chosen, facts)
        finished = self.episodes.report(held_back=facts.episode_id[choice.left])
        facts.previous[chosen] = _NONE
        if self._size.whole_episodes:
            self._available = 0
        else:
            self._available = max(choice.length - self._size.length, 0)
            self._counted = max(self._counted, facts.step[chosen].max())
        # Not every time, or a small batch would pay for moving all the episodes that are open.
        if 2 * (np.count_nonzero(undelivered) - len(chosen)) < len(undelivered):
            self._forget_delivered()
        parts = BatchParts(columns, choice.env_steps, roster.description(), finished, metadata={})
        return batch_from(parts, workers=self._workers)

    def _count_rows(self, facts: _Facts) -> None:
        is_row = (facts.previous != _NONE) & self._roster.recorded[facts.policy]
        if self._size.whole_episodes:
            rows = self.episodes.latest.rows
            rows += np.bincount(facts.env_index[is_row], minlength=len(rows))
        else:
            self._available += int(np.count_nonzero(is_row))

    def _by_policy(self, places: np.ndarray, facts: _Facts) -> dict[int, np.ndarray]:
        if len(self._roster.callers) == 1:
            return {0: places}
        order, parts = slices_by_policy(facts.policy[places], len(self._roster.callers))
        return {policy: places[order[part]] for policy, part in parts.items()}

    def _columns_by_policy(self, outcomes: np.ndarray, facts: _Facts) -> dict[str, Columns]:
        """Makes the rows of a kind at once, since a league may have many small policies."""
        callers = self._roster.callers
        by_policy = self._by_policy(outcomes, facts)
        recorded = np.flatnonzero(self._roster.recorded).tolist()
        by_kind: dict[Group, dict[int, np.ndarray]] = {}
        for policy in recorded:
            places = by_policy.get(policy, _NO_PLACES)
            by_kind.setdefault(callers[policy].group, {})[policy] = places
        columns = {}
        for kind, shares in by_kind.items():
            rows = self._rows(kind, np.concatenate(list(shares.values())))
            start = 0
            for policy, places in shares.items():
                own = slice(start, start + len(places))
                start = own.stop
                columns[policy] = {name: take(column, own) for name, column in rows.items()}
                if policy in self._attached:
                    columns[policy] |= self._attached[policy].for_rows(facts.previous[places])
        return {callers[policy].name: columns[policy] for policy in recorded}

    def _rows(self, kind: Group, after: np.ndarray) -> Columns:
        """The rows whose outcomes have these places among the facts."""
        numbers, facts = self._facts.read()
        acted = facts.previous[after]
        before = self._facts.places(acted)
        seen = self._seen[kind].get(np.concatenate([acted, numbers[after]]))
        observation, legal_actions = take(seen, slice(len(acted)))
        next_observation, next_legal_actions = take(seen, slice(len(acted), None))
        reward_before_acting = np.where(facts.first[before], facts.reward[before], 0)
        rows = {
            "observation": observation,
            "legal_actions": legal_actions,
            "action": self._actions[kind].get(acted),
            "reward": facts.reward[after] + reward_before_acting,
            "discount": facts.discount[after],
            "terminal": facts.terminal[after],
            "next_observation": next_observation,
            "next_legal_actions": next_legal_actions,
            "agent_index": facts.agent_index[before],
            "episode_id": facts.episode_id[before],
            "t": facts.t[before],
            "next_t": facts.t[after],
        }
        if self._states is not None:
            rows["state"] = self._states.get(facts.step[before])
            rows["next_state"] = self._states.get(facts.step[after])
        for column, name in enumerate(self._info_columns):
            rows[name] = facts.infos[after, column]
        return rows

    def _needed(self) -> np.ndarray:
        """The places of the timesteps that a row to come will need."""
        facts: _Facts = self._facts.read()[1]
        needed = facts.previous != _NONE
        awaited = self._awaited[self._awaited != _NONE]
        needed[self._facts.places(np.append(facts.previous[needed], awaited))] = True
        return np.flatnonzero(needed)

    def _awaits_a_batch(self, table: Table) -> bool:
        found, _ = table.find(self._facts.read()[0][self._needed()])
        return bool(found.any())

    def _forget_delivered(self) -> None:
        numbers, facts = self._facts.read()
        places = self._needed()
        by_policy = self._by_policy(places, facts)
        for policy, table in self._attached.items():
            table.keep(numbers[by_policy.get(policy, _NO_PLACES)])
        if self._states is not None:
            self._states.keep(np.unique(facts.step[places]))
        needed = numbers[places]
        for each in (*self._seen.values(), *self._actions.values(), self._facts):
            each.keep(needed)


class _Choice(NamedTuple):
    """How the outcomes that are due divide. The arrays hold places among the facts.

    Attributes:
        taken: Those that make the next batch, in the order in which they were recorded.
        left: Those that open the batch after it.
        length: That of both together, in the unit of the batch's size.
        env_steps: The environment steps of those that are taken.
    """

    taken: np.ndarray
    left: np.ndarray
    length: int
    env_steps: int


def _choose(
    size: BatchSize, recorded: np.ndarray, facts: _Facts, due: np.ndarray, counted: int
) -> _Choice:
    """Takes the outcomes of the earliest steps. Steps up to `counted` were in an earlier batch."""
    if size.by_agent_steps:  # which may divide a step. Its recorded rows come first, by policy
        policy = facts.policy[due]
        due = due[np.lexsort([policy, ~recorded[policy], facts.step[due]])]
    else:
        due = due[facts.step[due].argsort(kind="stable")]
    step_starts = np.flatnonzero(np.diff(np.maximum(facts.step[due], counted), prepend=counted))
    # Where each unit of the length begins: a recorded row, or a step.
    units = np.flatnonzero(recorded[facts.policy[due]]) if size.by_agent_steps else step_starts
    all_fit = size.whole_episodes or len(units) <= size.length
    stop = len(due) if all_fit else units[size.length]
    return _Choice(
        taken=np.sort(due[:stop], kind="stable"),
        left=due[stop:],
        length=len(units),
        env_steps=int(step_starts.searchsorted(stop)),
    )
