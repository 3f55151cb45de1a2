"""Runs one call of a function of the model's, a statement at a time, so that each can be run again.

Python itself runs every simple statement and expression. Only the statements that hold others are taken apart.
"""

import ast
import contextlib
import functools
import os
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from transplant._support.torch_private import GuardOnDataDependentSymNode
from transplant.capture import control, locations
from transplant.capture.control.fork_merge import Exit, Piece, Result
from transplant.capture.control.handlers import may_suppress
from transplant.capture.control.loops import Loop
from transplant.capture.control.path_explorer import Handler, PathExplorer
from transplant.capture.control.python.rewriting import HELD, own_nodes
from transplant.capture.control.python.sequences import Counted, counted, counting
from transplant.capture.control.python.source import Source
from transplant.capture.control.signals import Refusal, Unmergeable, escape_if_ours
from transplant.errors import TransplantError, first_line

_NEXT: Result = Exit.NEXT, None
_MAX_PEELED = 2  # iterations that are traced by themselves, since they differ in kind from the later ones
_MAX_UNROLLED = 4  # of a fixed range that a value can end early
_MAX_GUARDED_ITERATIONS = 256  # of an unrolled loop, after a value may have ended it
_OWN_FOLDER = os.path.join(control.__path__[0], "")
# These say that the trace has failed, and not the model. No handler of the model's may take them.
_TRACING_ERRORS = (TransplantError, GuardOnDataDependentSymNode)


class Variables(dict[str, Any]):
    """A function's own. As the globals of its statements, they are also what its inner functions see."""

    def __init__(self, function: types.FunctionType, own: Collection[str], hooks: Mapping[str, object]) -> None:
        self.function, self.own, self.hooks = function, own, dict(hooks)
        self.cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def __missing__(self, name: str) -> object:
        if name in self.hooks:
            return self.hooks[name]
        if name in self.own:
            raise UnboundLocalError(f"cannot access local variable '{name}' where it is not associated with a value")
        return self.cells[name].cell_contents if name in self.cells else self.function.__globals__[name]


def is_interpreters(frame: types.FrameType) -> bool:
    """Whether the frame belongs to the interpreter, which acts for the model's code."""
    return frame.f_code.co_filename.startswith(_OWN_FOLDER)


def truth_of(thing: Any) -> object:
    """Without asking: a bool, or a symbolic one."""
    if isinstance(thing, torch.Tensor):
        if thing.numel() != 1:
            raise RuntimeError("Boolean value of Tensor with more than one value is ambiguous")
        return (thing if thing.dtype == torch.bool else thing != 0).item()
    if isinstance(thing, torch.SymInt | torch.SymFloat):
        return thing != 0
    items = counted(thing) if isinstance(thing, list | tuple | Counted) else None
    return items.has(0) if items is not None else thing if isinstance(thing, torch.SymBool) else bool(thing)


