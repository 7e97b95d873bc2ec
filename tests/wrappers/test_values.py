"""Each wrapper's values against a plain NumPy calculation on the unwrapped environment."""

import collections

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import marl_wrappers as mw
from tests.support.playing import assert_same, by_agent, episode, play, returns
from tests.support.scripted import AGENTS, FORMS, Fixed, ScriptedParallel

both_forms = pytest.mark.parametrize("form", FORMS)
Seen = collections.namedtuple("Seen", "agent entered action plain plain_reward ours our_reward")


def side_by_side(wrapper, form, steps=80, **options):
    """For each timestep, what each real agent got without and with the wrapper."""
    plain, env = mw.wrap(FORMS[form](**options)), wrapper(mw.wrap(FORMS[form](**options)))
    raw, latest_action, acting = plain.environment, {}, []
    for (ours, _), (theirs, action) in zip(play(env, steps), play(plain, steps), strict=True):
        latest_action.update({a: action[a] if form == "parallel" else action for a in acting})
        if theirs.first():
            known, latest_action = set(), {}
        rows, mine, acting = [], by_agent(env, ours), []
        for agent, (seen, reward, _) in by_agent(plain, theirs).items():
            if raw.lives[agent][0] <= raw.time <= raw.lives[agent][1]:
                pair = seen.observation, reward, mine[agent][0].observation, mine[agent][1]
                rows.append(Seen(agent, agent not in known, latest_action.get(agent), *pair))
                known.add(agent)
                acting += [] if seen.terminal else [agent]
        yield rows


def each_row(wrapper, form, **options):
    return [row for rows in side_by_side(wrapper, form, **options) for row in rows]


@both_forms
@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        (lambda e: mw.CastObservation(e, np.uint8), lambda x: x.astype(np.uint8)),
        (mw.NormalizeObservation, lambda x: (x - 1) / 8),
        (lambda e: mw.NormalizeObservation(e, -2, 3), lambda x: (x - 1) / 8 * 5 - 2),
        (lambda e: mw.StandardizeObservation(e, "features"), lambda x: (x - x.mean()) / x.std()),
        (mw.PadObservations, lambda x: np.pad(x, (0, 4 - len(x)))),
        (lambda e: mw.ObservationLambda(e, lambda x: x[:1] - 1), lambda x: x[:1] - 1),
        (lambda e: mw.ObservationLambda(e, lambda x: x.sum(-1), batched=True), np.sum),
    ],
)
def test_memoryless_observations(form, wrapper, expected):
    for row in each_row(wrapper, form, unequal=True):
        assert_same(row.ours, expected(row.plain), 1e-4)


@both_forms
def test_flattening_agrees_with_gymnasium(form):
    space = mw.wrap(FORMS[form](nested=True)).observation_spaces["red_0"]
    for row in each_row(mw.FlattenObservation, form, nested=True):
        assert_same(row.ours, spaces.flatten(space, row.plain))
        assert row.ours.dtype == np.float32


@both_forms
def test_frame_stack_holds_the_agents_own_frames_of_this_episode(form):
    frames = {}
    for row in each_row(lambda env: mw.FrameStack(env, 3), form):
        frames[row.agent] = [*([row.plain] * 3 if row.entered else frames[row.agent]), row.plain]
        assert_same(row.ours, np.stack(frames[row.agent][-3:]))


@both_forms
def test_appended_id_and_action(form):
    for row in each_row(lambda env: mw.AppendPreviousAction(mw.AppendAgentId(env)), form):
        action = np.zeros(4) if row.action is None else np.eye(4)[row.action]
        assert_same(
            row.ours, np.concatenate([row.plain, np.eye(5)[AGENTS.index(row.agent)], action])
        )


def test_a_refused_action_is_not_remembered():
    env = mw.AppendPreviousAction(mw.make("openspiel:cliff_walking"))
    env.reset()
    with pytest.raises(mw.IllegalActionError):
        env.step(7)
    assert env.step(1).observation.observation[0, -4:].tolist() == [0, 1, 0, 0]


