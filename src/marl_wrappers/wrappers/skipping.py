"""`FrameSkip`."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import BackendError, IllegalActionError, whole_number
from marl_wrappers.arrays.kernels import all_equal, any_true
from marl_wrappers.arrays.masks import allowed
from marl_wrappers.arrays.nests import Array, Nest, leaves, map_leaves, select, take, zeros
from marl_wrappers.arrays.spaces import Space, space_parts
from marl_wrappers.core.array_env import ArrayEnv, Layer
from marl_wrappers.core.environment import Environment, add_layer, stack_of
from marl_wrappers.core.infos import read_info_values
from marl_wrappers.core.rows import merge_rows, row_numbers, select_rows
from marl_wrappers.core.step import (
    FIRST,
    LAST,
    MID,
    Actions,
    ArrayStep,
    Block,
    present_flags,
    whose,
)
from marl_wrappers.core.types import Agent, Infos, ResetOptions, Rows
from marl_wrappers.stepping.books import detached
from marl_wrappers.stepping.tally import EpisodeTally
from marl_wrappers.wrappers.base import Wrapper, top_layer


class FrameSkip(Wrapper):
    """Repeats each joint action `n` times, and sums the rewards. The environment must be parallel.

    It stops repeating when the episode ends, when an agent enters, or when an action has become
    illegal. An agent that leaves during the repeats keeps its final observation and `info`. All the
    repeats count as one step in episode lengths, and for a `TimeLimit` around this wrapper.

    Args:
        env: The environment.
        n: The number of steps of `env` for each step of this wrapper.
        max_pool: With True, each `Box` of an observation is the maximum of the agent's last two
            frames.

    Examples:
        >>> import marl_wrappers as mw
        >>> env = mw.FrameSkip(mw.make("gymnasium:CartPole-v1"), 4)  # it pays 1 for each step
        >>> timestep = env.reset(seed=0)
        >>> print(env.step({"agent_0": 0}).reward["agent_0"])
        4.0
    """

    def __init__(self, env: Environment, n: int, max_pool: bool = False) -> None:
        n = whole_number("FrameSkip's n", n)
        super().__init__(env)
        layout = stack_of(env).layout
        if layout.sequential:
            raise ValueError(
                "FrameSkip repeats a joint action, and this environment takes turns. "
                "Use env_type='parallel'."
            )
        if n > 1 and self.num_envs != 1 and not layout.holds_rows_still:
            raise ValueError(
                "FrameSkip must hold some rows still while others repeat, and this simulator can "
                "only step all its rows at once. Repeat the action inside the simulator."
            )
        if max_pool:
            add_layer(self, _MaxPoolLayer(stack_of(self).inner))
        if n > 1:
            add_layer(self, _SkipLayer(stack_of(self).inner, n))
            if self.num_envs:  # the one beneath counts the inner steps
                add_layer(self, EpisodeTally(top_layer(self)))


class _MaxPoolLayer(Layer):
    def __init__(self, inner: ArrayEnv) -> None:
        super().__init__(inner)
        groups = self.layout.groups
        self._parts = {name: space_parts(group.observation_space) for name, group in groups.items()}
        if not any(isinstance(part, spaces.Box) for part in leaves(self._parts)):
            raise ValueError("max_pool needs a Box to take the maximum of. Leave the option out.")
        for name, group in groups.items():
            self.memory[name] = zeros(group.observation_spec, self.layout.members_shape(name))

    def on_step(self, step: ArrayStep) -> ArrayStep:
        for block in step.blocks:
            block.observation = self._pooled(block)
        return step

    def _pooled(self, block: Block) -> Nest:
        def pool(part: Space, memory: np.ndarray, frame: np.ndarray) -> np.ndarray:
            if not isinstance(part, spaces.Box):
                return frame
            pooled: np.ndarray = np.maximum(memory[block.index], frame)
            if block.first is not None:
                pooled[block.first] = frame[block.first]
            if block.present is not None:
                pooled[~block.present] = frame[~block.present]
            memory[block.index] = frame
            return pooled

        name = block.group
        return map_leaves(pool, self._parts[name], self.memory[name], block.observation)


class _SkipLayer(Layer):
    """Its memory has an entry for each row.

    `moves` counts outer steps, and `last_move` marks a row that its next step truncates. If that
    step stops early, the episode beneath is still running: the row is `cut`, and is reset next.
    """

    remembered = ("_options", "_final_infos")

    def __init__(self, inner: ArrayEnv, n: int) -> None:
        super().__init__(inner)
        self._n = n
        self._options: ResetOptions = None
        self._final_infos: dict[int, Infos] = {}
        """By row, those of the agents that left before the last frame of its latest step."""
        count = self.layout.num_envs or 1
        self.memory["moves"] = np.zeros(count, np.int64)
        self.memory["last_move"] = np.zeros(count, bool)
        self.memory["cut"] = np.zeros(count, bool)

    def reset(self, reset_options: ResetOptions, rows: Rows = None) -> ArrayStep:
        self._options = reset_options
        self._forget_final_infos(row_numbers(self.layout, rows))
        return super().reset(reset_options, rows)

    def truncate_after_move(self, rows: Sequence[int]) -> None:
        self.memory["last_move"][list(rows)] = True

    def agents(self) -> list[list[Agent]]:
        return [[] if cut else row for row, cut in zip(self.inner.agents(), self.memory["cut"])]

    def infos(self) -> list[Infos]:
        latest = enumerate(self.inner.infos())
        return [infos | detached(self._final_infos.get(row, {})) for row, infos in latest]

    def info_values(self, keys: Sequence[str]) -> np.ndarray:
        values = self.inner.info_values(keys)
        for row, infos in self._final_infos.items():
            numbers = [self.layout.seats[agent].number for agent in infos]
            values[row, numbers] = read_info_values([infos], list(infos), keys)[0]
        return values

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        self._actions = actions
        self._asked = row_numbers(self.layout, rows)
        self._cut = self.memory["cut"][self._asked]
        if not any_true(self._cut):
            self.inner.send(actions, rows)
        elif not self._cut.all():
            self.inner.send(self._actions_of(self._asked[~self._cut]), self._asked[~self._cut])

    def discard(self) -> None:
        if not self._cut.all():
            self.inner.discard()

    def recv(self) -> ArrayStep:
        self._forget_final_infos(self._asked)
        parts = [] if self._cut.all() else self._repeated(self.inner.recv())
        if any_true(self._cut):
            parts.append(self.inner.reset(self._options, self._some(self._asked[self._cut])))
        return self.on_step(merge_rows(self.layout, *parts) if len(parts) > 1 else parts[0])

    def on_step(self, step: ArrayStep) -> ArrayStep:
        rows = row_numbers(self.layout, step.rows)
        moves = np.where(step.has_type(FIRST), 0, self.memory["moves"][rows] + 1)
        cut = self.memory["last_move"][rows] & step.has_type(MID)
        self.memory["moves"][rows] = moves
        self.memory["last_move"][rows] = False
        self.memory["cut"][rows] = cut
        single = self.layout.num_envs is None
        step.moves = moves.item() if single else moves
        if any_true(cut):
            step.step_type = LAST if single else np.where(cut, np.int8(LAST.value), step.step_type)
            for block in step.blocks:
                block.terminal = block.terminal | (cut if single else cut[:, None])
        return step

    def _repeated(self, step: ArrayStep) -> list[ArrayStep]:
        """Goes on from the first inner step. A row's result is in the last part that has it."""
        parts = []
        for count in range(2, self._n + 1):
            going = self._goes_on(step)
            if not any_true(going):
                break
            some_idle = any(any_true(each.terminal) for each in step.blocks)
            if some_idle or not all_equal(going, True):
                step = step.detached()  # with `copy=False`, the next step overwrites its arrays
            if some_idle:
                self._keep_final_infos(step, going)
            rows = row_numbers(self.layout, step.rows)[going.reshape(-1)]
            if count == self._n and any_true(last_move := self.memory["last_move"][rows]):
                self.inner.truncate_after_move(rows[last_move].tolist())
            later = self._step_again(step, rows)
            if later is None:
                break
            if later.rows is not None and len(later.rows) < len(step.moves):
                parts.append(step)
                step = select_rows(self.layout, step, later.rows)
            for before, after in zip(step.blocks, later.blocks):
                self._add_earlier(before, after)
            step = later
        return [*parts, step]

    def _keep_final_infos(self, step: ArrayStep, going: Array) -> None:
        """For the agents that have just left, since the next frame has no `info` of theirs."""
        rows = row_numbers(self.layout, step.rows).tolist()
        leavers = []
        for block in step.blocks:
            agents = self.layout.groups[block.group].agents
            left = block.terminal & present_flags(block) & going[..., None]
            leavers += [(rows[i], agents[j]) for i, j in np.argwhere(np.atleast_2d(left))]
        if not leavers:
            return
        infos = self.inner.infos()
        kept = dict(self._final_infos)
        for row, agent in leavers:
            if agent in infos[row]:
                kept[row] = kept.get(row, {}) | {agent: infos[row][agent]}
        self._final_infos = kept

    def _forget_final_infos(self, rows: np.ndarray) -> None:
        if self._final_infos:
            others = self._final_infos.keys() - rows.tolist()
            self._final_infos = {row: self._final_infos[row] for row in others}

    def _goes_on(self, step: ArrayStep) -> Array:
        going = np.asarray(step.has_type(MID))
        for block, actions in zip(step.blocks, self._actions_of(step.rows) or ()):
            if block.first is not None:
                going = going & ~block.first.any(-1)
            if not all(all_equal(mask, True) for mask in leaves(block.legal_actions)):
                group = self.layout.groups[block.group]
                legal = allowed(group.action_space, actions, block.legal_actions, group.padded_bits)
                going = going & (legal | block.terminal).all(-1)
        return going

    def _step_again(self, answered: ArrayStep, rows: np.ndarray) -> ArrayStep | None:
        """Leaves out the rows whose actions a wrapper beneath refuses, though no mask said so."""
        some = self._some(rows)
        actions = self._actions_of(some) or []
        for position, block in enumerate(answered.blocks):
            if any_true(idle := block.terminal):
                if some is not None:
                    idle = idle[row_numbers(self.layout, answered.rows).searchsorted(some)]
                filler = self.layout.groups[block.group].checker.filler
                actions[position] = select(idle, filler, actions[position])
        try:
            self.inner.send(actions, some)
        except IllegalActionError:
            halves = np.array_split(rows, 2) if len(rows) > 1 else []
            steps = list(filter(None, (self._step_again(answered, half) for half in halves)))
            return merge_rows(self.layout, *steps) if steps else None
        # Frames that nobody will see are freed first. Reusing their memory is much faster.
        for block in answered.blocks:
            if some is None and not any_true(block.terminal):
                block.observation = None
        return self.inner.recv()

    def _add_earlier(self, before: Block, after: Block) -> None:
        after.reward = before.reward + after.reward
        after.raw_reward = before.raw_reward + after.raw_reward
        if not any_true(before.terminal):
            return
        left = before.terminal & present_flags(before)
        if any_true(returned := left & present_flags(after)):
            owner = whose(self.layout, after, tuple(np.argwhere(returned)[0]))
            raise BackendError(
                f"One step of FrameSkip cannot show that {owner} left and came back. "
                "Make the environment with keep_all_agents=True."
            )
        after.observation = select(left, before.observation, after.observation)
        after.legal_actions = select(left, before.legal_actions, after.legal_actions)
        after.discount = select(left, before.discount, after.discount)
        present = left | present_flags(after)
        after.present = None if all_equal(present, True) else present

    def _some(self, rows: np.ndarray) -> Rows:
        return None if len(rows) == (self.layout.num_envs or 1) else rows

    def _actions_of(self, rows: Rows) -> Actions | None:
        if self._actions is None:
            return None
        places = ... if rows is None else self._asked.searchsorted(rows)
        return [take(values, places) for values in self._actions]
