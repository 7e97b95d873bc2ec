"""Batched simulators beside their own batched step: `python -m benchmarks.simulators`.

It needs JAX and PyTorch, as in the environment that `make test-all` sets up. Both sides take
actions from NumPy, give results in NumPy, and start a finished row again on its next step.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import psutil

import marl_wrappers as mw
from benchmarks.timing import Row, Work, print_table, race

ROWS = 1024
_DRAWS = 64


def compare(env_id: str, raw: Work, must: float, aim: float, **options) -> Iterator[Row]:
    vector = mw.make_vector(env_id, ROWS, **options)
    worker = mw.RolloutWorker(env_id, None, None, 20 * ROWS, num_envs=ROWS, seed=0, **options)
    ours = turns(vector) if vector.env_type == "sequential" else joint_steps(vector)
    sides = {"ours": ours, "raw": raw, "worker": lambda: worker.sample().env_steps}
    for work in sides.values():
        work()  # which compiles
    times = race(sides, rounds=15, seconds=0.3)
    detail = times.microseconds(digits=2)
    yield Row(f"{env_id}, against its own step", times.ratio("raw", "ours"), must, aim, detail)
    work = f"RolloutWorker on {env_id}, against our bare vector"
    yield Row(work, times.ratio("ours", "worker"), 0.5, 0.75, "")


def legal_picker(actions: int, rows: int = ROWS):
    noise = itertools.cycle(1 + np.random.default_rng(0).random((_DRAWS, rows, actions), "f"))
    return lambda masks: (masks * next(noise)).argmax(1)


def turns(vector) -> Work:
    pick = legal_picker(vector.action_spaces[vector.possible_agents[0]].n, vector.num_envs)
    timestep = vector.reset(seed=0)

    def step():
        nonlocal timestep
        _, legal, terminal = timestep.observation
        timestep = vector.step(pick(legal))
        return vector.num_envs - np.count_nonzero(terminal)

    return step


def joint_steps(vector) -> Work:
    rng = np.random.default_rng(0)
    seen = vector.reset(seed=0).observation
    spaces = {name: vector.action_spaces[agents[0]] for name, agents in vector.groups.items()}
    actions = itertools.cycle(
        [
            {name: mw.random_actions(spaces[name], seen[name].legal_actions, rng) for name in seen}
            for _ in range(_DRAWS)
        ]
    )

    def step():
        vector.step(next(actions))
        return vector.num_envs

    return step


def choose(condition, if_true, if_false):
    import jax

    return jax.tree.map(lambda a, b: jax.lax.select(condition, a, b), if_true, if_false)


def pgx_rows() -> Iterator[Row]:
    import jax
    import pgx

    env = pgx.make("connect_four")

    @jax.jit
    @jax.vmap
    def advance(key, state, action):
        key, fresh = jax.random.split(key)
        return key, choose(state.terminated, env.init(fresh), env.step(state, action))

    keys = jax.random.split(jax.random.PRNGKey(0), ROWS)
    state = jax.jit(jax.vmap(env.init))(keys)
    pick = legal_picker(env.num_actions)

    def step():
        nonlocal keys, state
        moves = ROWS - np.count_nonzero(np.asarray(state.terminated))
        keys, state = advance(keys, state, pick(np.asarray(state.legal_action_mask)))
        for result in (state.observation, state.rewards, state.current_player):
            np.asarray(result)
        return moves

    yield from compare("pgx:connect_four", step, 0.6, 0.8)


def jaxmarl_rows() -> Iterator[Row]:
    import jax
    import jaxmarl

    env = jaxmarl.make("MPE_simple_spread_v3")

    @jax.jit
    @jax.vmap
    def advance(key, state, over, actions):
        key, move, fresh = jax.random.split(key, 3)
        *stepped, rewards, dones, _ = env.step_env(move, state, actions)
        seen, state = choose(over, list(env.reset(fresh)), stepped)
        return key, state, dones["__all__"] & ~over, (seen, rewards, dones)

    keys = jax.random.split(jax.random.PRNGKey(0), ROWS)
    _, state = jax.jit(jax.vmap(env.reset))(keys)
    over = np.zeros(ROWS, bool)
    drawn = np.random.default_rng(0).integers(5, size=(_DRAWS, len(env.agents), ROWS))
    actions = itertools.cycle([dict(zip(env.agents, each, strict=True)) for each in drawn])

    def step():
        nonlocal keys, state, over
        keys, state, over, results = advance(keys, state, over, next(actions))
        jax.tree.map(np.asarray, results)
        return ROWS

    step()  # the first state has other types, so the next call compiles again
    yield from compare("jaxmarl:MPE_simple_spread_v3", step, 0.7, 0.9)


def vmas_rows() -> Iterator[Row]:
    import torch
    import vmas

    env = vmas.make_env("balance", ROWS, terminated_truncated=True, seed=0)
    shape = (_DRAWS, env.n_agents, ROWS, 2)
    actions = itertools.cycle(np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32))
    over = np.zeros(ROWS, bool)

    def step():
        nonlocal over
        seen, rewards, terminated, truncated, _ = env.step(list(map(torch.tensor, next(actions))))
        for row in np.flatnonzero(over).tolist():
            seen = env.reset_at(row)
        over = (terminated | truncated).numpy() & ~over
        for result in (*seen, *rewards):
            result.numpy()
        return ROWS

    yield from compare("vmas:balance", step, 0.7, 0.9)


def memory_rows() -> Iterator[Row]:
    step = turns(mw.make_vector("pgx:connect_four", ROWS))
    resident = []
    for steps in (1_000, 9_000):
        for _ in range(steps):
            step()
        resident.append(psutil.Process().memory_info().rss)
    work = "pgx:connect_four: memory after 10,000 steps of all rows, against 1,000"
    detail = f"resident memory grew by {(resident[1] - resident[0]) // 1024:,} KiB"
    yield Row(work, resident[1] / resident[0], 1.01, None, detail, cost=True)


if __name__ == "__main__":
    print_table([pgx_rows, jaxmarl_rows, vmas_rows, memory_rows])
