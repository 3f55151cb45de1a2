"""A desugared function does what the original does, and has only the simpler statements."""

import ast
import textwrap

import pytest

from transplant.capture.control.python.desugaring import Desugarer

pytestmark = pytest.mark.unit

# Each is the body of `f(n, log)`.
PROGRAMS = {
    "return_and_else": """
        for i in range(5):
            if i == n: return "found", i
            if i * 2 == n - 5: break
            log.append(i)
        else:
            log.append("else")
        return "end"
    """,
    "nested_loops": """
        for i in range(3):
            for j in range(3):
                if i * j == n: return i, j
                if i + j == n - 3: break
            else:
                if i == n - 8: break
                continue
            log.append(i)
        else:
            log.append("else")
    """,
    "endless_loop": """
        while True:
            n -= 3
            if n == 0: return "zero"
            if n < 0: return n
    """,
    "break_in_a_handler": """
        for i in range(3):
            try:
                log.append(1 // (i - n))
            except ZeroDivisionError:
                break
            finally:
                if i == n - 5: break
        else:
            log.append("else")
    """,
    "early_returns": "".join(f"log.append({i})\nif n == {i}: return {i} * len(log)\n" for i in range(8)) + "return -1",
    "assert_and_annotation": """
        half: int = n // 2
        unset: int
        assert half != 3, "three"
        return half
    """,
    "match_captures_and_guards": """
        k = j = "unset"
        match log.append("subject") or n:
            case 0 | -1: return "zero"
            case (1 | 2 | 3) as j if log.append(j) or j > 2: assert j != 3, "three"
            case k if k % 2: log.append("odd")
            case 4 | _ if n < 8: log.append("small")
        return k, j
    """,
    "match_parts": """
        a = b = "unset"
        subjects = [(1, 2), (1, 3), [4, [5, 6, 7]], {"k": 1, "l": 2}, {"k": 2}, 2j, 3 + 1j, True, 1, None, "ab", (0, 9)]
        match subjects[n]:
            case (a, 2) | (0, a): log.append("pair")
            case [_, [a, *b]]: log.append("nested")
            case {"k": 1 as a, **b}: log.append("mapping")
            case complex(real=0, imag=a) | bool(a): log.append("class")
            case int() | None: log.append("plain")
        return a, b
    """,
    "match_with_jumps": """
        for i in range(4):
            match n - i:
                case 1: continue
                case 3: break
                case 7: return i
            log.append(i)
        else:
            log.append("else")
    """,
    "print_with_effects": """
        log += [1, 2]
        print(log.pop(), half := n // 2)
        return half
    """,
}


def parsed(body):
    return ast.parse("def f(n, log):\n" + textwrap.indent(textwrap.dedent(body), "    "))


def desugared(body):
    tree = parsed(body)
    tree.body[0].body = Desugarer().function_body(tree.body[0].body)
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.FunctionDef) and not node.body:  # Only the interpreter takes an empty block.
            node.body = [ast.Pass()]
    return ast.fix_missing_locations(tree)


def outcomes(tree):
    exec(compile(tree, "<program>", "exec"), names := {})
    for n in range(12):
        log = []
        try:
            yield names["f"](n, log), log
        except AssertionError as error:
            yield str(error), log


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_behaviour_stays(name):
    assert list(outcomes(desugared(PROGRAMS[name]))) == list(outcomes(parsed(PROGRAMS[name])))


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_simple_statements_are_left(name):
    for node in ast.walk(desugared(PROGRAMS[name])):
        assert not isinstance(node, ast.Assert | ast.AnnAssign)
        if isinstance(node, ast.For | ast.While):
            assert not node.orelse and not any(isinstance(inner, ast.Return) for inner in ast.walk(node))


def test_a_long_chain_of_early_returns_ends_in_one_statement():
    *steps, last = desugared(PROGRAMS["early_returns"]).body[0].body
    assert not any(isinstance(node, ast.Return) for step in steps for node in ast.walk(step))
    assert sum(isinstance(node, ast.Return) for node in ast.walk(last)) == 9


@pytest.mark.parametrize(
    ("arguments", "is_kept"),
    [("x.shape, x.max().item()", False), ("x.__len__()", False), ("x.add_(1)", True), ("self.tick()", True)],
)
def test_a_print_is_dropped_unless_its_arguments_may_change_something(arguments, is_kept):
    assert ("print" in ast.unparse(desugared(f"print({arguments})"))) is is_kept