def test_images_get_planes_and_text_gets_entries():
    board = mw.AppendAgentId(mw.make("pettingzoo:classic/tictactoe-v3")).reset().observation
    assert_same(board.observation, np.broadcast_to([0, 0, 1, 0], (3, 3, 4)))
    text = mw.make("openspiel:kuhn_poker", observation_type="string")
    card = text.reset(seed=0).observation.observation
    assert mw.FrameStack(text, 2).reset(seed=0).observation.observation == (card, card)
    assert mw.AppendAgentId(text).reset(seed=0).observation.observation["observation"] == card
    with pytest.raises(ValueError, match="holds no numbers"):
        mw.FlattenObservation(text)


@both_forms
@pytest.mark.parametrize("per_agent", [False, True])
def test_running_standardisation(form, per_agent):
    seen = collections.defaultdict(list)
    for rows in side_by_side(lambda e: mw.StandardizeObservation(e, per_agent=per_agent), form):
        keys = [row.agent if per_agent else row.agent[:3] for row in rows]
        for key, row in zip(keys, rows, strict=True):
            seen[key].append(np.float64(row.plain))
        for key, row in zip(keys, rows, strict=True):
            mean, variance = np.mean(seen[key], 0), np.var(seen[key], 0)
            assert_same(row.ours, (row.plain - mean) / np.sqrt(variance + 1e-8), 1e-5)


@both_forms
@pytest.mark.parametrize("per_agent", [False, True])
def test_reward_standardisation(form, per_agent):
    seen, discounted = collections.defaultdict(list), {}
    for rows in side_by_side(lambda e: mw.StandardizeReward(e, -1.25, 2, 0.9, per_agent), form):
        for row in rows:
            discounted[row.agent] = (0 if row.entered else 0.9 * discounted[row.agent]) + float(
                row.plain_reward
            )
            if row.plain_reward or not row.entered:
                seen[row.agent if per_agent else row.agent[:3]].append(discounted[row.agent])
        for row in rows:
            variance = np.var(seen[row.agent if per_agent else row.agent[:3]] or [0])
            scale = np.sqrt(variance + 1e-8) if variance > 1e-16 else 1
            assert_same(row.our_reward, np.clip(row.plain_reward / scale, -1.25, 2), 1e-5)


@both_forms
@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        (lambda e: mw.ClipReward(e, 0.25, 0.75), lambda r: np.clip(r, 0.25, 0.75)),
        (lambda e: mw.RewardLambda(e, lambda r: max(r, 0) + 1), lambda r: max(r, 0) + 1),
        (lambda e: mw.RewardLambda(e, lambda r: 3, batched=True), lambda r: 3),
        (lambda e: mw.RewardLambda(mw.RewardLambda(e, lambda r: 0), lambda r: r + 2), lambda r: 2),
    ],
)
def test_memoryless_rewards(form, wrapper, expected):
    for row in each_row(wrapper, form):
        skipped = row.entered and row.plain_reward == 0
        assert row.our_reward == (0 if skipped else expected(row.plain_reward))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_team_reward(reduce):
    for rows in side_by_side(lambda env: mw.TeamReward(env, reduce, 0.25), "parallel"):
        rows = [row for row in rows if row.plain_reward or not row.entered]  # noqa: PLW2901
        for row in rows:
            team = getattr(np, reduce)(
                [r.plain_reward for r in rows if r.agent[:3] == row.agent[:3]]
            )
            assert_same(row.our_reward, 0.75 * row.plain_reward + 0.25 * team, 1e-6)


@both_forms
def test_reward_lambda_applies_once_for_each_action(form):
    calls = []
    env = mw.make("pettingzoo:mpe/simple_spread-v4", env_type=form)
    assert set(returns(mw.RewardLambda(env, lambda r: calls.append(r) or 1)).values()) == {25}
    assert len(calls) == 75
    shifted = returns(mw.RewardLambda(env, lambda r: r + 1))
    assert shifted == pytest.approx(
        {agent: total + 25 for agent, total in returns(env).items()}, abs=1e-4
    )


def received(wrapper, space, actions):
    raw = Fixed(action_space=space)
    env = wrapper(mw.wrap(raw))
    legal = [seen.legal_actions for seen in env.reset().observation.values()]
    env.step(dict(zip(raw.possible_agents, actions, strict=True)))
    return list(raw.received[0].values()), legal


