"""Parts of pickles as version 0.2 wrote them. Pickled code opens in one Python version only."""

import io

import pytest

import marl_wrappers as mw
from marl_wrappers.experiments import load_run
from marl_wrappers.experiments.upgrade import UpgradingUnpickler


def loaded(*lines):
    return UpgradingUnpickler(io.BytesIO("\n".join(lines).encode())).load()


def test_a_submodule_that_a_script_only_seemed_to_use_may_be_gone():
    def subimport(module):
        return loaded("ccloudpickle.cloudpickle", "subimport", f"(V{module}", "tR.")

    assert subimport("marl_wrappers.options") is mw
    assert subimport("marl_wrappers.experiments").load_run is load_run
    with pytest.raises(ModuleNotFoundError, match="mine"):
        subimport("mine")


def test_a_public_function_is_found_where_it_is_today():
    assert loaded("cmarl_wrappers.experiments.loading", "load_run", ".") is load_run


def test_an_evaluation_without_values_by_episode_prints():
    result = loaded(
        *("cmarl_wrappers.rollouts.scores", "PlayerResult", "p0"),
        *("ccopyreg", "__newobj__", "(g0", "tR(Vmean_return", "F0.5", "Vinterval", "(F0", "F1"),
        *("tVwins", "I3", "Vdraws", "I0", "Vlosses", "I1", "Vepisodes", "I4", "db."),
    )
    assert type(result) is mw.PlayerResult
    row = str(mw.Evaluation({"a": result})).splitlines()[1]
    assert row.split() == ["a", "0.5", "0", "to", "1", "3", "0", "1", "4"]
