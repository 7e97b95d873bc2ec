"""Positions of OpenSpiel's games: reached by a history of actions, or copied."""

import reprlib
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import pyspiel

from marl_wrappers.arrays.errors import IllegalActionError

_PASS = [0, -1]
"""How OpenSpiel writes the part of a joint move whose player has none."""


def play_history(
    state: pyspiel.State,
    history: Any,
    after_move: Callable[[pyspiel.State], None] = lambda state: None,
) -> None:
    """Plays checked actions. A joint move takes one for each player."""
    if isinstance(history, (str, dict, set)) or not hasattr(history, "__len__"):
        raise TypeError(f"A history is a list of action numbers, not {reprlib.repr(history)}.")
    history = list(history)
    done = 0
    while done < len(history):
        if state.is_simultaneous_node():
            offers = [state.legal_actions(player) or _PASS for player in range(state.num_players())]
        else:
            offers = [state.legal_actions()]
        move = history[done : done + len(offers)]
        for place, (action, legal) in enumerate(zip(move, offers, strict=False), done):
            if not isinstance(action, Integral) or action not in legal:
                allowed = f"Allowed: {reprlib.repr(legal)}" if legal else "The game is over by then"
                whose = ", where chance moves" if state.is_chance_node() else ""
                raise IllegalActionError(
                    f"The action {action!r} at index {place} of the history is illegal{whose}. "
                    f"{allowed}."
                )
        if len(move) < len(offers):
            raise IllegalActionError(
                f"The history ends within a joint move. From index {done} on, it needs an action "
                f"for each of the {len(offers)} players."
            )
        play_move(state, move)
        after_move(state)
        done += len(move)


def play_move(state: pyspiel.State, move: Sequence[int]) -> None:
    if state.is_simultaneous_node():
        state.apply_actions(move)
    else:
        state.apply_action(move[0])


class SavedPosition:
    """A copy of a state. It travels as its history, since some games unpickle broken.

    Attributes:
        first: The state that all its clones stem from. Some games' clones point into that one, so
            it must live as long as they do.
        drawn: `Chance.drawn` of that moment.
    """

    __slots__ = ("_history", "_state", "drawn", "first")

    def __init__(
        self, state: pyspiel.State, first: pyspiel.State, drawn: dict[int, pyspiel.State]
    ) -> None:
        self._state = state.clone()
        self.first = first
        self.drawn = drawn

    def state_of(self, game: pyspiel.Game) -> pyspiel.State:
        """A new copy, for this game or an equal one."""
        if self._state is None:
            self.first = game.new_initial_state()
            play_history(self.first, self._history)
            self._state = self.first
        return self._state.clone()

    def __getstate__(self) -> tuple[list[int]]:
        return (self._history if self._state is None else self._state.history(),)

    def __setstate__(self, saved: tuple[list[int]]) -> None:
        self._history: list[int] = saved[0]
        self._state = None
        self.drawn = {}
