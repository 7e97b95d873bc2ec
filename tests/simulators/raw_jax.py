"""Plays the first episode of each row beside the raw JAX backend, one environment at a time."""

import contextlib

import jax
import numpy as np
from gymnasium import spaces

from tests.simulators.playing import assert_close, of_agent, of_row, random_actions


def key_of(seed, move):
    return jax.random.fold_in(jax.random.PRNGKey(seed), move)


@contextlib.contextmanager
def counted_compilations():
    durations = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def compare_with_pgx(venv, raw, seeds, steps):
    """Returns how many of the episodes have ended."""
    init, step, observe = jax.jit(raw.init), jax.jit(raw.step), jax.jit(raw._observe)
    rng = np.random.default_rng(0)
    states = {row: init(key_of(seed, 0)) for row, seed in enumerate(seeds)}
    owed = np.zeros((len(seeds), raw.num_players))
    closed = [[] for _ in seeds]
    timestep = venv.reset(seed=seeds)
    for move in range(1, steps + 1):
        actions = random_actions(venv, timestep, rng)
        for row, state in list(states.items()):
            player = venv.current_agent[row]
            seen = of_row(timestep.observation, row)
            assert_close(seen.observation, observe(state, np.int32(player)))
            assert_close(timestep.reward[row], owed[row, player])
            owed[row, player] = 0
            assert seen.terminal == bool(state.terminated | state.truncated)
            assert timestep.discount[row] == (not state.terminated)
            if seen.terminal:
                closed[row].append(player)
            else:
                assert player == state.current_player
                assert_close(seen.legal_actions, state.legal_action_mask)
                states[row] = step(state, np.int32(actions[row]), key_of(seeds[row], move))
                owed[row] += np.asarray(states[row].rewards)
            if timestep.last()[row]:
                assert sorted(closed[row]) == list(range(raw.num_players))
                del states[row]
        if not states:
            break
        timestep = venv.step(actions)
    return len(seeds) - len(states)


def _mask_function(raw):
    def masks(state):
        with contextlib.suppress(NotImplementedError):
            return raw.get_avail_actions(state)
        return raw.get_legal_moves(state) if hasattr(raw, "get_legal_moves") else {}

    return jax.jit(masks)


def compare_with_jaxmarl(venv, raw, seeds, steps):
    """`venv` must keep all agents. Returns each ended episode's last discounts, by agent."""
    reset, step, masks_of = jax.jit(raw.reset), jax.jit(raw.step_env), _mask_function(raw)
    rng = np.random.default_rng(0)
    nothing = dict.fromkeys([*raw.agents, "__all__"], 0)
    games = {row: (*reset(key_of(seed, 0)), nothing, nothing) for row, seed in enumerate(seeds)}
    gone = [set() for _ in seeds]
    endings = []
    timestep = venv.reset(seed=seeds)
    for move in range(1, steps + 1):
        actions = random_actions(venv, timestep, rng)
        for row, (observations, state, rewards, dones) in list(games.items()):
            over = bool(dones["__all__"])
            assert timestep.last()[row] == over
            if "world_state" in observations:
                assert_close(venv.extras["state"][row], observations["world_state"])
            masks = masks_of(state)
            gone[row] |= {agent for agent in raw.agents if dones[agent] and not over}
            for agent in raw.agents:
                seen = of_row(of_agent(venv, timestep.observation, agent), row)
                assert_close(
                    of_agent(venv, timestep.reward, agent)[row], np.squeeze(rewards[agent])
                )
                if agent not in gone[row]:
                    assert_close(seen.observation, observations[agent])
                    discrete = isinstance(venv.action_spaces[agent], spaces.Discrete)
                    if discrete and agent in masks and not over:
                        assert_close(seen.legal_actions, masks[agent])
            if over:
                endings.append({a: of_agent(venv, timestep.discount, a)[row] for a in raw.agents})
                del games[row]
                continue
            joint = {a: of_agent(venv, actions, a)[row] * (a not in gone[row]) for a in raw.agents}
            games[row] = step(key_of(seeds[row], move), state, joint)[:4]
        if not games:
            break
        timestep = venv.step(actions)
    return endings


def _jumanjis_action(venv, raw, actions, row):
    own = np.array([of_agent(venv, actions, agent)[row] for agent in venv.possible_agents])
    if own.size < np.prod(raw.action_spec.shape):  # one number for a combination of branches
        own = np.array(np.unravel_index(own[0], np.asarray(raw.action_spec.num_values)))
    return own.reshape(raw.action_spec.shape).astype(raw.action_spec.dtype)


def _assert_sees(seen, observation, number):
    """`number` is the agent's, or () in a game of one."""
    fields = observation._asdict()
    mask = fields.pop("action_mask", None)
    assert set(seen.observation) == set(fields)
    for name, value in fields.items():
        own = value[number] if name in ("agents_view", "searcher_views") else value
        if not hasattr(own, "shape"):
            own = own._asdict() if hasattr(own, "_asdict") else vars(own)
        assert_close(seen.observation[name], own)
    if mask is not None and not seen.terminal and mask[number].any():
        assert_close(np.ravel(seen.legal_actions), np.ravel(mask[number]))


def compare_with_jumanji(venv, raw, seeds, steps):
    """`venv` must keep all agents. Returns each ended episode's length and last discounts."""
    reset, step = jax.jit(raw.reset), jax.jit(raw.step)
    rng = np.random.default_rng(0)
    agents = venv.possible_agents
    games = {row: reset(key_of(seed, 0)) for row, seed in enumerate(seeds)}
    endings = []
    timestep = venv.reset(seed=seeds)
    for move in range(steps):
        actions = random_actions(venv, timestep, rng)
        for row, (state, theirs) in jax.device_get(games).items():
            assert timestep.step_type[row] == theirs.step_type
            assert_close(timestep.reward["agent"][row], theirs.reward * np.ones(len(agents)))
            assert_close(venv.infos[row]["agent_0"], theirs.extras)
            for number, agent in enumerate(agents):
                if np.size(theirs.discount) == 1 or theirs.discount[number] > 0:
                    seen = of_row(of_agent(venv, timestep.observation, agent), row)
                    _assert_sees(seen, theirs.observation, number if len(agents) > 1 else ())
            if theirs.last():
                endings.append((move, timestep.discount["agent"][row].tolist()))
                del games[row]
            else:
                games[row] = step(state, _jumanjis_action(venv, raw, actions, row))
        if not games:
            break
        timestep = venv.step(actions)
    return endings