def test_continuous_action_wrappers():
    box = spaces.Box(np.float32([0, -4]), np.float32([10, 4]))
    space = spaces.Tuple([spaces.Discrete(3), box])
    actions = [(2, [-1, 9]), (1, [1, 0.5])]
    clipped, _ = received(mw.ClipAction, space, actions)
    assert_same(clipped, [(2, np.array([0, 4])), (1, np.array([1, 0.5]))])
    rescaled, _ = received(mw.RescaleAction, space, actions)
    assert_same(rescaled, [(2, np.array([0, 36])), (1, np.array([10, 2]))])


def test_padded_actions_are_illegal_or_cropped():
    unequal = [spaces.Discrete(2), spaces.Discrete(4)]
    actions, legal = received(mw.PadActions, unequal, [1, 3])
    assert (actions, legal[0].tolist()) == ([1, 3], [True, True, False, False])
    with pytest.raises(mw.IllegalActionError, match=r"'agent_0'.*Allowed: \[0, 1\]"):
        received(mw.PadActions, unequal, [2, 3])
    actions, legal = received(
        mw.PadActions, [spaces.Box(1, 2, (n,)) for n in (1, 2)], [[1, 7], [2, 1]]
    )
    assert_same((actions, legal[0]), ([np.array([1]), np.array([2, 1])], np.array([1, 0])))
    branches = [spaces.MultiDiscrete([3]), spaces.MultiDiscrete([2, 2])]
    actions, legal = received(mw.PadActions, branches, [[2, 0], [1, 1]])
    assert_same(actions, [np.array([2]), np.array([1, 1])])
    assert [[mask.tolist() for mask in masks] for masks in legal] == [
        [[1, 1, 1], [1, 0]],
        [[1, 1, 0], [1, 1]],
    ]


def test_padding_with_groups_goes_only_as_far_as_each_group_needs():
    env = mw.make("pettingzoo:mpe/simple_world_comm-v3")
    groups = {"hunters": env.possible_agents[:4], "prey": env.possible_agents[4:]}
    padded = mw.PadActions(env, groups)
    assert padded.groups == groups
    assert [padded.action_spaces[agents[-1]].n for agents in groups.values()] == [20, 5]
    assert returns(padded).keys() == returns(env).keys()


@both_forms
@pytest.mark.parametrize("limit", [1, 2, 5])
def test_time_limit_truncates_with_nothing_lost(form, limit):
    for seed in range(15):
        raw = FORMS[form]()
        env, endings = mw.TimeLimit(mw.wrap(raw), limit), {}
        assert returns(env, seed) == raw.returns
        for timestep, _ in episode(env, seed):
            for agent, (seen, _, discount) in by_agent(env, timestep).items():
                if seen.terminal and raw.lives[agent][0] <= raw.time:
                    endings.setdefault(agent, discount)
        assert raw.time == min(limit, max(life[1] for life in raw.lives.values()))
        born = {agent: life for agent, life in raw.lives.items() if life[0] <= limit}
        assert endings == {a: end > limit or truncated for a, (_, end, truncated) in born.items()}


def test_time_limit_in_the_middle_of_a_converted_cycle_pays_nothing_twice():
    env = mw.TimeLimit(mw.wrap(parallel_to_aec(Fixed())), 5)
    assert returns(env) == {"agent_0": 2, "agent_1": 2}


@pytest.mark.parametrize("game", ["openspiel:tic_tac_toe", "pettingzoo:classic/tictactoe-v3"])
def test_everyone_can_bootstrap_after_a_time_limit(game):
    closings = [t for t, _ in episode(mw.TimeLimit(mw.make(game), 3)) if t.observation.terminal]
    assert [(t.discount, t.observation.legal_actions.sum()) for t in closings] == [(1, 9), (1, 6)]


def test_a_time_limit_leaves_the_environment_beneath_alone():
    env = mw.wrap(ScriptedParallel(lives={"a": (0, 9, True)}))
    short = mw.TimeLimit(env, 2)
    short.reset()
    short.step({"a": int(env.environment.legal["a"].argmax())})
    assert len(list(episode(env))) == 10


