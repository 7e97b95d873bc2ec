"""How long a worker's batches are."""

from typing import Literal, NamedTuple, TypeAlias, get_args

from marl_wrappers.arrays.errors import suggest, whole_number
from marl_wrappers.arrays.sizes import bytes_of, check_size
from marl_wrappers.arrays.spaces import spec_of
from marl_wrappers.rollouts.roster import Roster

BatchMode: TypeAlias = Literal["truncate_episodes", "complete_episodes"]
StepUnit: TypeAlias = Literal["env_steps", "agent_steps"]

_NUMBERS_BYTES = 84
"""What a row's rewards, flags and counters take."""


class BatchSize(NamedTuple):
    """A worker's `rollout_fragment_length`, `batch_mode` and `count_steps_by`, once checked."""

    length: int
    whole_episodes: bool = False
    by_agent_steps: bool = False

    @classmethod
    def of(cls, length: int, batch_mode: BatchMode, count_steps_by: StepUnit) -> "BatchSize":
        _check_choice("batch_mode", batch_mode, get_args(BatchMode))
        _check_choice("count_steps_by", count_steps_by, get_args(StepUnit))
        return cls(
            length=whole_number("rollout_fragment_length", length),
            whole_episodes=batch_mode == "complete_episodes",
            by_agent_steps=count_steps_by == "agent_steps",
        )

    def check(self, roster: Roster) -> None:
        """Refuses too large a batch. It counts on every agent that may give rows being in play."""
        layout = roster.layout
        state = 0 if layout.state_space is None else bytes_of(spec_of(layout.state_space))
        row_bytes = {}
        for name, group in layout.groups.items():
            seen = bytes_of((group.observation_spec, group.legal_spec)) + state
            row_bytes[name] = 2 * seen + bytes_of(group.action_spec) + _NUMBERS_BYTES
        rows = [
            row_bytes[seat.group]
            for seat in layout.seats.values()
            if roster.fixed is None or roster.recorded[roster.fixed[seat.number]]
        ]
        one_row_each = self.by_agent_steps or layout.sequential
        check_size(
            f"A batch with rollout_fragment_length={self.length}",
            self.length * (max(rows) if one_row_each else sum(rows)),
            "Take several shorter batches. In collect, lower steps or name a folder.",
        )


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(
            f"{name} must be {choices[0]!r} or {choices[1]!r}, not {value!r}."
            + suggest(str(value), choices)
        )
