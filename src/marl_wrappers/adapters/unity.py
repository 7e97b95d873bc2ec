"""An ML-Agents `BaseEnv`, taken by its shape. Each batch of decisions becomes a run of turns."""

from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.adapters.refusals import refuse_options
from marl_wrappers.arrays.errors import BackendError, WarnOnce, suggest, whole_number
from marl_wrappers.arrays.nests import Nest
from marl_wrappers.arrays.sizes import check_size
from marl_wrappers.arrays.spaces import Space
from marl_wrappers.core.types import Agent, ResetOptions
from marl_wrappers.stepping.adapter import Exit, SequentialAdapter, Turn

_PATIENCE = 1000
"""How many Unity steps to wait for a behaviour to appear, or for any agent to want a decision."""
_SLOT_BYTES = 1200
"""About what a slot's name, seat and books take, in Python objects."""


class _BehaviorSlots:
    """One behaviour's spaces, and which of Unity's ids holds each of its slots."""

    def __init__(self, name: str, spec: Any, size: int) -> None:
        self.name = name
        self.agents = [f"{name}_{slot}" for slot in range(size)]
        sensors = [spaces.Box(-np.inf, np.inf, tuple(s.shape)) for s in spec.observation_specs]
        self.observation_space = sensors[0] if len(sensors) == 1 else spaces.Tuple(sensors)
        self._continuous_size = int(spec.action_spec.continuous_size)
        self._branches = list(spec.action_spec.discrete_branches)
        self._hybrid = bool(self._continuous_size and self._branches)
        self.action_space = self._action_space()
        self.vacate()

    def _action_space(self) -> Space:
        continuous = spaces.Box(-1, 1, (self._continuous_size,))
        branches = self._branches
        discrete: Space = (
            spaces.MultiDiscrete(branches)
            if len(branches) > 1
            else spaces.Discrete(branches[0] if branches else 1)
        )
        if self._hybrid:
            return spaces.Dict(continuous=continuous, discrete=discrete)
        return continuous if self._continuous_size else discrete

    def vacate(self) -> None:
        self.playing: dict[int, str] = {}
        self._latest_ids: dict[str, int] = {}
        self.begin_batch(0)

    def seat(self, ids: list[int]) -> None:
        """Gives each new id a slot: the one that it last had if that is free, or the lowest."""
        taken = set(self.playing.values())
        free = dict.fromkeys(agent for agent in self.agents if agent not in taken)
        if len(ids) > len(free):
            raise BackendError(
                f"The behaviour {self.name!r} has {len(taken) + len(ids)} agents at once, but only "
                f"{len(self.agents)} slots. Raise max_agents."
            )
        former = {self._latest_ids[agent]: agent for agent in free if agent in self._latest_ids}
        for agent_id in sorted(ids, key=lambda each: each not in former):
            agent = former.get(agent_id) or next(iter(free))
            del free[agent]
            self.playing[agent_id] = agent
            self._latest_ids[agent] = agent_id

    def rows(self, steps: Any) -> Iterator[tuple[int, Nest, float, dict[str, float]]]:
        """The id, observation, whole reward and info of each agent of a batch."""
        # Copies: an agent that skips decisions is observed long after its batch.
        sensors = [np.array(batch) for batch in steps.obs]
        for row, agent_id in enumerate(map(int, steps.agent_id)):
            seen = sensors[0][row] if len(sensors) == 1 else [batch[row] for batch in sensors]
            shared = float(steps.group_reward[row])
            info = {
                "agent_id": agent_id,
                "group_id": int(steps.group_id[row]),
                "group_reward": shared,
            }
            yield agent_id, seen, float(steps.reward[row]) + shared, info

    def legal_actions(self, forbidden: Any, row: int) -> Nest:
        if forbidden is None or not self._branches:
            return None
        legal = [np.logical_not(branch[row]) for branch in forbidden]
        discrete = legal if len(legal) > 1 else legal[0]
        return {"discrete": discrete} if self._hybrid else discrete

    def begin_batch(self, count: int) -> None:
        self.actions = SimpleNamespace(
            continuous=np.zeros((count, self._continuous_size), np.float32),
            discrete=np.zeros((count, len(self._branches)), np.int32),
        )

    def record(self, row: int, action: Any) -> None:
        if self._continuous_size:
            self.actions.continuous[row] = action["continuous"] if self._hybrid else action
        if self._branches:
            self.actions.discrete[row] = action["discrete"] if self._hybrid else action


