"""The step from attempts at a plan to a built model."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

from transplant._support.stages import debug
from transplant.errors import InternalError, UnsupportedError, first_line
from transplant.registry.layout import Layout
from transplant.spec.model import axis_sizes

if TYPE_CHECKING:
    from transplant.parity.plan import Plan
    from transplant.pipeline.validation.torch_validator import Verifier

Attempts = Iterable[Callable[[], "Plan"]]
Finished = TypeVar("Finished")
_log = logging.getLogger("transplant")


def built(
    attempts: Attempts, layout: Layout, nested: bool = False, vet: Callable[["Plan"], None] = lambda plan: None
) -> "Verifier":
    """The first attempt that is not refused, built and not yet checked. `vet` may stop it before the build."""

    def finish(plan: "Plan") -> "Verifier":
        vet(plan)
        return _built_together([plan], layout, nested)[0]

    return _first(attempts, finish)


def built_methods(methods: Mapping[str, Attempts], layout: Layout) -> dict[str, "Verifier"]:
    from transplant.pipeline.sources.methods import check_independent

    plans = {name: _first(attempts, lambda plan: plan) for name, attempts in methods.items()}
    check_independent(plans)
    return dict(zip(plans, _built_together(list(plans.values()), layout), strict=True))


def _built_together(plans: list["Plan"], layout: Layout, nested: bool = False) -> list["Verifier"]:
    _log.info("Building the Keras model")
    from transplant.build.builder import build
    from transplant.pipeline.validation.torch_validator import Verifier

    return list(map(Verifier, plans, build([plan.part for plan in plans], layout, nested)))


def _first(attempts: Attempts, finish: Callable[["Plan"], Finished]) -> Finished:
    refusals: list[UnsupportedError] = []
    for attempt in attempts:
        try:
            plan = attempt()
            plan.notes += _fixed_axes(plan, refusals)
            return finish(plan)
        except InternalError:
            raise
        except UnsupportedError as problem:
            debug(f"With these dynamic axes, the model is refused: {first_line(problem)}")
            refusals.append(problem)
    raise refusals[-1]


def _fixed_axes(plan: "Plan", refusals: list[UnsupportedError]) -> list[str]:
    if not refusals:
        return []
    firsts = {name: described.shape[0] for name, described in plan.spec.inputs.items() if described.shape}
    fixed = ", ".join(f"'{name}' at {size}" for name, size in firsts.items() if isinstance(size, int))
    reasons = " Then: ".join(dict.fromkeys(" ".join(str(problem).split()) for problem in refusals))
    if not fixed:
        return [f"The only dynamic axes are {', '.join(axis_sizes(plan.spec.inputs))}. With more: {reasons}"]
    return [f"The first axis is fixed, of {fixed}. With it dynamic: {reasons}"]