@pytest.mark.parametrize(
    ("method", "value", "message"),
    [
        ("observe", [0, np.nan], r"observation of agent 'agent_0' is NaN at \[1\]"),
        ("observe", [0, 2], r"is 2.0 at \[1\], outside \[0.0, 1.0\]"),
        ("reward", np.inf, "reward of agent 'agent_0' is inf"),
    ],
)
def test_validate_specs(method, value, message):
    raw = Fixed()
    setattr(raw, method, lambda agent: value)
    with pytest.raises(mw.BackendError, match=message):
        returns(mw.ValidateSpecs(mw.wrap(raw)))


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (lambda env: mw.FrameStack(env, 0), "at least 1"),
        (lambda env: mw.TimeLimit(env, 2.5), "integer"),
        (lambda env: mw.NormalizeObservation(env, 1, 1), "low < high"),
        (lambda env: mw.CastObservation(env, str), "numeric"),
        (lambda env: mw.CastObservation(mw.NormalizeObservation(env, -1), np.uint8), "cannot hold"),
        (lambda env: mw.ClipReward(env, 1, 0), "must not exceed"),
        (lambda env: mw.StandardizeObservation(env, include_state=True), "with_state=True"),
        (mw.TeamReward, "no clear meaning"),
        (mw.ClipAction, "continuous"),
        (lambda env: mw.PadObservations(env, {"all": AGENTS}), "action space.*PadActions"),
    ],
)
def test_what_cannot_apply_is_refused(wrapper, message):
    with pytest.raises(ValueError, match=message):
        wrapper(mw.wrap(FORMS["sequential"](unequal=True)))


def test_a_lambda_that_gives_a_python_zero_keeps_its_fractions():
    raw = Fixed()
    raw.observe = lambda agent: [0.75, 0]
    env = mw.ObservationLambda(mw.wrap(raw), lambda x: x[0] if x[0] == 0.75 else 0)
    assert env.reset().observation["agent_0"].observation == 0.75


def test_joined_action_bounds_are_not_taken_for_an_agents_own():
    unequal = [spaces.Box(1, 2, (1,)), spaces.Box(0, 5, (2,))]
    with pytest.raises(ValueError, match="beneath PadActions"):
        received(lambda env: mw.RescaleAction(mw.PadActions(env)), unequal, None)
    actions, _ = received(lambda env: mw.PadActions(mw.RescaleAction(env)), unequal, [[1, 1]] * 2)
    assert [action.tolist() for action in actions] == [[2], [5, 5]]


@pytest.mark.parametrize("groups", [None, {"all": ["agent_0", "agent_1"]}])
def test_padded_bits_leave_the_masks_of_other_parts_in_force(groups):
    def action_space(bits, choices, branches):
        parts = spaces.MultiBinary(bits), spaces.Discrete(choices), spaces.MultiDiscrete(branches)
        return spaces.Tuple(parts)

    backend = Fixed(action_space=[action_space(2, 1, [2]), action_space(3, 2, [2, 2])])
    env = mw.PadActions(mw.wrap(backend), groups)
    widest = ([1, 1, 1], 1, [1, 1])
    env.reset()
    with pytest.raises(mw.IllegalActionError, match="branch 1 is masked"):
        env.step({"agent_0": ([1, 1, 1], 0, [1, 1]), "agent_1": widest})
    env.step({"agent_0": ([1, 1, 1], 0, [1, 0]), "agent_1": widest})
    assert backend.received[-1]["agent_0"][0].tolist() == [1, 1]

    exported = mw.to_pettingzoo(env, replace_masked=True)
    exported.reset()
    exported.step({"agent_0": ([1, 1, 1], 1, [1, 0]), "agent_1": widest})
    assert backend.received[-1]["agent_0"][1] == 0


def test_padded_bits_are_ignored_and_masked_ones_are_refused():
    class Bits(Fixed):
        def _report(self):
            return super()._report()[0], {"agent_0": {"action_mask": np.array([0, 1], np.int8)}}

    backend = Bits(action_space=[spaces.MultiBinary(2), spaces.MultiBinary(3)])
    env = mw.PadActions(mw.wrap(backend))
    assert env.reset().observation["agent_0"].legal_actions.tolist() == [False, True, False]
    with pytest.raises(mw.IllegalActionError, match="agent_0"):
        env.step({"agent_0": [1, 1, 0], "agent_1": [1, 1, 1]})
    env.step({"agent_0": [0, 1, 1], "agent_1": [1, 1, 1]})
    assert [each["agent_0"].tolist() for each in backend.received] == [[0, 1]]
    back = mw.wrap(mw.to_pettingzoo(env))
    back.reset()
    back.step({"agent_0": [0, 0, 1], "agent_1": [1, 1, 1]})
    assert backend.received[-1]["agent_0"].tolist() == [0, 0]