class UnityAdapter(SequentialAdapter):
    def __init__(
        self,
        env: Any,
        max_agents: int | Mapping[str, int] | None = None,
        max_steps: int | None = 1000,
    ) -> None:
        self._env = env
        self._max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        sizes = _count_slots(env, max_agents)
        check_size(f"max_agents={max_agents}", sum(sizes.values()) * _SLOT_BYTES, "Lower it.")
        self._behaviors = {
            name: _BehaviorSlots(name, env.behavior_specs[name], size)
            for name, size in sizes.items()
        }
        seats = [(agent, each) for each in self._behaviors.values() for agent in each.agents]
        super().__init__(
            {agent: behavior.observation_space for agent, behavior in seats},
            {agent: behavior.action_space for agent, behavior in seats},
            env,
        )
        self._warn_once = WarnOnce()
        self._steps = 0
        self._waiting: deque[tuple[Agent, _BehaviorSlots, int]] = deque()
        self._seen: dict[Agent, tuple[Nest, Nest]] = {}
        self._infos: dict[Agent, dict[str, float]] = {}

    def reset(self, seed: int | None, options: ResetOptions) -> Turn:
        refuse_options(options, "Unity takes none: a side channel changes its scene.")
        if seed is not None:
            self._warn_once("seed", "Unity takes no seed at a reset. Give it to UnityEnvironment.")
        self._env.reset()
        self._waiting.clear()
        self._infos = {}
        for behavior in self._behaviors.values():
            behavior.vacate()
        # The episode begins with its first decision. Lives that end before are the last one's.
        self._steps = 0
        turn = self._read_decisions(final=False)
        for _ in range(_PATIENCE):
            if self._waiting:
                break
            self._env.step()
            turn = self._read_decisions(final=False)
        return turn

    def step(self, action: object) -> Turn:
        _, behavior, row = self._waiting.popleft()
        behavior.record(row, action)
        if self._waiting:
            return Turn(self._waiting[0][0])
        for name, behavior in self._behaviors.items():
            if len(behavior.actions.discrete):
                self._env.set_actions(name, behavior.actions)
        exits: list[Exit] = []
        for _ in range(_PATIENCE):
            self._env.step()
            self._steps += 1
            final = self._steps == self._max_steps
            exits += self._read_exits()
            turn = self._read_decisions(final)
            if final or self._waiting:
                break
        return turn._replace(exits=exits)

    def observe(self, agent: Agent) -> tuple[Any, Any]:
        return self._seen[agent]

    def infos(self) -> Mapping[Agent, Mapping[str, Any]]:
        return self._infos

    def close(self) -> None:
        self._env.close()

    def _batches(self) -> Iterator[tuple[_BehaviorSlots, Any, Any]]:
        for name in self._env.behavior_specs:
            if name not in self._behaviors:
                raise BackendError(
                    f"The behaviour {name!r} appeared after the agents were fixed. Name every "
                    f"behaviour in max_agents={{{name!r}: ..., ...}}, and wrap() waits for it."
                )
            asking, ended = self._env.get_steps(name)
            yield self._behaviors[name], asking, ended

    def _read_exits(self) -> Iterator[Exit]:
        for behavior, _, ended in self._batches():
            rows = list(zip(behavior.rows(ended), ended.interrupted, strict=True))
            # A life can end before its first decision. It borrows a slot after others are freed.
            rows.sort(key=lambda row: row[0][0] not in behavior.playing)
            for (agent_id, observation, reward, info), interrupted in rows:
                if agent_id not in behavior.playing:
                    behavior.seat([agent_id])
                agent = behavior.playing.pop(agent_id)
                self._infos[agent] = info
                yield Exit(agent, observation, reward, bool(interrupted))

    def _read_decisions(self, final: bool) -> Turn:
        rewards: dict[Agent, float] = {}
        entries: list[Agent] = []
        for behavior, asking, _ in self._batches():
            rows = list(enumerate(behavior.rows(asking)))
            behavior.begin_batch(len(rows))
            if final:  # a life that would end as it begins is left out, unless it has earned
                rows = [(row, each) for row, each in rows if each[0] in behavior.playing or each[2]]
            new = [each[0] for _, each in rows if each[0] not in behavior.playing]
            if new:
                behavior.seat(new)
                entries += [behavior.playing[agent_id] for agent_id in new]
            for row, (agent_id, observation, reward, info) in rows:
                agent = behavior.playing[agent_id]
                self._seen[agent] = observation, behavior.legal_actions(asking.action_mask, row)
                rewards[agent] = reward
                self._infos[agent] = info
                self._waiting.append((agent, behavior, row))
        mover = self._waiting[0][0] if self._waiting and not final else None
        return Turn(mover, rewards, truncated=True, entries=entries)


def _count_slots(env: Any, max_agents: int | Mapping[str, int] | None) -> dict[str, int]:
    """Runs the scene until its behaviours are known: Unity declares each with its first agent."""
    sizes = {}
    default = None
    if isinstance(max_agents, Mapping):
        sizes = {name: whole_number(f"max_agents[{name!r}]", n) for name, n in max_agents.items()}
    elif max_agents is not None:
        default = whole_number("max_agents", max_agents)
    env.reset()
    counts: dict[str, int] = {}
    for _ in range(_PATIENCE):
        known = sorted(env.behavior_specs)
        counts = {name: max(counts.get(name, 1), len(env.get_steps(name)[0])) for name in known}
        missing = [name for name in sizes if name not in known]
        if known and not missing:
            return {name: sizes.get(name) or default or counts[name] for name in known}
        env.step()
    if missing:
        raise ValueError(
            f"max_agents names the behaviour {missing[0]!r}, but in {_PATIENCE} steps the scene "
            f"showed only {known}.{suggest(missing[0], known)}"
        )
    raise BackendError(
        f"The scene showed no behaviour in {_PATIENCE} steps. It needs an agent that requests "
        "decisions, with its Behavior Type set to Default."
    )
