"""The results of a short run of the checks, by name."""

from marl_wrappers.testing import check_environment


def results_of(factory, **options):
    report = check_environment(factory, **{"max_steps": 60, **options})
    return {result.check: result for result in report.results}
