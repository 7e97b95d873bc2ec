"""Replays a vector's actions on raw VMAS."""

import numpy as np
import torch

from tests.simulators.playing import assert_close, of_agent, play


def compare_with_vmas(venv, raw, steps):
    """Follows up to the next full reset, which has a new seed. Returns the timesteps compared."""
    timesteps, actions = play(venv, [7] * raw.num_envs, steps)
    agents = [agent.name for agent in raw.agents]
    for agent, seen in zip(agents, raw.reset(seed=7), strict=True):
        assert_close(of_agent(venv, timesteps[0].observation, agent).observation, seen)
    for number, (joint, timestep) in enumerate(zip(actions, timesteps[1:], strict=True), 1):
        moved = ~timesteps[number - 1].last()
        if not moved.any():
            return timesteps[:number]
        tensors = [torch.tensor(of_agent(venv, joint, agent)) for agent in agents]
        for tensor in tensors:
            tensor[torch.tensor(~moved)] = 0
        observations, rewards, terminated, truncated, _ = raw.step(tensors)
        for row in np.flatnonzero(~moved).tolist():
            for seen, fresh in zip(observations, raw.reset_at(row), strict=True):
                seen[row] = fresh[row]
        assert_close(timestep.first(), ~moved)
        assert_close(timestep.last(), (terminated | truncated).numpy() & moved)
        for agent, seen, paid in zip(agents, observations, rewards, strict=True):
            assert_close(of_agent(venv, timestep.observation, agent).observation, seen)
            assert_close(of_agent(venv, timestep.reward, agent), paid.numpy().ravel() * moved)
            assert_close(of_agent(venv, timestep.discount, agent)[moved], ~terminated[moved])
    return timesteps
