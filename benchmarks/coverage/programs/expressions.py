"""Random expressions of each type. Here and in the statements' modules, `s` is the scope that is being written."""

from benchmarks.coverage.programs.scope import CHANNELS, Kind, Scope

TIME_THRESHOLDS = (1, 2, 4, 8, 12, 16, 32, 64, 128, 256)


def constant(s: Scope) -> str:
    return s.pick("0.1", "0.25", "0.5", "0.9", "1.5", "2", "3")


def sequence(s: Scope) -> str:
    return s.read(Kind.SEQUENCE)


def vector(s: Scope) -> str:
    """Returns a variable or a reduction over time. Some results are views of a sequence."""
    if s.all_of(Kind.VECTOR) and s.chance(0.7):
        return s.read(Kind.VECTOR)
    if s.has_inputs and s.chance(0.1):
        return s.input("context", "batch", CHANNELS)
    return sequence(s) + s.pick(
        ".mean(1)", ".mean(dim=1)", ".amax(1)", ".sum(1)", "[:, 0]", "[:, -1]", ".max(1).values"
    )


def tensor(s: Scope) -> str:
    return s.read(s.pick(*(kind for kind in (Kind.SEQUENCE, Kind.VECTOR) if s.all_of(kind))))


def magnitude(s: Scope) -> str:
    """Returns a scalar tensor that is not negative."""
    return tensor(s) + s.pick(".abs().max()", ".abs().mean()", ".std()", ".norm()", ".pow(2).mean()")


def scalar(s: Scope) -> str:
    if s.all_of(Kind.SCALAR) and s.chance(0.6):
        return s.read(Kind.SCALAR)
    if s.chance(0.5):
        return magnitude(s)
    return tensor(s) + s.pick(".mean()", ".max()", ".min()", ".sum()")


def length(s: Scope) -> str:
    return sequence(s) + s.pick(".shape[1]", ".size(1)", ".shape[-2]")


def batch(s: Scope) -> str:
    return s.pick("{}.shape[0]", "{}.size(0)", "len({})").format(tensor(s))


def mode(s: Scope) -> str:
    """Returns a Python int from 0 to 4, which comes from an input."""
    return s.pick("{}.item()", "int({})").format(s.input("mode"))


def integer(s: Scope) -> str:
    """Returns a Python int that is not negative."""
    if s.all_of(Kind.INTEGER) and s.chance(0.7):
        return s.read(Kind.INTEGER)
    return s.one_of(
        lambda: length(s),
        lambda: batch(s),
        lambda: f"({length(s)} // {s.pick(2, 3, 8)})",
        lambda: f"min({length(s)}, {s.pick(3, 10, 100)})",
        lambda: f"int(({tensor(s)} > {constant(s)}).sum())",
        lambda: f"{vector(s)}[0].argmax().item()",
        lambda: f"math.ceil({length(s)} / {s.pick(2, 4, 10)})",
        lambda: mode(s) if s.has_inputs else length(s),
    )


def number(s: Scope) -> str:
    """Returns a Python float."""
    if s.all_of(Kind.FLOAT) and s.chance(0.7):
        return s.read(Kind.FLOAT)
    return s.one_of(
        lambda: f"{scalar(s)}.item()",
        lambda: f"float({scalar(s)})",
        lambda: f"{s.pick('min', 'max')}({scalar(s)}.item(), {s.pick('0.5', '1.0', '4.0')})",
        lambda: f"max(0.0, min(1.0, {scalar(s)}.item()))",
        lambda: f"math.{s.pick('sqrt', 'log')}({length(s)})",
        lambda: f"{length(s)} ** -0.5",
        lambda: f"(1 / ({integer(s)} + 1))",
    )


def factor(s: Scope) -> str:
    """Returns something that broadcasts with any tensor."""
    names = [name for kind in (Kind.SCALAR, Kind.FLOAT, Kind.INTEGER) for name in s.all_of(kind)]
    if names and s.chance(0.6):
        return s.pick(*names)
    return s.one_of(lambda: constant(s), lambda: constant(s), lambda: number(s), lambda: f"{scalar(s)}.tanh()")


def value_condition(s: Scope) -> str:
    return s.one_of(
        lambda: f"{magnitude(s)} {s.pick('>', '>', '>=')} {s.pick(1, 2, 5, 10, 50, 500)}",
        lambda: f"{magnitude(s)} < {s.pick(0.01, 0.05, 0.5, 2)}",
        lambda: f"{scalar(s)} {s.pick('>', '<')} {s.pick(0, 0, 0.5, -1, 3, 20)}",
        lambda: f"{number(s)} {s.pick('>', '<=')} {s.pick(0.3, 0.75, 2.5)}",
        lambda: f"({tensor(s)} {s.pick('> 0', '< 0', '> 4', '< -30', '== 0')}).{s.pick('any', 'all')}()",
        lambda: f"{scalar(s)} > {vector(s)}.{s.pick('mean', 'max')}() + {constant(s)}",
    )


