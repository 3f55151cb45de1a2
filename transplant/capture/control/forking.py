"""Runs one code region of the model down every path, depth first, and has the paths joined again.

    y = a() if p else (b() if q else c())

    run 1:   p is True               traces a()
    run 2:   p is False, q is True   traces b()
    run 3:   p and q are False       traces c(), then merges b with c on q, and a with that result on p

Before each further run, the Python objects are restored from a snapshot (`side_effects`), the writes to tensors are
undone, and the replay log goes back to the region's start. The run then replays up to the newest fork, and takes its
other arm. All arms end up one after another in the same flat graph, with `mark` operators between them.

An arm that raises an error is not merged. It becomes a run-time check, and the other arm goes on alone:

    if x.max() > 1000:                  ->      require(not x.max() > 1000, "PyTorch raises ValueError ...")
        raise ValueError("too large")

`PathExplorer` creates a `ForkRunner` for each step that branches. `fork_merge` merges two arms that both end normally.
"""

import torch

from transplant._support.notes import FailureCause
from transplant._support.torch_private import GuardOnDataDependentSymNode, save_module_stack, storage_id
from transplant.capture import locations
from transplant.capture.control.code_regions import CodeRegion, RegionResult
from transplant.capture.control.fork_merge import ArmMerger, Fork, PathEnd, TracedArm
from transplant.capture.control.markers import OPERATORS
from transplant.capture.control.path_state import PathState, PredicateOwner
from transplant.capture.control.replay import WriteScope
from transplant.capture.control.side_effects import SideEffectSnapshot
from transplant.capture.control.signals import Rewind, TraceRefusal, Unmergeable, escape_if_ours
from transplant.capture.control.symbolic import text
from transplant.capture.control.symbolic.numbers import as_tensor, expression_of
from transplant.capture.control.symbolic.path_conditions import negation
from transplant.errors import InvalidInputs, TransplantError, first_line

MAX_PATHS = 32  # Through one code region.
_MAX_REASON_LENGTH = 200
# These usually mean that tracing has failed, and not that PyTorch would raise an error for the arm's inputs.
_CANNOT_TRACE = (TransplantError, GuardOnDataDependentSymNode, TypeError, AttributeError, NotImplementedError)


