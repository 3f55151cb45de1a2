"""Statements with control flow: branches, loops, early exits, calls and exceptions. Every loop ends on every input."""

from dataclasses import replace

from benchmarks.coverage.programs import expressions as e
from benchmarks.coverage.programs.scope import CHANNELS, Kind, Scope, lines, suite
from benchmarks.coverage.programs.statements import (
    block,
    can_nest,
    combined,
    in_place,
    is_top,
    rule,
    statement,
    tensor_target,
    update,
)


def can_loop(s: Scope) -> bool:
    """No loop stands in a loop over time, which keeps a program's run time short."""
    return s.depth == 0 or (s.depth == 1 and not s.in_time_loop)


@rule(12, can_nest)
def branch(s: Scope) -> str:
    clauses = [suite(f"if {e.condition(s)}", block(s.inner()))]
    if s.chance(0.15):
        clauses.append(suite(f"elif {e.condition(s)}", statement(s.inner())))
    if s.chance(0.4):
        clauses.append(suite("else", statement(s.inner())))
    return lines(*clauses)


@rule(3, is_top)
def define_on_both_sides(s: Scope) -> str:
    kind = s.pick(Kind.SEQUENCE, Kind.VECTOR, Kind.FLOAT, Kind.INTEGER)
    test, first, second = e.condition(s), e.of_kind(s, kind), e.of_kind(s, kind)
    name = s.declare(kind)
    return lines(suite(f"if {test}", f"{name} = {first}"), suite("else", f"{name} = {second}"))


@rule(1, is_top)
def optional_value(s: Scope) -> str:
    name, extra = s.target(Kind.SEQUENCE), s.name("residual")
    return lines(
        f"{extra} = None",
        suite(f"if {e.condition(s)}", f"{extra} = {e.transformed(s, name)}"),
        update(s),
        suite(f"if {extra} is not None", f"{name} = {name} + {extra}"),
    )


@rule(5, lambda s: can_nest(s) and not s.loops)
def resize(s: Scope) -> str:
    """Changes the length on one side. Several forms change nothing, or little, just past their threshold."""
    name, limit, step = s.target(Kind.SEQUENCE), s.pick(4, 16, 32, 64, 128, 256), s.pick(2, 4, 8)
    n = f"{name}.shape[1]"
    text = s.one_of(
        lambda: suite(f"if {n} > {limit}", f"{name} = F.avg_pool1d({name}.mT, {n} // {limit}).mT"),
        lambda: suite(f"if {n} > {limit}", f"{name} = {name}[:, :: {n} // {limit}]"),
        lambda: suite(f"if {n} >= {limit}", f"{name} = {name}[:, {s.pick(f'-{limit}:', f':{limit}')}]"),
        lambda: suite(f"if {n} % {step}", f"{name} = F.pad({name}, (0, 0, 0, {step} - {n} % {step}))"),
        lambda: suite(f"if {n} < {limit}", f"{name} = F.pad({name}, (0, 0, {limit} - {n}, 0))"),
        lambda: suite(f"while {n} > {limit}", f"{name} = {name}[:, ::2]"),
        lambda: suite(f"if {e.condition(s)}", f"{name} = torch.cat([{name}, {name}[:, -1:]], dim=1)"),
        lambda: f"{name} = {name}[:, : max(1, {e.integer(s)})]",
    )
    s.resized(name)
    return text


@rule(2, can_nest)
def rescale_when_long(s: Scope) -> str:
    """Writes a branch whose sides agree just past the threshold, and differ far beyond it."""
    name, limit, n = s.target(Kind.SEQUENCE), s.pick(16, 32, 64, 128, 256), e.length(s)
    change = s.pick(
        f"{name} = {name} / ({n} // {limit})",
        f"{name} = {name} * ({n} / {limit}) ** 0.5",
        f"{name} = {name} * (torch.arange({n}) < {2 * limit})[:, None]",
        f"{name} = {name}.roll({n} // {limit} - 1, 1)",
    )
    return suite(f"if {n} {s.pick('>', '>=')} {limit}", change)


@rule(4, can_nest)
def early_return(s: Scope) -> str:
    test, side = e.condition(s), s.inner()
    before = update(side) if s.chance(0.6) else ""
    return suite(f"if {test}", before, f"return {s.result(side)}")


def _loop_body(body: Scope) -> str:
    work = block(body)
    if body.chance(0.65):
        return work
    if body.chance(0.4):
        return lines(suite(f"if {e.condition(body)}", "continue"), work)
    return lines(work, suite(f"if {e.condition(body)}", "break"))


