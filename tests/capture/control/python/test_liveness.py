"""Which variables are still read after a statement."""

import ast

import pytest

from transplant.capture.control.python.liveness import Liveness

pytestmark = pytest.mark.unit


def analyzed(text):
    body = ast.parse(text).body
    return Liveness(body), body


@pytest.mark.parametrize(
    ("rest", "live"),
    [
        ("return a", "a"),
        ("a = b\nreturn a", "b"),
        ("a += 1", "a"),
        ("a[i] = b", "abi"),
        ("if c: a = b\nreturn a", "abc"),
        ("if c: a = b\nelse: a = d\nreturn a", "bcd"),
        ("return a\nreturn b", "a"),
        ("return [a + b for a in c]", "bc"),
        ("return [a for a in a]", "a"),
        ("for a in b: pass\nreturn a", "ab"),
        ("try: a = b\nexcept: pass\nreturn a", "ab"),
        ("a = 1\nf = lambda b: a + b", "a"),
    ],
)
def test_what_the_rest_of_a_function_reads(rest, live):
    liveness, body = analyzed(f"pass\n{rest}")
    assert liveness.after[body[0]] == set(live)


def test_a_loop_keeps_what_its_next_iteration_reads():
    liveness, (loop, _) = analyzed("for t in ts:\n  new = h + t\n  h = new\n  last = new\nreturn last")
    assert liveness.read_first[loop] == {"h"}
    assert liveness.after[loop.body[-1]] == liveness.between_iterations[loop] == {"h", "last"}


def test_a_break_skips_what_only_the_loop_reads():
    liveness, (loop, _) = analyzed("while c:\n  if d:\n    pass\n    break\n  c = e\nreturn a")
    assert liveness.after[loop.body[0].body[0]] == {"a"}


def test_a_finally_clause_reads_after_a_return():
    assert analyzed("try: return a\nfinally: b.close()")[0].everywhere == {"b"}