class ForkRunner(PredicateOwner):
    """Takes a snapshot when it is created, and then runs one code region once for each path through it.

    Attributes:
        snapshot: The Python objects as they were before the region.
        forks: The forks on the current path that are not joined yet, from the outside in.
    """

    def __init__(self, path: PathState, region: CodeRegion) -> None:
        self._path = path
        self._replay = path.replay
        self._guards = path.guards
        self._region = region
        self.snapshot = SideEffectSnapshot(region.variables, path.model, *region.roots)
        self.forks: list[Fork] = []
        self._start_time = path.replay.cursor
        self._start_position = path.position
        self._restore_module_calls = save_module_stack()
        self._forks_passed = 0  # By the current run.
        self._path_count = 1

    @locations.tracer_internal
    def run(self) -> RegionResult:
        """Trace all paths, leave the merged state in the Python objects, and return the merged result.

        If every path raises an error, one of those errors is raised again.

        Raises:
            Unmergeable: Two arms cannot be merged. The caller may `roll_back` and fork a wider region.
            TraceRefusal: An arm cannot be converted.
        """
        try:
            return self._run_all_paths()
        except (TraceRefusal, Unmergeable) as problem:
            # A bound on an axis may avoid the problem, so name the innermost condition that depends on sizes alone.
            for fork in reversed(self.forks):
                if problem.condition is None:
                    predicate = self._guards.expand_abbreviations(expression_of(fork.predicate))
                    problem.condition = self._guards.axes.in_axis_names(predicate)
            raise

    def _run_all_paths(self) -> RegionResult:
        """Work through the stack of forks: trace the newest fork's second arm, or join it if both arms are done."""
        outcome = self._run_one_path()
        while self.forks:
            fork = self.forks[-1]
            arm = self._end_arm(fork, outcome)
            if fork.true_arm is None:
                fork.true_arm = arm
                self._begin_arm(fork)
                self._restart()
                outcome = self._run_one_path()
            else:
                self._restore_module_calls()
                outcome = self._join(fork, fork.true_arm, arm)
                self.forks.pop()
        if isinstance(outcome, Exception):
            raise outcome
        self.snapshot.apply(outcome.state)
        return RegionResult(outcome.exit, outcome.state.result)

    def choose_arm(self, predicate: torch.SymBool) -> bool:
        """Return the value that an open predicate has on the current run.

        A run that replays meets the existing forks in order, and enters the arm that each is tracing. A predicate
        beyond those opens a new fork, whose true arm comes first.
        """
        if self._forks_passed == len(self.forks):
            self._open_fork(predicate)
        fork = self.forks[self._forks_passed]
        self._forks_passed += 1
        assert fork.arm_start
        self._replay.cursor, self._path.position = fork.arm_start  # For a false arm, this skips the true arm's entries.
        return fork.true_arm is None

    def _open_fork(self, predicate: torch.SymBool) -> None:
        """Push a fork on this predicate, and begin its true arm."""
        self._path_count += 1
        location = locations.here()
        if self._path_count > MAX_PATHS:
            complaint = f"splits into more than {MAX_PATHS} paths that cannot be merged again"
            raise TraceRefusal(complaint, location=location)
        fork = Fork(
            predicate=predicate,
            location=location,
            opened_at=self._replay.cursor,
            outer_position=self._path.position,
            is_defined_outside=self._path.existing_symbols_test(),
            condition=as_tensor(predicate),
            stale_before=dict(self._replay.aliases.stale),
        )
        self.forks.append(fork)
        self._begin_arm(fork)

    def roll_back(self) -> None:
        """Undo the region after a failed merge, so that a wider region can run in its place.

        The log keeps its entries up to the first fork, so that those calls are replayed. The operators of the arms stay
        in the graph, where nothing reads them.
        """
        for fork in reversed(self.forks[:-1]):  # The arms of the newest fork have ended already.
            self._path.close_scope(fork.scopes[-1], fork.outer_position)
        outermost = self.forks[0]
        self._path.position = outermost.outer_position
        self._path.emit_mark(outermost.condition)
        self._replay.truncate(outermost.opened_at)
        self._restart()

    def _restart(self) -> None:
        """Put the Python objects, the replay log and the path condition back to the region's start."""
        self.snapshot.restore()
        self._restore_module_calls()
        self._replay.aliases.forget_copies_after(self._start_time)
        self._replay.cursor = self._start_time
        self._path.position = self._start_position
        self._forks_passed = 0

    def _run_one_path(self) -> PathEnd | Exception:
        """Run the region to its end, and return the state that it leaves or the error that the model raises.

        It starts again whenever a step inside it asks for a `Rewind`.
        """
        while True:
            try:
                with self._path.owned_by(self):
                    exit, value = self._region.run()
                self._replay.aliases.check_copies()
                return PathEnd(exit, self.snapshot.read_state(value))
            except Rewind:
                self._replay.is_suspended = False
                self._restart()
            except Exception as error:
                escape_if_ours(error)
                if self.forks and isinstance(error, _CANNOT_TRACE) and not _pytorch_raises_too(error):
                    complaint = (
                        f"cannot be traced on one path of the branch at {self.forks[-1].location}: {first_line(error)}"
                    )
                    raise TraceRefusal(complaint.rstrip("."), location=locations.of_error(error)) from error
                return error

    def _begin_arm(self, fork: Fork) -> None:
        """Begin the fork's next arm: open its scope, assume its predicate, and emit its `mark` operator."""
        fork.scopes.append(WriteScope(self._replay.cursor))
        self._path.open_scope(fork.scopes[-1])
        predicate = expression_of(fork.predicate)
        self._replay.once(lambda: self._guards.assume(predicate if fork.true_arm is None else negation(predicate)))
        fork.segments.append(self._path.begin_segment())
        fork.marks.append(OPERATORS.mark(fork.condition, fork.segments[-1]))
        fork.arm_start = self._replay.cursor, self._path.position

    def _end_arm(self, fork: Fork, outcome: PathEnd | Exception) -> TracedArm:
        """End the fork's current arm: record what it has left, and undo its writes to older tensors."""
        scope = fork.scopes[-1]
        end_position = self._path.position
        self._guards.segments[fork.segments[-1]].facts = end_position.facts

        # Undoing the writes also changes the views of the written tensors, so the merge needs copies of those.
        preserved = {}
        if scope.saved and isinstance(outcome, PathEnd):
            for tensor in outcome.state.tensors():
                if storage_id(tensor) in scope.saved:
                    preserved[id(tensor)] = tensor.clone()

        # A write in the false arm cannot make stale what the true arm has made, since only one of them runs.
        aliases = self._replay.aliases
        stale = {}
        for storage, origin in aliases.stale.items():
            is_from_before_the_fork = self._replay.existed_before(storage, fork.start_time)
            is_from_this_arm = not self._replay.existed_before(storage, scope.start)
            if is_from_before_the_fork or is_from_this_arm:
                stale[storage] = origin

        written = self._path.close_scope(scope, fork.outer_position)
        if fork.true_arm is None:
            aliases.stale = dict(fork.stale_before)
        else:
            aliases.stale = fork.true_arm.stale | stale
        return TracedArm(outcome, end_position, written, preserved, stale)

    def _join(self, fork: Fork, true_arm: TracedArm, false_arm: TracedArm) -> PathEnd | Exception:
        """Combine the two arms of a fork into one outcome.

        Two arms that end normally are merged. If one raises, the other goes on behind a run-time check. If both raise,
        the outcome is the false arm's error.

        Raises:
            Unmergeable: The arms cannot be merged, or the model catches an arm's error outside of this region.
        """
        errors = [arm.outcome for arm in (true_arm, false_arm) if isinstance(arm.outcome, Exception)]
        if any(map(self._path.is_caught, errors)):
            raise Unmergeable("one path raises an error that the model catches")
        if not errors:
            return ArmMerger(self._path, self._region, self.snapshot, fork, true_arm, false_arm).merge()
        survivor = false_arm if isinstance(true_arm.outcome, Exception) else true_arm
        if len(errors) == 1:
            self._path.position = fork.outer_position._replace(facts=survivor.position.facts)
            is_survivor_taken = fork.condition if survivor is true_arm else ~fork.condition
            self._path.require(is_survivor_taken, failure_message(errors[0], fork.location))
            self._path.checks += survivor.position.checks
            self._path.overwrite(survivor.written)
        self._path.emit_mark(fork.condition)
        return survivor.outcome


def _pytorch_raises_too(error: Exception) -> bool:
    """Return whether an error is also raised without tracing.

    That is so if a `raise` statement of the model's has raised it, if an operator's precondition fails, or if the model
    takes None or a plain number for an object with attributes, such as a tensor.
    """
    if isinstance(error, InvalidInputs):
        return True
    if isinstance(error, AttributeError) and error.name and type(error.obj) in (int, float, type(None)):
        return True
    code = locations.raising_code(error)
    return code is not None and locations.is_user_file(code.co_filename)


def failure_message(error: Exception, location: str) -> str:
    """Return the message with which the converted model fails where the code at `location` raises this error."""
    error_name = type(error).__name__
    message = FailureCause.MODEL_RAISES.message(f" {error_name} for these inputs")
    if location:
        message += f", at {locations.without_folder(location)}"
    reason = text.mask_placeholders(first_line(error))[:_MAX_REASON_LENGTH]
    if reason != error_name:  # For an error without a message, `first_line` gives its name.
        message += f": {reason}"
    return message