def size_condition(s: Scope) -> str:
    return s.one_of(
        lambda: f"{length(s)} {s.pick('>', '>', '>=', '<', '<=')} {s.pick(*TIME_THRESHOLDS[1:])}",
        lambda: f"{length(s)} {s.pick('>', '==', '!=')} {s.pick(*TIME_THRESHOLDS)}",
        lambda: f"{length(s)} % {s.pick(2, 3, 4, 8)}{s.pick('', ' == 0', ' == 1')}",
        lambda: f"{batch(s)} {s.pick('== 1', '> 1', '> 4', '>= 16')}",
        lambda: f"{sequence(s)}.numel() > {s.pick(100, 1000, 4096)}",
    )


def _simple_condition(s: Scope) -> str:
    if s.all_of(Kind.FLAG) and s.chance(0.6):
        return s.pick("", "not ") + s.read(Kind.FLAG)
    if s.chance(0.5 if s.all_of(Kind.INTEGER) else 0.1):
        return f"{integer(s)} {s.pick('== 0', '== 2', '> 1', '> 20', '% 2 == 0', '% 3 == 1', 'in (1, 3)')}"
    return value_condition(s) if s.chance(0.6) else size_condition(s)


def condition(s: Scope) -> str:
    if s.chance(0.15):
        return f"{_simple_condition(s)} {s.pick('and', 'or', 'and not')} {_simple_condition(s)}"
    return _simple_condition(s)


def activation(s: Scope, operand: str) -> str:
    return s.pick("torch.tanh({})", "F.relu({})", "torch.sigmoid({})", "F.silu({})", "F.leaky_relu({}, 0.1)").format(
        operand
    )


def layer(s: Scope, operand: str) -> str:
    if not s.has_self:
        return activation(s, operand)
    if s.chance(0.2):
        return f"{s.attribute('norm', f'nn.LayerNorm({CHANNELS})')}({operand})"
    return f"{s.attribute('fc', f'nn.Linear({CHANNELS}, {CHANNELS})')}({operand})"


def partner(s: Scope, kind: Kind) -> str:
    """Returns a tensor that broadcasts to the shape of that kind."""
    if kind is Kind.VECTOR:
        return vector(s)
    if len(s.all_of(Kind.SEQUENCE)) > 1 and s.chance(0.6):
        return sequence(s)
    return vector(s) + s.pick(".unsqueeze(1)", "[:, None]")


def transformed(s: Scope, name: str, kind: Kind | None = None) -> str:
    """Returns a new tensor of the same shape, computed from `name`."""
    kind = kind or s.variables[name]
    return s.one_of(
        lambda: f"{name} {s.pick('*', '+', '-')} {factor(s)}",
        lambda: f"{name} * {factor(s)}",
        lambda: activation(s, name),
        lambda: layer(s, name),
        lambda: f"{name} + {activation(s, layer(s, name))}",
        lambda: f"{name} {s.pick('+', '-')} {constant(s)} * {partner(s, kind)}",
        lambda: f"{name} * {partner(s, kind)}.sigmoid()",
        lambda: f"{name} / ({magnitude(s)} + {s.pick('1', '1e-3')})",
        lambda: name + s.pick(".clamp(-2, 2)", ".flip(1)", ".roll(1, 1)", ".softmax(-1)", ".cumsum(1)", ".abs()"),
        lambda: f"torch.where({name} > {constant(s)}, {name}, {name} * {constant(s)})",
    )


def of_kind(s: Scope, kind: Kind) -> str:
    match kind:
        case Kind.SEQUENCE:
            return transformed(s, sequence(s))
        case Kind.VECTOR:
            return vector(s)
        case Kind.SCALAR:
            return scalar(s)
        case Kind.INTEGER:
            return integer(s)
        case Kind.FLOAT:
            return number(s)
        case Kind.FLAG:
            return condition(s)


def result(s: Scope, kind: Kind) -> str:
    """Returns a tensor of that kind which depends on each variable that was assigned, so that no statement is dead."""
    terms, factors = [], []
    for name, own in s.variables.items():
        if name not in s.draft.assigned or name in s.counters:
            continue
        if own is kind:
            terms.append(name)
        elif own is Kind.SEQUENCE:
            terms.append(f"{name}.mean(1)")
        elif own is Kind.VECTOR:
            terms.append(f"{name}.unsqueeze(1)")
        elif own is Kind.FLAG:
            factors.append(f"(2 if {name} else 1)")
        else:
            factors.append(f"(1 + {name})")
    if not set(terms) & set(s.all_of(kind)) and (kind is Kind.SEQUENCE or not terms):
        terms.insert(0, sequence(s) if kind is Kind.SEQUENCE else vector(s))
    return " + ".join([" * ".join([terms[0], *factors]), *terms[1:]])
