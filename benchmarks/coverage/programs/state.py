"""Statements that keep state in the module: buffers, tensors, numbers and containers, some written only rarely."""

from benchmarks.coverage.programs import expressions as e
from benchmarks.coverage.programs.scope import CHANNELS, Kind, Scope, lines, suite
from benchmarks.coverage.programs.statements import can_nest, rule, tensor_target, update


def has_state(s: Scope) -> bool:
    return s.has_self and can_nest(s) and not s.in_time_loop


def _sometimes(s: Scope, write: str) -> str:
    return suite(f"if {e.condition(s)}", write) if s.chance(0.4) else write


def _tensor_state(s: Scope, stem: str, start: str) -> str:
    return s.buffer(stem, start) if s.chance(0.7) else s.attribute(stem, start)


def _channels(s: Scope) -> str:
    return e.sequence(s) + s.pick(".mean((0, 1))", ".amax((0, 1))", "[0, -1]")


def _used(s: Scope, write: str, state: str) -> str:
    """Reads the state before or after the write."""
    name = tensor_target(s)
    read = f"{name} = {name} {s.pick('-', '+', '+ 0.1 *')} {state}"
    return lines(write, read) if s.chance(0.6) else lines(read, write)


@rule(2.5, has_state)
def running_mean(s: Scope) -> str:
    mean, new = _tensor_state(s, "running", f"torch.zeros({CHANNELS})"), _channels(s)
    write = s.pick(
        f"{mean} = 0.9 * {mean} + 0.1 * {new}",
        f"{mean}.mul_(0.5).add_({new}, alpha=0.5)",
        f"{mean}.copy_({new})",
        f"{mean} += 0.1 * {new}",
        f"{mean}[{s.pick('0', ':2')}] = {e.scalar(s)}",
    )
    return _used(s, _sometimes(s, write), mean)


@rule(1.5, has_state)
def running_peak(s: Scope) -> str:
    start, name, new = s.pick(1.0, 8.0, 100.0), tensor_target(s), e.magnitude(s)
    if s.chance(0.3):
        peak = s.attribute("peak", str(start))
        write = f"{peak} = max({s.pick('', '0.9 * ')}{peak}, {new}.item())"
    else:
        peak = _tensor_state(s, "peak", f"torch.tensor({start})")
        write = s.pick(
            f"{peak} = torch.maximum({peak}, {new})",
            f"{peak}.copy_(torch.max({peak}, {new}))",
            suite(f"if {new} > {peak}", f"{peak}.fill_({new})"),
        )
    return lines(write, f"{name} = {name} / {peak}")


@rule(2, has_state)
def call_counter(s: Scope) -> str:
    calls = s.attribute("calls", "0") if s.chance(0.7) else s.buffer("calls", "torch.tensor(0)")
    period = s.pick(2, 3, 10, 25, 50)
    test = s.pick(f"{calls} % {period} == 0", f"{calls} > {period}", f"{calls} == {period}")
    if s.chance(0.5):
        return lines(f"{calls} += 1", suite(f"if {test}", update(s.inner())))
    anchor = _tensor_state(s, "anchor", f"torch.zeros({CHANNELS})")
    return _used(s, lines(f"{calls} += 1", suite(f"if {test}", f"{anchor} = {_channels(s)}.clone()")), anchor)


@rule(1.5, has_state)
def streak_counter(s: Scope) -> str:
    streak, test = s.attribute("streak", "0"), e.condition(s)
    write = s.pick(
        f"{streak} = {streak} + 1 if {test} else 0",
        suite(f"if {test}", f"{streak} += 1"),
        lines(suite(f"if {test}", f"{streak} = 4"), suite(f"elif {streak} > 0", f"{streak} -= 1")),
    )
    return lines(write, suite(f"if {streak} > {s.pick(0, 2)}", update(s.inner())))


@rule(1, has_state)
def latch(s: Scope) -> str:
    flag = s.attribute("triggered", "False")
    write = suite(f"if {e.condition(s)}", f"{flag} = {s.pick('True', f'not {flag}')}")
    read = suite(f"if {flag}", update(s.inner()))
    return lines(write, read) if s.chance(0.5) else lines(read, write)


@rule(1, has_state)
def number_state(s: Scope) -> str:
    total = s.attribute("total", s.pick("0.0", "1.0"))
    write = s.one_of(
        lambda: f"{total} = 0.8 * {total} + 0.2 * {e.number(s)}",
        lambda: f"{total} += {e.length(s)} / 100",
        lambda: f"{total} = {total} + 0.1 if {total} < 2 else 0.0",
    )
    return _used(s, _sometimes(s, write), total)


@rule(0.7, has_state)
def first_call(s: Scope) -> str:
    """Initializes the module from the first input that it gets."""
    if s.chance(0.5):
        offset = s.attribute("offset", "None")
        start = suite(f"if {offset} is None", f"{offset} = {_channels(s)}.clone()")
    else:
        offset, ready = s.buffer("offset", f"torch.zeros({CHANNELS})"), s.attribute("ready", "False")
        start = suite(f"if not {ready}", f"{offset}.copy_({_channels(s)})", f"{ready} = True")
    name = tensor_target(s)
    return lines(start, f"{name} = {name} - {offset}")


@rule(1.5, lambda s: s.has_self and s.depth == 0)
def recurrent_state(s: Scope) -> str:
    """Keeps one row for each item of the batch, so the batch is fixed unless the module starts again for a new one."""
    hidden, new = s.attribute("hidden", "None"), e.vector(s)
    test = f"{hidden} is None"
    if s.chance(0.2):
        test += f" or {hidden}.shape[0] != {e.batch(s)}"
    else:
        s.draft.has_fixed_batch = True
    return lines(
        suite(f"if {test}", f"{hidden} = torch.zeros_like({new})"),
        _sometimes(s, f"{hidden} = torch.tanh(0.5 * {hidden} + {new})"),
        f"{s.declare(Kind.VECTOR)} = {hidden}{s.pick('', ' * 2')}",
    )


@rule(1, lambda s: s.has_self and s.depth == 0)
def history(s: Scope) -> str:
    size, new, name = s.pick(2, 3, 5), f"{_channels(s)}.clone()", tensor_target(s)
    if s.chance(0.5):
        window = s.attribute("history", f"collections.deque(maxlen={size})")
        write = f"{window}.append({new})"
    else:
        window = s.attribute("history", "[]")
        write = lines(f"{window}.append({new})", suite(f"if len({window}) > {size}", f"{window}.pop(0)"))
    return lines(write, f"{name} = {name} - sum({window}) / len({window})")


@rule(0.7, lambda s: s.has_self and s.depth == 0)
def cached_table(s: Scope) -> str:
    """Keeps a table that depends only on a size, which is no state."""
    table, name = s.attribute("table", "None"), s.target(Kind.SEQUENCE)
    n = f"{name}.shape[1]"
    return lines(
        suite(f"if {table} is None or len({table}) {s.pick('<', '!=')} {n}", f"{table} = torch.arange({n}) * 0.01"),
        f"{name} = {name} + {table}[: {n}, None]",
    )
