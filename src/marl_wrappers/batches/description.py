"""What a batch knows about its environment, and the plain data in which that is stored."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.spaces import AnyText, Space
from marl_wrappers.core.labels import unused_label
from marl_wrappers.core.types import Agent, EnvType


@dataclasses.dataclass(frozen=True)
class Description:
    """The lists of spaces have an entry for each of `agents`.

    Attributes:
        seats: For each policy, the indices of the agents that it may play, ascending.
        env_id: The id or `module:factory` from which the environment was made, if it had one.
    """

    env_type: EnvType
    agents: list[Agent]
    observation_spaces: list[Space]
    action_spaces: list[Space]
    state_space: Space | None
    seats: dict[str, list[int]]
    env_id: str | None = dataclasses.field(default=None, compare=False)

    def difference(self, other: "Description") -> str | None:
        """What shows that `other` is another game, if anything does."""
        if self.env_id and other.env_id and self.env_id != other.env_id:
            return f"it has the id {other.env_id!r}, not {self.env_id!r}"
        for name in ("env_type", "agents", "observation_spaces", "action_spaces", "state_space"):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs:
                return f"it has the {name} {theirs!s:.200}, not {ours!s:.200}"
        return None

    def joined(self, other: "Description") -> "Description | None":
        """That of two batches together, or None if they come from unlike environments."""
        if dataclasses.replace(other, seats=self.seats) != self:
            return None
        seats = {
            policy: sorted({*self.seats.get(policy, ()), *other.seats.get(policy, ())})
            for policy in self.seats | other.seats
        }
        ids = {self.env_id, other.env_id} - {None}
        return dataclasses.replace(self, seats=seats, env_id=ids.pop() if len(ids) == 1 else None)

    def to_data(self, agents_as_text: bool) -> dict[str, Any]:
        everyone = self.observation_spaces + self.action_spaces
        distinct = {id(space): space for space in everyone}
        numbers = {key: number for number, key in enumerate(distinct)}
        return {
            "env_type": str(self.env_type),
            "agents": _storable(self.agents, agents_as_text),
            "spaces": [_space_data(space) for space in distinct.values()],
            "observation_spaces": [numbers[id(space)] for space in self.observation_spaces],
            "action_spaces": [numbers[id(space)] for space in self.action_spaces],
            "state_space": None if self.state_space is None else _space_data(self.state_space),
            "seats": self.seats,
            "env_id": self.env_id,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Description":
        distinct = [_space(each) for each in data["spaces"]]
        return cls(
            EnvType(data["env_type"]),
            data["agents"],
            [distinct[number] for number in data["observation_spaces"]],
            [distinct[number] for number in data["action_spaces"]],
            None if data["state_space"] is None else _space(data["state_space"]),
            data["seats"],
            data.get("env_id"),
        )


def _is_plain(agent: Agent) -> bool:
    if isinstance(agent, tuple):
        return all(map(_is_plain, agent))
    return agent is None or isinstance(agent, str | bytes | int | float | np.integer)


def _storable(agents: list[Agent], as_text: bool) -> list[Agent]:
    """An agent may be any object, and only pickle could bring every one of those back."""
    stored = list(agents)
    taken = {agent for agent in agents if isinstance(agent, str)}
    odd = [number for number, agent in enumerate(agents) if not _is_plain(agent)]
    if odd and not as_text:
        raise ValueError(
            f"The agents {[agents[number] for number in odd[:5]]} are not text, numbers or tuples "
            "of those, so a file cannot bring them back. Pass agents_as_text=True to save their "
            "text instead."
        )
    for number in odd:
        stored[number] = label = unused_label(str(agents[number]), taken)
        taken.add(label)
    return stored


def _space_data(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"Dict": {key: _space_data(part) for key, part in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [_space_data(part) for part in space.spaces]}
    if isinstance(space, spaces.Box):
        return {"Box": {"low": space.low, "high": space.high}}
    if isinstance(space, spaces.Discrete):
        return {"Discrete": {"n": np.asarray(space.n, space.dtype), "start": int(space.start)}}
    if isinstance(space, spaces.MultiDiscrete):
        return {"MultiDiscrete": {"nvec": space.nvec, "start": space.start}}
    if isinstance(space, spaces.MultiBinary):
        return {"MultiBinary": {"n": space.n}}
    if isinstance(space, AnyText):
        return {"AnyText": {}}
    lengths = {"max_length": space.max_length, "min_length": space.min_length}
    return {"Text": lengths | {"charset": "".join(space.character_list)}}


def _space(data: dict[str, Any]) -> Space:
    ((kind, fields),) = data.items()
    if kind == "Dict":
        return spaces.Dict([(key, _space(part)) for key, part in fields.items()])
    if kind == "Tuple":
        return spaces.Tuple(_space(part) for part in fields)
    if kind == "Box":
        return spaces.Box(**fields, dtype=fields["low"].dtype)
    if kind == "Discrete":
        dtype = fields["n"].dtype
        unusual = {} if dtype == np.int64 else {"dtype": dtype}  # Gymnasium 1.0 has no such keyword
        return spaces.Discrete(int(fields["n"]), start=fields["start"], **unusual)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(**fields, dtype=fields["nvec"].dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(fields["n"])
    return {"AnyText": AnyText, "Text": spaces.Text}[kind](**fields)  # type: ignore[no-any-return]