@rule(3, can_loop)
def fixed_loop(s: Scope) -> str:
    if s.has_self and s.chance(0.5):
        layers = s.attribute("layers", f"nn.ModuleList(nn.Linear({CHANNELS}, {CHANNELS}) for _ in range(3))")
        name, layer, body = tensor_target(s), s.name("layer"), s.loop()
        step = f"{name} = {s.pick('', f'{name} + ')}{e.activation(s, f'{layer}({name})')}"
        rest = suite(f"if {e.condition(body)}", s.pick("break", f"return {s.result(body)}")) if s.chance(0.6) else ""
        return suite(f"for {layer} in {layers}", step, rest)
    index = s.name("i")
    return suite(f"for {index} in range({s.pick(2, 3, 4)})", _loop_body(s.loop(index)))


@rule(2, can_loop)
def counted_loop(s: Scope) -> str:
    index, count = s.name("i"), f"min({e.integer(s)}, {s.pick(3, 6)})"
    return suite(f"for {index} in range({count})", _loop_body(s.loop(index)))


@rule(5, is_top)
def loop_over_time(s: Scope) -> str:
    """Writes a recurrence, which may also collect its steps in a list."""
    source, index, frame = e.sequence(s), s.name("t"), s.name("frame")
    start = s.pick(f"torch.zeros_like({source}[:, 0])", f"{source}.new_zeros({source}.size(0), {CHANNELS})")
    carried = s.declare(Kind.VECTOR)
    header, item, counter = s.pick(
        (f"for {index} in range({source}.shape[1])", f"{source}[:, {index}]", index),
        (f"for {index} in range(1, {source}.size(1), 2)", f"{source}[:, {index}]", index),
        (f"for {index} in reversed(range({source}.shape[1]))", f"{source}[:, {index}]", index),
        (f"for {frame} in {source}.unbind(1)", frame, None),
        (f"for {index}, {frame} in enumerate({source}.transpose(0, 1))", frame, index),
        (f"for {frame} in {source}.split({s.pick(4, 16)}, dim=1)", f"{frame}.mean(1)", None),
    )
    body = s.loop(counter, over_time=True)
    step = s.one_of(
        lambda: f"{carried} = {s.pick(0.5, 0.9)} * {carried} + {item}",
        lambda: f"{carried} = torch.tanh({e.layer(s, carried)} + {item})",
        lambda: f"{carried} = torch.maximum({carried}, {item})",
        lambda: f"{carried} += {item}",
    )
    extra = s.one_of(
        lambda: "",
        lambda: in_place(body, carried, Kind.VECTOR),
        lambda: suite(f"if {e.condition(body)}", s.pick("break", "continue", f"{carried} = {carried} * 0.5")),
        lambda: statement(body),
    )
    if s.chance(0.6):
        return lines(f"{carried} = {start}", suite(header, step, extra))
    steps = s.name("steps", "outputs")
    loop = suite(header, step, f"{steps}.append({carried})", extra)
    first = s.pick("", "", carried) if "range(1," not in header else carried
    return lines(f"{carried} = {start}", f"{steps} = [{first}]", loop, f"{carried} = {combined(s, steps)}")


@rule(1.5, is_top)
def loop_over_batch(s: Scope) -> str:
    name, index, row = tensor_target(s), s.name("b"), s.name("row")
    test = s.pick(".mean() > 0", ".abs().max() > 2", ".sum() < -1")
    if s.chance(0.5):
        return f"{name} = torch.stack([{e.activation(s, row)} if {row}{test} else {row} for {row} in {name}])"
    write = f"{name}[{index}] {s.pick('= 0', '*= 0.5', f'+= {index}')}"
    return suite(f"for {index} in range({e.batch(s)})", suite(f"if {name}[{index}]{test}", write))


@rule(4, can_loop)
def while_loop(s: Scope) -> str:
    name = tensor_target(s)

    def until_small() -> str:
        # The clamp removes infinities, on which the loop would never end.
        loop = suite(f"while {name}.abs().max() > {s.pick(1, 4, 20)}", s.pick(f"{name} = {name} / 2", f"{name} *= 0.3"))
        return lines(f"{name} = {name}.clamp(-1e4, 1e4)", loop)

    def bounded() -> str:
        steps, test = s.name("steps"), e.value_condition(s)
        header = f"while {steps} < {s.pick(3, 5, 10)} and {test}"
        return lines(f"{steps} = 0", suite(header, f"{steps} += 1", _loop_body(s.loop(steps))))

    def until_converged() -> str:
        steps, new = s.name("steps"), s.name("new")
        stop = suite(f"if ({new} - {name}).abs().max() < {s.pick(0.01, 0.1)} or {steps} >= 20", "break")
        step = f"{new} = 0.5 * {name} + {s.pick('0.1', f'0.25 * {name}.tanh()')}"
        return lines(f"{steps} = 0", suite("while True", step, stop, f"{name}, {steps} = {new}, {steps} + 1"))

    def in_time_steps() -> str:
        clock, end, step = s.name("elapsed"), s.name("end"), s.pick(0.1, 0.25)
        loop = suite(f"while {clock} < {end}", f"{name} = {name} - {step} * {name}.tanh()", f"{clock} += {step}")
        return lines(f"{clock}, {end} = 0.0, min(1.0, {e.number(s)})", loop)

    def halving() -> str:
        left = s.name("remaining")
        loop = suite(f"while {left} > 1", f"{name} = {e.transformed(s, name)}", f"{left} //= 2")
        return lines(f"{left} = {e.integer(s)}", loop)

    return s.one_of(until_small, bounded, bounded, until_converged, in_time_steps, halving)


