"""`to_jax` beside each backend's own scan: `python -m benchmarks.compiled [PART ...]`.

It needs the environment that `make test-all` sets up. Both sides of a scan choose random legal
actions, and keep what a learner would. Only moves count: closing timesteps and resets do not.
"""

import contextlib
import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

import marl_wrappers as mw
from benchmarks.timing import Row, Work, print_table, race

ROWS = 1024
STEPS = 52
"""Two episodes of simple_spread, whose rows all end together."""
GOAL = -16.5
SPREAD = "jaxmarl:MPE_simple_spread_v3"
LEARNING_ROWS = 128
"""As in the manual. Both learners are tuned for about as many."""


def random_legal(key, masks):
    import jax

    return (masks * jax.random.uniform(key, masks.shape, minval=1, maxval=2)).argmax(-1)


def scanned(step: Callable, carry, count_moves: Callable) -> tuple[Work, float]:
    """The work of scanning `step`, and the seconds that it took to compile."""
    import jax

    def rollout(key, carry):
        key, own = jax.random.split(key)
        carry, kept = jax.lax.scan(step, carry, jax.random.split(own, STEPS))
        return key, carry, kept, count_moves(kept)

    key = jax.random.PRNGKey(1)
    carry = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), carry)  # no weak types
    started = time.perf_counter()
    compiled = jax.jit(rollout).lower(key, carry).compile()
    seconds = time.perf_counter() - started

    def work():
        nonlocal key, carry
        key, carry, _, moves = jax.block_until_ready(compiled(key, carry))
        return int(moves)

    return work, seconds


def first_keys():
    import jax

    return jax.random.split(jax.random.PRNGKey(0), ROWS)


def our_scan(env) -> tuple[Work, float]:
    import jax

    def step(carry, key):
        state, seen = carry
        if env.env_type == "sequential":
            action, idle = random_legal(key, seen.legal_actions), seen.terminal
        else:
            ((name, group),) = seen.items()
            action, idle = {name: random_legal(key, group.legal_actions)}, group.terminal.all(1)
        state, timestep = jax.vmap(env.step)(state, action)
        return (state, timestep.observation), (action, timestep, idle)

    state, timestep = jax.vmap(env.reset)(first_keys())
    return scanned(step, (state, timestep.observation), lambda kept: (~kept[-1]).sum())


def pgx_scan(env) -> tuple[Work, float]:
    import jax
    from pgx.experimental import auto_reset

    def step(state, key):
        choice, chance = jax.random.split(key)
        action = random_legal(choice, state.legal_action_mask)
        keys = jax.random.split(chance, ROWS)
        state = jax.vmap(auto_reset(env.step, env.init))(state, action, keys)
        seen = state.observation, state.legal_action_mask, state.current_player
        return state, (action, seen, state.rewards, state.terminated)

    return scanned(step, jax.jit(jax.vmap(env.init))(first_keys()), lambda _: ROWS * STEPS)


def jaxmarl_scan(env) -> tuple[Work, float]:
    import jax
    import jax.numpy as jnp

    def stacked(by_agent):
        return jnp.stack([by_agent[agent] for agent in env.agents], 1)

    def masks_of(state):
        with contextlib.suppress(NotImplementedError):
            return stacked(jax.vmap(env.get_avail_actions)(state)).astype(bool)
        return jnp.ones((ROWS, len(env.agents), env.action_space(env.agents[0]).n), bool)

    def step(carry, key):
        state, _, masks = carry
        choice, chance = jax.random.split(key)
        action = random_legal(choice, masks)
        joint = dict(zip(env.agents, action.T, strict=True))
        keys = jax.random.split(chance, ROWS)
        seen, state, rewards, dones, _ = jax.vmap(env.step)(keys, state, joint)
        carry = state, stacked(seen), masks_of(state)
        return carry, (action, carry[1:], stacked(rewards), stacked(dones))

    @jax.jit
    def start(keys):
        seen, state = jax.vmap(env.reset)(keys)
        return state, stacked(seen), masks_of(state)

    return scanned(step, start(first_keys()), lambda _: ROWS * STEPS)


def compare(env_id: str, own_scan: Callable, must: float, aim: float, **options) -> Row:
    import jax

    # Each side has its own object, so that neither finds the other's functions traced already.
    ours, our_seconds = our_scan(mw.to_jax(env_id, **options))
    raw, raw_seconds = own_scan(mw.to_jax(env_id, **options).environment)
    times = race({"ours": ours, "raw": raw}, rounds=11, seconds=0.3)
    detail = (
        f"{times.microseconds(digits=2)}; to compile, ours {our_seconds:.1f} s and raw "
        f"{raw_seconds:.1f} s; on {jax.devices()[0].device_kind}"
    )
    work = f"`to_jax` of {env_id} under `scan`, against its own scan"
    return Row(work, times.ratio("raw", "ours"), must, aim, detail)


def connect_four() -> Iterator[Row]:
    yield compare("pgx:connect_four", pgx_scan, 0.75, 0.9)


def simple_spread() -> Iterator[Row]:
    yield compare(SPREAD, jaxmarl_scan, 0.9, 1)


def smax() -> Iterator[Row]:
    from marl_wrappers.adapters.jaxmarl import jaxmarl  # which imports it quietly

    scenario = jaxmarl.environments.smax.map_name_to_scenario("3m")
    yield compare("jaxmarl:HeuristicEnemySMAX", jaxmarl_scan, 0.9, 1, scenario=scenario)


class GoalReachedError(Exception):
    """Stops a learner. Its argument is the latest row."""


class Finish:
    """A logger that stops the learner once the mean return of about 1,280 episodes is `GOAL`."""

    def __init__(self) -> None:
        self._returns = deque(maxlen=1280 // LEARNING_ROWS)

    def write(self, row: dict) -> None:
        self._returns.append(row["mean_raw_return"])
        if len(self._returns) == self._returns.maxlen and np.mean(self._returns) >= GOAL:
            raise GoalReachedError(row)


def at_goal(train: Callable[[Finish], None]) -> dict:
    try:
        train(Finish())
    except GoalReachedError as reached:
        return reached.args[0]
    raise RuntimeError(f"The learner did not reach a return of {GOAL}.")


def learning() -> Iterator[Row]:
    from examples import ippo, ippo_jax

    def stepped(finish: Finish) -> None:
        with mock.patch.object(mw, "TerminalLogger", return_value=finish):
            ippo.train(SPREAD, LEARNING_ROWS, 1000, workers=0, log=None)

    def compiled(finish: Finish) -> None:
        for row in itertools.islice(ippo_jax.train(SPREAD, LEARNING_ROWS, seed=0), 1000):
            finish.write(row)

    ours, theirs = at_goal(compiled), at_goal(stepped)
    detail = (
        f"{ours['seconds']:.1f} s for {ours['steps']:,} steps, after "
        f"{ours['seconds_to_compile']:.1f} s to compile; `ippo.py` {theirs['seconds']:.1f} s for "
        f"{theirs['steps']:,} steps"
    )
    work = f"`ippo_jax.py` to a return of {GOAL}, against `ippo.py` on JaxMARL"
    yield Row(work, ours["seconds"] / theirs["seconds"], 0.25, 0.1, detail, cost=True)


PARTS = {part.__name__: part for part in (connect_four, simple_spread, smax, learning)}

if __name__ == "__main__":
    print_table(PARTS[name] for name in sys.argv[1:] or PARTS)
