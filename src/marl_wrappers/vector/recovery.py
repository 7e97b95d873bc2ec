"""Ends the episodes of a lost worker as truncated, from what they last showed."""

import numpy as np
from dm_env import StepType

from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import map_leaves, put, select, take
from marl_wrappers.vector.buffer import StepBuffer

_KEPT = ("observation", "legal_actions")


class Recovery:
    """Remembers each agent's latest observation, since a dying worker may spoil the buffer."""

    def __init__(self, layout: Layout, buffer: StepBuffer) -> None:
        self._layout, self._buffer = layout, buffer
        self._rows = np.arange(layout.num_envs or 0)
        self._memory, self._playing = {}, {}
        for name, table in buffer.tables.items():
            count = len(layout.agents if layout.sequential else layout.groups[name].agents)
            known = table["terminal"].ndim
            self._memory[name] = map_leaves(
                lambda a, n=count, k=known: np.zeros((len(a), n, *a.shape[k:]), a.dtype),
                {field: table[field] for field in _KEPT},
            )
            self._playing[name] = np.zeros((len(self._rows), count), bool)
        self._header = {key: value for key, value in buffer.arrays.items() if key != "tables"}
        self._previous = map_leaves(np.array, self._header)
        self._closing: set[int] = set()
        self.abandoned: list[int] = []
        """Rows whose latest step was made up here. Their worker must start them again."""

    def lose(self, rows: range) -> None:
        ended = self._previous["step_type"] == StepType.LAST
        self._closing.update(row for row in rows if not ended[row])
        self.abandoned = sorted({*self.abandoned, *rows})  # in case it was lost between two steps

    def forget(self) -> None:
        self._closing.clear()

    def mend(self) -> None:
        """Writes closing steps over the lost rows of the buffer, then remembers all of it."""
        self.abandoned = sorted(self._closing)
        for row in self.abandoned:
            put(self._header, row, take(self._previous, row))
            over = self._close_turn(row) if self._layout.sequential else self._close_all(row)
            self._header["step_type"][row] = StepType.LAST if over else StepType.MID
            if over:
                self._closing.remove(row)
        put(self._previous, ..., self._header)
        index = (self._rows, self._header["agent"]) if self._layout.sequential else ...
        for name, table in self._buffer.tables.items():
            put(self._memory[name], index, {field: table[field] for field in _KEPT})
            self._playing[name][self._header["step_type"] == StepType.FIRST] = False
            self._playing[name][index] = ~table["terminal"]

    def _close_all(self, row: int) -> bool:
        for name, playing in self._playing.items():
            self._truncate(name, row, row, playing[row])
        return True

    def _close_turn(self, row: int) -> bool:
        ((name, playing),) = self._playing.items()
        (waiting,) = playing[row].nonzero()
        if len(waiting):
            self._header["agent"][row] = waiting[0]
        # With nobody waiting, the episode still needs its LAST: a padding turn serves.
        seat = (row, self._header["agent"][row])
        self._truncate(name, row, seat, playing[seat])
        return len(waiting) <= 1

    def _truncate(self, name: str, row: int, seat: object, playing: np.ndarray) -> None:
        table, group = self._buffer.tables[name], self._layout.groups[name]
        kept = take(self._memory[name], seat)
        observation = select(playing, kept["observation"], group.blank_observation)
        put(table["observation"], row, observation)
        masks = map_leaves(lambda mask: (mask.T & playing.T).T, kept["legal_actions"])
        put(table["legal_actions"], row, masks)
        table["terminal"][row], table["first"][row] = True, False
        table["reward"][row] = table["raw_reward"][row] = 0
        table["discount"][row] = playing
        table["present"][row] = playing | self._layout.sequential