@rule(5, lambda s: s.has_self and can_nest(s))
def call_helper(s: Scope) -> str:
    """Calls a function or a method of its own, which may return early or write to its argument."""
    argument, parameter, is_method = s.target(Kind.SEQUENCE), s.name("inp"), s.chance(0.5)
    name = s.name("refine", "adjust", "mix")
    # The body counts as a loop's, so that it keeps the argument's length.
    body = replace(
        s.inner(),
        variables={parameter: Kind.SEQUENCE},
        result=lambda inner: e.result(inner, Kind.SEQUENCE),
        parent=None,
        loops=1,
        has_self=is_method,
        has_inputs=False,
    )
    work = s.pick(statement, branch, early_return)(body) if can_nest(body) else statement(body)
    text = lines(work, f"return {e.transformed(body, parameter)}")
    if is_method:
        s.draft.methods.append(suite(f"def {name}(self, {parameter})", text))
        return f"{argument} = self.{name}({argument})"
    s.draft.functions.append(suite(f"def {name}({parameter})", text))
    return f"{argument} = {name}({argument})"


@rule(2, is_top)
def closure(s: Scope) -> str:
    name, function, u = tensor_target(s), s.name("apply", "step"), s.name("u")
    value = e.transformed(s, u, s.variables[name])
    call = f"{name} = {function}({name})"

    def counting() -> str:
        calls = s.declare(Kind.INTEGER)
        inner = suite(f"def {function}({u})", f"nonlocal {calls}", f"{calls} += 1", f"return {value}")
        return lines(f"{calls} = 0", inner, suite(f"if {e.value_condition(s)}", call))

    return s.one_of(
        lambda: lines(
            suite(f"def {function}({u})", suite(f"if {e.condition(s)}", f"return {u}"), f"return {value}"), call
        ),
        lambda: lines(suite(f"def {function}({u})", f"return {value}"), update(s), call),
        lambda: lines(f"{function} = (lambda {u}: {value}) if {e.condition(s)} else torch.tanh", call),
        counting,
    )


@rule(2.5, can_nest)
def validate(s: Scope) -> str:
    """Rejects some inputs, though seldom the example."""
    size, value = e.length(s), e.magnitude(s)
    return s.pick(
        f'assert {size} <= {s.pick(64, 256)}, f"too long: {{{size}}}"',
        f'assert {value} < {s.pick(200, 1000)}, "out of range"',
        f"assert torch.isfinite({e.tensor(s)}).all()",
        suite(f"if {size} < {s.pick(2, 3)}", 'raise ValueError("too short")'),
        suite(f"if {value} > {s.pick(200, 1000)}", f'raise ValueError(f"too large: {{{value}.item():.1f}}")'),
    )


@rule(3, is_top)
def handle_exception(s: Scope) -> str:
    name = tensor_target(s)
    error, risky = s.pick(_raised, _raised, _from_an_operation)(s.inner(), name)
    if s.chance(0.3):
        return suite(f"with contextlib.suppress({error})", risky)
    clauses = [suite("try", risky), suite(f"except {error}", update(s.inner()))]
    if s.chance(0.2):
        clauses.append(suite(s.pick("else", "finally"), update(s.inner())))
    return lines(*clauses)


def _raised(s: Scope, name: str) -> tuple[str, str]:
    work = f"{name} = {e.transformed(s, name)}"
    if s.chance(0.3):
        return "AssertionError", lines(f"assert {e.condition(s)}", work)
    return "ValueError", lines(suite(f"if {e.condition(s)}", 'raise ValueError("unusable")'), work)


def _from_an_operation(s: Scope, name: str) -> tuple[str, str]:
    source = e.sequence(s)
    return s.pick(
        ("RuntimeError", f"{name} = {name} - {name}[{name} > {s.pick(0, 1)}].min()"),
        ("IndexError", f"{name} = {name} + {source}[:, {s.pick(2, 4, 20)}].mean()"),
        ("RuntimeError", f"{name} = {name} * {source}.topk({s.pick(3, 4)}, dim=1).values.mean()"),
        ("ZeroDivisionError", f"{name} = {name} * (1 / int(({source} > 1).sum()))"),
    )
