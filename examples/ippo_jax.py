"""Independent PPO in which play and learning are one compiled function. It needs JAX and Optax.

The agents must act together, each with one discrete action. Each group has its own networks.

python examples/ippo_jax.py [--env ID] [--envs N] [--iterations N] [--seed N] [--log FILE.csv]
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import marl_wrappers as mw

HORIZON, EPOCHS, MINIBATCHES, WIDTH = 27, 2, 8, 32
GAMMA, LAMBDA, CLIP, ENTROPY, LEARNING_RATE = 0.9, 0.6, 0.2, 0.02, 5e-3
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(LEARNING_RATE))
Tree = Any


def new_mlp(key: jax.Array, inputs: int, outputs: int) -> Tree:
    shapes = itertools.pairwise([inputs, WIDTH, WIDTH, outputs])
    return [
        (jax.nn.initializers.orthogonal(scale)(own, shape), jnp.zeros(shape[1]))
        for own, shape, scale in zip(
            jax.random.split(key, 3), shapes, [1.4, 1.4, 0.01], strict=True
        )
    ]


def mlp(layers: Tree, x: jax.Array) -> jax.Array:
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def features(seen: mw.OLT) -> jax.Array:
    parts = [leaf.reshape(*seen.terminal.shape, -1) for leaf in jax.tree.leaves(seen.observation)]
    return jnp.concatenate(parts, -1, dtype=jnp.float32)


def log_policy(net: Tree, seen: mw.OLT) -> jax.Array:
    # Not -inf: an agent that has gone has no legal action, and its row must stay finite.
    logits = jnp.where(seen.legal_actions, mlp(net["actor"], features(seen)), -1e9)
    return jax.nn.log_softmax(logits)


def value_of(net: Tree, seen: mw.OLT) -> jax.Array:
    return mlp(net["critic"], features(seen))[..., 0] / (1 - GAMMA)


def advantages(value: jax.Array, reward: Tree, discount: Tree, terminal: Tree) -> Tree:
    """The first axis is time. `value` has one entry more, for the timestep before the first."""
    # A truncated agent has discount 1 and its true final observation, so it bootstraps.
    errors = reward + GAMMA * discount * value[1:] - value[:-1]

    def earlier(later: jax.Array, step: Tree) -> Tree:
        error, finished = step
        advantage = error + GAMMA * LAMBDA * ~finished * later
        return advantage, advantage

    return jax.lax.scan(earlier, jnp.zeros_like(value[0]), (errors, terminal), reverse=True)[1]


def loss(net: Tree, seen: mw.OLT, action: Tree, old: Tree, advantage: Tree, target: Tree) -> Tree:
    acted = ~seen.terminal  # which also drops the steps that reset
    log_probs = log_policy(net, seen)
    ratio = jnp.exp((log_probs - old) * jax.nn.one_hot(action, old.shape[-1])).prod(-1)
    scaled = jax.nn.standardize(advantage, axis=None, where=acted)
    gain = jnp.minimum(ratio * scaled, ratio.clip(1 - CLIP, 1 + CLIP) * scaled)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    error = (value_of(net, seen) - target) * (1 - GAMMA)
    return (error**2 - gain - ENTROPY * entropy).mean(where=acted)


def learn(learner: Tree, first: mw.OLT, steps: Tree) -> Tree:
    """One PPO update of a group. The arrays of `steps` are `[time, envs, agents, ...]`."""
    net, _ = learner
    action, old, reward, discount, after = steps
    seen = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, after)
    value = value_of(net, seen)
    advantage = advantages(value, reward, discount, after.terminal)
    data = jax.tree.map(lambda x: x[:-1], seen), action, old, advantage, advantage + value[:-1]
    # Environments are independent, so each minibatch takes some of them, and needs no shuffle.
    data = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(MINIBATCHES, -1, *x.shape[3:]), data)

    def descend(learner: Tree, minibatch: Tree) -> Tree:
        net, moments = learner
        updates, moments = OPTIMIZER.update(jax.grad(loss)(net, *minibatch), moments)
        return (optax.apply_updates(net, updates), moments), None

    def epoch(_: int, learner: Tree) -> Tree:
        return jax.lax.scan(descend, learner, data)[0]

    return jax.lax.fori_loop(0, EPOCHS, epoch, learner)


def train(env_id: str, num_envs: int, seed: int) -> Iterator[dict[str, float]]:
    """Yields a row after each iteration, for ever. Its `seconds` leave out compiling.

    Its return is the mean of each environment's latest episode, and NaN until each has ended one.
    """
    if num_envs <= 0 or num_envs % MINIBATCHES:
        raise ValueError(f"The number of environments must be a multiple of {MINIBATCHES}.")
    env = mw.to_jax(env_id)
    if env.env_type != mw.EnvType.PARALLEL:
        raise ValueError(f"The agents must act together, but those of {env_id} take turns.")

    @jax.jit
    def start(key: jax.Array) -> Tree:
        key, for_envs, actor, critic = jax.random.split(key, 4)
        state, timestep = jax.vmap(env.reset)(jax.random.split(for_envs, num_envs))
        learners = {}
        for name, seen in timestep.observation.items():
            size, choices = features(seen).shape[-1], seen.legal_actions.shape[-1]
            net = {"actor": new_mlp(actor, size, choices), "critic": new_mlp(critic, size, 1)}
            learners[name] = net, OPTIMIZER.init(net)
        returns = jnp.zeros(num_envs)
        return key, learners, (state, timestep.observation, returns, returns + jnp.nan)

    def iterate(key: jax.Array, learners: Tree, games: Tree) -> Tree:
        def play(games: Tree, key: jax.Array) -> Tree:
            state, seen, returns, latest = games
            old = {name: log_policy(learners[name][0], seen[name]) for name in seen}
            keys = dict(zip(seen, jax.random.split(key, len(seen)), strict=True))
            actions = jax.tree.map(jax.random.categorical, keys, old)
            state, timestep = jax.vmap(env.step)(state, actions)
            _, reward, discount, seen = timestep
            returns += jnp.concatenate(list(reward.values()), 1).mean(1)
            steps = {n: (actions[n], old[n], reward[n], discount[n], seen[n]) for n in seen}
            last = timestep.last()
            return (state, seen, returns * ~last, jnp.where(last, returns, latest)), steps

        key, for_steps = jax.random.split(key)
        first = games[1]
        games, steps = jax.lax.scan(play, games, jax.random.split(for_steps, HORIZON))
        learners = {name: learn(learners[name], first[name], steps[name]) for name in learners}
        return (key, learners, games), games[-1].mean()

    started = time.monotonic()
    carry = start(jax.random.PRNGKey(seed))
    compiled = jax.jit(iterate).lower(*carry).compile()
    compiling, started = time.monotonic() - started, time.monotonic()
    for iteration in itertools.count(1):
        carry, mean_return = compiled(*carry)
        yield {
            "steps": iteration * num_envs * HORIZON,
            "mean_raw_return": float(mean_return),
            "seconds": time.monotonic() - started,
            "seconds_to_compile": compiling,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="jaxmarl:MPE_simple_spread_v3")
    parser.add_argument("--envs", type=int, default=128, help=f"a multiple of {MINIBATCHES}")
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", help="a CSV file for the learning curve")
    args = parser.parse_args()
    terminal, file = mw.TerminalLogger(), mw.CSVLogger(args.log) if args.log else None
    print(f"Compiling {args.env} and the update", flush=True)
    rows = itertools.islice(train(args.env, args.envs, args.seed), args.iterations)
    for iteration, row in enumerate(rows, 1):
        if iteration % 20 == 0 or iteration == args.iterations:
            terminal.write(row)
        if file is not None:
            file.write(row)
