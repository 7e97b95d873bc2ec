"""A run's environment, which is made again whenever its arguments change."""

import contextlib

from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.global_generators import seed_globals
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.experiments.building import options_for_make
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.experiments.validation import with_underscores
from marl_wrappers.experiments.videos import picture_of
from marl_wrappers.factory import closed_on_failure, make

_MAKING, _DRAWS = range(2)
_INTEGER_HINT = " For an integer, write no decimal point, or give the sampler `integer: true`."


class ScheduledArgumentsError(ValueError):
    """The environment does not take what a sampler or a curriculum has chosen."""


class ScheduledEnvironment:
    """Holds the environment.

    Attributes:
        env: The same object throughout, since executors keep it.
        arguments: Those that the sampler and the curriculum have chosen.
    """

    def __init__(self, settings: Settings, seed: int) -> None:
        self._settings = settings
        self._seed = seed
        self._filmed = settings.dump_gifs or settings.dump_mp4
        self._place = settings.lesson or 0, 0
        self.arguments = self._arguments_at(*self._place)
        self.env = self._make(self.arguments)

    def try_out(self) -> None:
        """Finds now what would otherwise end the run later."""
        curriculum = self._settings.curriculum
        for lesson in range(curriculum.num_lessons if curriculum else 0):
            self._make_alike(self._arguments_at(lesson, 0)).close()
        if self._filmed:
            with self._make(self.arguments) as env:
                env.reset(seed=self._settings.seed)
                picture_of(env)

    def move_to(self, lesson: int, steps: int) -> None:
        """Takes on the arguments for this point of the run, and keeps the running statistics."""
        sampler = self._settings.sampler
        place = lesson, steps // sampler.resampling_interval if sampler else 0
        if place == self._place:
            return
        arguments = self._arguments_at(*place)
        if arguments != self.arguments:
            self._change_to(self._make_alike(arguments))
        self._place = place
        self.arguments = arguments

    def _change_to(self, made: Environment) -> None:
        """Turns `env` into another environment."""
        with closed_on_failure(made):
            made.load_state_dict(self.env.state_dict())
        self.env.close()
        # The hooks belong to `made`, so both must see one dict. Python 3.13 shares only a new one.
        self.env.__dict__ = made.__dict__ = dict(vars(made))

    def _arguments_at(self, lesson: int, draw: int) -> dict[str, object]:
        sampler = self._settings.sampler
        curriculum = self._settings.curriculum
        drawn = sampler.draw(derive_seed(self._seed, _DRAWS, draw)) if sampler else {}
        return {**drawn, **(curriculum.arguments(lesson) if curriculum else {})}

    def _make_alike(self, arguments: dict[str, object]) -> Environment:
        made = self._make(arguments)
        if difference := stack_of(self.env).layout.difference(stack_of(made).layout):
            made.close()
            raise ScheduledArgumentsError(
                f"The arguments {arguments} change the environment's specs: {difference}. A "
                "sampler or curriculum may only vary what leaves agents and specs as they are."
            )
        return made

    def _make(self, arguments: dict[str, object]) -> Environment:
        try:
            return self._make_with(arguments)
        except (TypeError, ValueError, AssertionError) as error:
            if not arguments or self._fails_anyway(error):
                raise
            # Names are tried as written first, since a factory with **kwargs may read hyphens.
            if (spelled := with_underscores(arguments)) != arguments:
                return self._make(spelled)
            has_float = any(isinstance(value, float) for value in arguments.values())
            raise ScheduledArgumentsError(
                f"{self._settings.env} cannot be made with {arguments}: {str(error).rstrip('.')}."
                + (_INTEGER_HINT if has_float and not isinstance(error, ValueError) else "")
            ) from error

    def _fails_anyway(self, error: Exception) -> bool:
        """Whether the same error comes without the arguments of the sampler and the curriculum."""
        try:
            self._make_with({}).close()
        except Exception as other:
            return str(other) == str(error)
        return False

    def _make_with(self, arguments: dict[str, object]) -> Environment:
        settings = self._settings

        def made(**extra: object) -> Environment:
            given = extra | settings.env_args | arguments
            seed_globals(derive_seed(self._seed, _MAKING))
            return make(settings.env, **options_for_make(settings.env, given, settings.wrappers))

        if self._filmed:
            with contextlib.suppress(TypeError, ValueError):  # some render without being asked
                return made(render_mode="rgb_array")
        return made()
