"""The table of statement writers, and the simple statements: assignments, in-place writes, aliases and containers."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.coverage.programs import expressions as e
from benchmarks.coverage.programs.scope import CHANNELS, Kind, Scope, lines, suite

Writer = Callable[[Scope], str]
MAX_DEPTH = 2


class Rule(NamedTuple):
    write: Writer
    weight: float
    applies: Callable[[Scope], bool]


RULES: list[Rule] = []


def rule(weight: float, applies: Callable[[Scope], bool] = lambda s: True) -> Callable[[Writer], Writer]:
    """Registers a writer of statements, which is drawn with that relative weight in the scopes where it applies."""

    def register(write: Writer) -> Writer:
        RULES.append(Rule(write, weight, applies))
        return write

    return register


def can_nest(s: Scope) -> bool:
    return s.depth < MAX_DEPTH


def is_top(s: Scope) -> bool:
    return s.depth == 0


def statement(s: Scope) -> str:
    # Inner blocks are mostly simple, as they are in real code.
    if s.depth and s.chance(0.5):
        return s.pick(update, update, write_in_place)(s)
    # The rules are sorted, so that a seed's program does not depend on the order of imports.
    rules = sorted((it for it in RULES if it.applies(s)), key=lambda it: it.write.__name__)
    return s.draft.random.choices(rules, [it.weight for it in rules])[0].write(s)


def block(s: Scope) -> str:
    return lines(*(statement(s) for _ in range(s.pick(1, 1, 1, 2))))


def tensor_target(s: Scope) -> str:
    return s.target(Kind.SEQUENCE, Kind.VECTOR)


@rule(4)
def update(s: Scope) -> str:
    name = tensor_target(s)
    return f"{name} = {e.transformed(s, name)}"


@rule(9, is_top)
def define(s: Scope) -> str:
    kind = s.pick(Kind.SEQUENCE, Kind.VECTOR, *Kind)
    value = e.of_kind(s, kind)
    return f"{s.declare(kind)} = {value}"


@rule(8, lambda s: s.depth > 0 and bool({*s.all_of(Kind.INTEGER), *s.all_of(Kind.FLOAT)} - s.counters))
def update_number(s: Scope) -> str:
    name = s.target(Kind.INTEGER, Kind.FLOAT)
    if s.variables[name] is Kind.INTEGER:
        return s.pick(f"{name} += 1", f"{name} //= 2", f"{name} = max({name} - 1, 0)", f"{name} = 0")
    return s.one_of(lambda: f"{name} *= 0.5", lambda: f"{name} += 0.1", lambda: f"{name} = {e.number(s)}")


def in_place(s: Scope, name: str, kind: Kind) -> str:
    """Writes to a tensor. The operand is always a new tensor, because PyTorch leaves overlapping writes undefined."""
    return s.one_of(
        lambda: f"{name} {s.pick('+=', '-=', '*=')} {e.factor(s)}",
        lambda: f"{name} += {e.constant(s)} * {e.partner(s, kind)}",
        lambda: name + s.pick(".mul_(0.5)", ".add_(1)", ".clamp_(-1, 1)", ".relu_()", ".tanh_()", ".clamp_(min=0.1)"),
        lambda: f"{name}[{name} {s.pick('< 0', '> 1', '> 10')}] {s.pick('= 0', '= 0.5', '*= 0.5')}",
        lambda: f"{name}.masked_fill_({name}.abs() {s.pick('> 2', '< 0.1')}, {s.pick('0.0', '-1.0')})",
        lambda: f"{name}[{s.pick(':, 0', ':, -1', '..., :2', '0', ':, ::2', ':, 1:')}] {s.pick('= 0', '*= 2', '+= 1')}",
        lambda: f"{name}[..., {e.integer(s)} % {CHANNELS}] = {e.constant(s)}",
    )


@rule(5)
def write_in_place(s: Scope) -> str:
    name = tensor_target(s)
    return in_place(s, name, s.variables[name])


@rule(3, is_top)
def alias(s: Scope) -> str:
    """Makes a second name or a view, perhaps on one side of a branch only, and then writes through one of the two."""
    base = s.target(Kind.SEQUENCE)
    kind, view = s.pick((Kind.SEQUENCE, base), (Kind.SEQUENCE, f"{base}.detach()"), (Kind.VECTOR, f"{base}[:, 0]"))
    if s.chance(0.3):
        view = f"{view} if {e.condition(s)} else {view}{s.pick('.clone()', ' * 2')}"
    name = s.declare(kind)
    written = s.pick(base, name)
    write = in_place(s, written, s.variables[written])
    return lines(f"{name} = {view}", suite(f"if {e.condition(s)}", write) if s.chance(0.4) else write)


@rule(1, lambda s: len(s.all_of(Kind.SEQUENCE)) > 1)
def swap(s: Scope) -> str:
    first, second = s.draft.random.sample(s.all_of(Kind.SEQUENCE), 2)
    s.draft.assigned |= {first, second}
    return f"{first}, {second} = {second}, {s.pick(first, f'{first} + {second}')}"


@rule(3)
def conditional_expression(s: Scope) -> str:
    name = tensor_target(s)
    return f"{name} = {e.transformed(s, name)} if {e.condition(s)} else {s.pick(name, f'-{name}')}"


@rule(1)
def unpack(s: Scope) -> str:
    name, left, right = tensor_target(s), s.name("left"), s.name("right")
    return lines(
        f"{left}, {right} = {name}.split([2, {CHANNELS - 2}], dim=-1)",
        f"{name} = torch.cat(({e.activation(s, right)}, {left}), dim=-1)",
    )


@rule(1, lambda s: not s.in_time_loop)
def select_by_mask(s: Scope) -> str:
    name, kept = tensor_target(s), s.name("kept")
    return lines(
        f"{kept} = {name}[{name} > {s.pick(0, 1, 3)}]",
        suite(
            "if " + s.pick("{}.numel() > 0", "len({})", "{}.shape[0] > 3").format(kept),
            f"{name} = {name} - {kept}.{s.pick('mean', 'max')}()",
        ),
    )


def combined(s: Scope, items: str) -> str:
    """Returns one vector made from a list of vectors that is not empty."""
    return s.pick(
        f"torch.stack({items}).mean(0)",
        f"torch.stack({items}, dim=1).amax(1)",
        f"sum({items})",
        f"sum({items}) / len({items})",
        f"{items}[-1] - 0.5 * {items}[0]",
    )


@rule(2, is_top)
def grow_list(s: Scope) -> str:
    items = s.name("parts", "outputs")
    start = f"{items} = [{e.vector(s)}, {e.layer(s, e.vector(s))}]"
    change = s.one_of(
        lambda: f"{items}.append({e.activation(s, e.vector(s))})",
        lambda: f"{items}.append({e.vector(s)})",
        lambda: f"{items}[0] = {items}[1] * {e.factor(s)}",
        lambda: f"{items}.{s.pick('pop', 'reverse')}()",
    )
    branch = suite(f"if {e.condition(s)}", change)
    return lines(start, branch, f"{s.declare(Kind.VECTOR)} = {combined(s, items)}")


@rule(2, is_top)
def fill_dict(s: Scope) -> str:
    table, key = s.name("features", "cache"), s.pick("main", "extra")
    start = f'{table} = {{"main": {e.vector(s)}}}'
    branch = suite(f"if {e.condition(s)}", f'{table}["{key}"] = {e.layer(s, e.vector(s))}')
    value = s.pick(
        f"sum({table}.values())",
        f'{table}.get("extra", {table}["main"])',
        f'{table}["main"] * len({table})',
        f'{table}["extra"] if "extra" in {table} else {table}["main"] * 2',
    )
    return lines(start, branch, f"{s.declare(Kind.VECTOR)} = {value}")


@rule(1.5, lambda s: s.has_self and not s.loops)
def look_up(s: Scope) -> str:
    """Uses a dynamic number as an index or a key."""
    name, key, linear = tensor_target(s), e.integer(s), f"nn.Linear({CHANNELS}, {CHANNELS})"

    def by_text() -> str:
        heads = s.attribute("heads", f'nn.ModuleDict({{"1": {linear}, "3": {linear}}})')
        return suite(f"if str({key}) in {heads}", f"{name} = {heads}[str({key})]({name})")

    def by_position() -> str:
        experts = s.attribute("experts", f"nn.ModuleList({linear} for _ in range(3))")
        return f"{name} = {experts}[{key} % 3]({name})"

    return s.one_of(
        lambda: f"{name} = {name} * (0.5, 1.5, 2.0)[{key} % 3]",
        lambda: f"{name} = {name} * {{1: 0.5, 2: 2.0, 16: 3.0}}.get({key}, 1.0)",
        lambda: suite(f"if {key} in {{1, 2, 32}}", f"{name} = {e.transformed(s, name)}"),
        by_position,
        by_text,
    )
