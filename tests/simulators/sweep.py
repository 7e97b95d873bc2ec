"""Plays every environment of the batched simulators beside its raw backend.

    .venv-all/bin/python -m tests.simulators.sweep [START_OF_ID ...]

A JAX game is played as a vector and through `to_jax`. It prints a line for each id, and fails
if any differs from its backend.
"""

import sys
import traceback

import jax
import jumanji
import pgx
import vmas

import marl_wrappers as mw
from marl_wrappers.adapters.jaxmarl import jaxmarl
from marl_wrappers.adapters.registry import known_ids
from tests.simulators.raw_jax import compare_with_jaxmarl, compare_with_jumanji, compare_with_pgx
from tests.simulators.raw_vmas import compare_with_vmas
from tests.simulators.twins import Twins

SEEDS = [1, 2]
JAX_STEPS = 600
VMAS_STEPS = 20


def sweep_pgx(name):
    venv = Twins(f"pgx:{name}", len(SEEDS))
    return f"equal, {compare_with_pgx(venv, pgx.make(name), SEEDS, JAX_STEPS)} episodes ended"


def sweep_jaxmarl(name):
    try:
        raw = jaxmarl.make(name)
        seen, _ = jax.eval_shape(raw.reset, jax.random.PRNGKey(0))
    except (ImportError, TypeError, ValueError) as error:
        return f"JaxMARL cannot make it: {error}"
    with_state = isinstance(seen, dict) and "world_state" in seen
    try:
        venv = Twins(lambda: raw, len(SEEDS), keep_all_agents=True, with_state=with_state)
    except ValueError as error:
        if "is not supported" not in str(error):
            raise
        return f"refused: {error}"
    endings = compare_with_jaxmarl(venv, raw, SEEDS, JAX_STEPS)
    truncated = sum(any(discounts.values()) for discounts in endings)
    return f"equal, {len(endings)} episodes ended, {truncated} truncated"


def sweep_jumanji(name):
    raw = jumanji.make(name)
    endings = compare_with_jumanji(Twins(lambda: raw, len(SEEDS)), raw, SEEDS, JAX_STEPS)
    return f"equal, {len(endings)} episodes ended, {sum(any(d) for _, d in endings)} truncated"


def sweep_vmas(name):
    try:
        raw = vmas.make_env(name, len(SEEDS), max_steps=VMAS_STEPS, terminated_truncated=True)
    except ImportError as error:
        return f"VMAS cannot make it: {error}"
    venv = mw.make_vector(f"vmas:{name}", len(SEEDS), max_steps=VMAS_STEPS)
    return f"equal, {len(compare_with_vmas(venv, raw, VMAS_STEPS))} timesteps"


def main(starts):
    sweeps = {
        "jaxmarl": sweep_jaxmarl,
        "jumanji": sweep_jumanji,
        "pgx": sweep_pgx,
        "vmas": sweep_vmas,
    }
    failed = []
    for env_id in known_ids():
        scheme, _, name = env_id.partition(":")
        if scheme in sweeps and env_id.startswith(tuple(starts) or ""):
            try:
                print(env_id, sweeps[scheme](name), flush=True)
            except Exception:
                failed.append(env_id)
                print(env_id, "FAILED", traceback.format_exc(), flush=True)
            jax.clear_caches()
    return f"Failed: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