class Frame:
    def __init__(self, explorer: PathExplorer, source: Source, variables: Variables) -> None:
        self.explorer, self.source, self.variables, self.liveness = explorer, source, variables, source.liveness

    def result(self) -> object:
        return self.block(self.source.body)[1]

    def evaluate(self, node: ast.expr) -> Any:
        return eval(self.source.code(node), self.variables)

    def bind(self, target: ast.expr, thing: object) -> None:
        self.variables.hooks[HELD] = thing
        exec(self.source.code(_assignment(target)), self.variables)

    def piece(self, run: Callable[[], Result], statement: ast.stmt, live: Collection[str], *roots: object) -> Piece:
        def live_after(exit: Exit) -> Collection[str]:
            jump = self.liveness.always if exit is Exit.RETURN else self.liveness.after_a_jump[statement]
            return {*(live if exit is Exit.NEXT else jump), *self.liveness.always}

        return Piece(run, self.variables, live_after, (self.variables.function, *roots))

    def block(self, statements: Sequence[ast.stmt]) -> Result:
        for place, statement in enumerate(statements):
            alone = self.piece(functools.partial(self.statement, statement), statement, self.liveness.after[statement])
            rest = functools.partial(self.with_the_rest, statement, statements[place + 1 :])
            wider = [self.piece(rest, statement, self.liveness.after[statements[-1]])] * (
                statement is not statements[-1]
            )
            level, result = self.explorer.step(statement, alone, *wider)
            if level or result[0] is not Exit.NEXT:
                return result
        return _NEXT

    def with_the_rest(self, statement: ast.stmt, rest: Sequence[ast.stmt]) -> Result:
        result = self.statement(statement)
        return self.block(rest) if result[0] is Exit.NEXT else result

    def statement(self, node: ast.stmt) -> Result:
        match node:
            case ast.If():
                is_true = self.asked(node, self.test(node))
                return self.block(node.body if is_true else node.orelse)
            case ast.For():
                return self.for_loop(node)
            case ast.While():
                return self.while_loop(node)
            case ast.With():
                return self.with_block(node)
            case ast.Try():
                return self.try_finally(node)
            case ast.Return(value=value):
                return Exit.RETURN, value and self.evaluate(value)
            case ast.Break() | ast.Continue():
                return Exit.BREAK if isinstance(node, ast.Break) else Exit.CONTINUE, None
            case _:
                exec(self.source.code(node), self.variables)
        return _NEXT

    def at(self, node: ast.stmt, run: Callable[[], Any]) -> Any:
        """Calls it from the statement's own line, which questions, operators and errors then name."""
        self.variables.hooks[HELD] = run
        return self.evaluate(_call_at(node))

    def asked(self, node: ast.stmt, truth: object) -> bool:
        return truth if isinstance(truth, bool) else bool(self.at(node, lambda: self.explorer.ask(truth)))

    def test(self, node: ast.If | ast.While) -> object:
        """As one truth, however many questions `and` and `or` ask on the way."""

        def run() -> Result:
            thing = self.evaluate(node.test)
            return Exit.NEXT, thing if isinstance(thing, bool) else self.at(node, lambda: truth_of(thing))

        live = self.liveness.before[node] | self.liveness.after[node]
        bound = {inner.target.id for inner in own_nodes(node.test) if isinstance(inner, ast.NamedExpr)}
        return self.explorer.step(node.test, self.piece(run, node, live | bound))[1][1]

    @contextlib.contextmanager
    def handling(self, handler: Handler) -> Iterator[None]:
        self.explorer.handlers.append(handler)
        try:
            yield
        except Exception as problem:
            escape_if_ours(problem)
            if isinstance(problem, _TRACING_ERRORS) and handler.swallows and handler.catches(problem):
                raise Refusal(
                    f"cannot be traced: {first_line(problem).rstrip('.')}", place=locations.of_error(problem)
                ) from problem
            raise
        finally:
            self.explorer.handlers.pop()

    def with_block(self, node: ast.With) -> Result:
        with contextlib.ExitStack() as stack:
            for item in node.items:
                context = self.evaluate(item.context_expr)
                entered = stack.enter_context(context)
                if isinstance(context, contextlib.suppress):
                    stack.enter_context(self.handling(Handler(functools.partial(_is_suppressed, context), True)))
                elif may_suppress(context):
                    stack.enter_context(self.handling(Handler(lambda problem: True, True)))
                if item.optional_vars:
                    self.bind(item.optional_vars, entered)
            return self.block(node.body)
        return _NEXT

    def try_finally(self, node: ast.Try) -> Result:
        try:
            result = self.try_except(node)
        except Exception:
            if (last := self.block(node.finalbody))[0] is Exit.NEXT:
                raise
            return last
        last = self.block(node.finalbody)
        return result if last[0] is Exit.NEXT else last

    def try_except(self, node: ast.Try) -> Result:
        def handler_of(problem: Exception) -> ast.ExceptHandler | None:
            return next((h for h in node.handlers if not h.type or isinstance(problem, self.evaluate(h.type))), None)

        try:
            with self.handling(Handler(lambda problem: bool(handler_of(problem)), any(map(_swallows, node.handlers)))):
                result = self.block(node.body)
        except Exception as problem:
            if not (handler := handler_of(problem)):
                raise
            if handler.name:
                self.variables[handler.name] = problem
            return self.block(handler.body)
        return self.block(node.orelse) if result[0] is Exit.NEXT else result

    def for_loop(self, node: ast.For) -> Result:
        iterable = self.evaluate(node.iter)
        items = self.at(node, lambda: counted(iterable))
        if items is None and not (isinstance(iterable, range) and len(iterable) > _MAX_UNROLLED):
            self.at(node, lambda: self.explorer.check_consumable(iterable))
            return self.unrolled(node, iter(iterable))
        is_fixed, counter = items is None, {"count": 0}
        sequence = counting(iterable.start, iterable.stop, iterable.step) if items is None else items

        def iteration() -> Result:
            self.bind(node.target, self.at(node, lambda: sequence.item(counter["count"])))
            counter["count"] += 1
            return self.going_on(self.block(node.body), lambda: sequence.has(counter["count"]))

        def assume() -> None:
            self.explorer.assume(sequence.has(counter["count"]))

        def unroll_the_rest(goes_on: object) -> Result:
            return self.unrolled(node, iter(iterable[counter["count"] :]), goes_on)

        return self.repeated(node, iteration, sequence.has(0), counter, assume, is_fixed, unroll_the_rest)

    def unrolled(self, node: ast.For, items: Iterator[object], goes_on: object = True) -> Result:
        """Traces each iteration by itself. Once a value may have ended the loop, each is a branch of its own.

        The branches follow one another and are not nested, so forty early exits cost forty times as much as one.
        """

        def iteration(item: object, is_running: object) -> Result:
            if not self.asked(node, is_running):
                return Exit.NEXT, False
            self.bind(node.target, item)
            return self.going_on(self.block(node.body), lambda: True)

        guarded = 0
        for item in items:
            piece = self.piece(
                functools.partial(iteration, item, goes_on), node, self.liveness.between_iterations[node], item
            )
            exit, goes_on = self.explorer.step(node.target, piece)[1]
            if exit is Exit.RETURN:
                return exit, goes_on
            if isinstance(items, types.GeneratorType):  # Taking its next item runs more of the model's code.
                goes_on = self.asked(node, goes_on)
            known = self.explorer.known(goes_on)
            if known is False:
                break
            guarded += known is None
            if guarded > _MAX_GUARDED_ITERATIONS:
                place = locations.describe([(self.source.file, node.lineno)])
                raise Refusal("has a long loop that only a value ends", "Write it with `while` or `range`.", place)
        return _NEXT

    def while_loop(self, node: ast.While) -> Result:
        def assume() -> None:
            calls = (inner for inner in ast.walk(node.test) if isinstance(inner, ast.Attribute | ast.NamedExpr))
            if all(getattr(inner, "attr", "") in ("size", "shape", "numel") for inner in calls):  # nothing else happens
                self.explorer.assume(self.test(node))

        def iteration() -> Result:
            return self.going_on(self.block(node.body), lambda: self.test(node))

        return self.repeated(node, iteration, self.test(node), {}, assume, None)

    def going_on(self, result: Result, test: Callable[[], object]) -> Result:
        return result if result[0] is Exit.RETURN else (Exit.NEXT, result[0] is not Exit.BREAK and test())

    def repeated(
        self,
        node: ast.For | ast.While,
        iteration: Callable[[], Result],
        goes_on: object,
        counter: dict[str, int],
        assume: Callable[[], None],
        is_fixed: bool | None,
        unroll_the_rest: Callable[[object], Result] | None = None,
    ) -> Result:
        """One iteration after another while it is known that there is one, and then all the others as a loop."""
        piece = self.piece(iteration, node, self.liveness.between_iterations[node], counter)
        # A loop whose variables share memory with older ones starts with an iteration of its own.
        peels_first = self.at(node, locations.here) in self.explorer.kept_apart if self.explorer.kept_apart else False
        failures = 0
        while (known := self.explorer.known(goes_on)) is not False:
            if peels_first:
                peels_first, failures = False, 1
            elif (known is None or is_fixed is False) and failures <= _MAX_PEELED:
                try:
                    loop = Loop(self.explorer, piece, counter, assume, self.liveness.read_first[node])
                    self.at(node, functools.partial(loop.run, goes_on))
                    break
                except (Exception, Unmergeable, Refusal) as problem:
                    failures += 1
                    if is_fixed and unroll_the_rest and failures > _MAX_PEELED:
                        return unroll_the_rest(goes_on)
                    if failures > _MAX_PEELED:
                        raise self.loop_refusal(node, problem) from problem
            is_first = failures == 1 and not is_fixed
            if not (
                self.at(node, functools.partial(self.explorer.usually, goes_on, "a loop never runs"))
                if is_first
                else self.asked(node, goes_on)
            ):
                break
            exit, goes_on = self.explorer.step((node, "iteration"), piece)[1]
            if exit is Exit.RETURN:
                return exit, goes_on
        return _NEXT

    def loop_refusal(self, node: ast.stmt, problem: BaseException) -> BaseException:
        if not isinstance(problem, Unmergeable):
            return problem
        place = locations.describe([(self.source.file, node.lineno)])
        advice = "Give the loop a fixed length, or keep each variable of one kind."
        return Refusal(f"has a loop of dynamic length, in whose iterations {problem.reason}", advice, place)


def _swallows(handler: ast.ExceptHandler) -> bool:
    """Whether an `except` clause can end without raising."""
    leaves_early = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in own_nodes(handler))
    return leaves_early or not handler.body or not isinstance(handler.body[-1], ast.Raise)


def _is_suppressed(context: contextlib.suppress, problem: Exception) -> bool:
    return bool(context.__exit__(type(problem), problem, None))


@functools.lru_cache(4096)
def _assignment(target: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Assign([target], ast.Name(HELD, ast.Load())), target)


@functools.lru_cache(4096)
def _call_at(node: ast.stmt) -> ast.expr:
    line = {"lineno": node.lineno, "end_lineno": node.lineno, "col_offset": 0, "end_col_offset": 0}
    return ast.Call(ast.Name(HELD, ast.Load()), [], [], **line)
