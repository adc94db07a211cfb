"""Run an autotuned kernel in each of its configurations by turns, since none can be timed here.

A GPU may find any of them the fastest, so all of them must be right.
"""

import traceback
from typing import Any

from triton.runtime import Autotuner

_turn = 0
used: dict[str, str] = {}  # for each kernel that has run since `take_turn`, its configuration


def take_turn(turn: int) -> None:
    """Make each autotuned kernel run configuration number `turn`, modulo how many it has."""
    global _turn
    _turn = turn
    used.clear()


def _run(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the first configuration in turn that passes its `tl.static_assert`s, as Triton would."""
    self.nargs = dict(zip(self.arg_names, args, strict=False))
    configs = self.prune_configs(kwargs) if len(self.configs) > 1 else self.configs
    first = _turn % len(configs)
    in_turn = configs[first:] + configs[:first]
    for config in in_turn[:-1]:
        try:
            return _run_with(self, config, args, kwargs)
        except AssertionError as error:
            if "static_assert" not in traceback.extract_tb(error.__traceback__)[-1].name:
                raise
    return _run_with(self, in_turn[-1], args, kwargs)


def _run_with(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    settings = ", ".join(f"{name}={value}" for name, value in config.kwargs.items())
    tuner.best_config, used[tuner.base_fn.__name__] = config, settings
    if config.pre_hook is not None:
        config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def install() -> None:
    Autotuner.run = _run
