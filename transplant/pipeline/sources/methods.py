"""Makes sure that the methods of one module tell each other nothing but their results."""

import itertools
from collections.abc import Mapping

from transplant.capture.module.reachability import same_numbers
from transplant.capture.state.infer import streaming
from transplant.errors import UnsupportedError
from transplant.parity.plan import Plan
from transplant.reference.samples import Tensors


def check_independent(plans: Mapping[str, Plan]) -> None:
    """What both carry as state may pass between them."""
    for (first, writer), (second, reader) in itertools.permutations(plans.items(), 2):
        one, other = writer.oracle.original, reader.oracle.original
        assert one and other
        if not (one.has_caches or one.lifted_state) or (writer.spec.state and writer.spec.state == reader.spec.state):
            continue
        with streaming(other) as call:
            alone = call(_own_inputs(reader))
        with streaming(other) as call, streaming(one) as call_first:
            call_first(_own_inputs(writer))
            after = call(_own_inputs(reader))
        if len(alone) != len(after) or not all(map(same_numbers, alone, after)):
            raise UnsupportedError(
                f"'{second}' reads what '{first}' leaves in the module, and as a signature it would not see that. "
                f"Let '{first}' return it, and '{second}' take it as an argument."
            )


def _own_inputs(plan: Plan) -> Tensors:
    sample = plan.oracle.samples[min(1, len(plan.oracle.samples) - 1)]  # not the example, which it may have seen
    return sample.inputs[: len(sample.inputs) - len(plan.spec.state)]
