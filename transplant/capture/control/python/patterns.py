"""Rewrites a `match` statement as a chain of `if` statements. It is a part of `desugaring`.

    match n % 3:                        subject = n % 3
        case 0 | 1: f()                 if subject == 0 or subject == 1: f()
        case k if k < m: g()    ->      else:
        case _: h()                         k = subject
                                            if k < m: g()
                                            else: h()

Python still takes a sequence, a mapping or an object apart, in a `match` of one case that only names the parts. Each
part is then tested like a subject, so Python never compares a symbolic number by its identity or its type:

    case (True, int()):         ->      match subject:
                                            case (first, second): fits = True
                                        if fits and first is True and isinstance(second, int): ...

The hook for subjects, in `hooks`, refuses the values that Python cannot take apart during a trace.
"""

import ast
import copy
from collections.abc import Callable
from typing import NamedTuple

from transplant.capture.control.python.syntax import make_if, parse_statement


class _Check(NamedTuple):
    """The code that decides whether a pattern matches.

    Attributes:
        setup: The statements that run before the test. They bind none of the model's variables.
        test: The text of the condition, or None if the pattern matches everything.
        captures: For each name that the pattern binds, the variable that holds its value once the test has passed.
    """

    setup: list[ast.stmt]
    test: str | None
    captures: dict[str, str]


class MatchRewriter:
    """Rewrites `match` statements whose blocks are already desugared.

    Args:
        new_variable: Returns a name that the function does not use yet.
    """

    def __init__(self, new_variable: Callable[[], str]) -> None:
        self._new_variable = new_variable

    def rewrite(self, node: ast.Match) -> list[ast.stmt]:
        """Return the statements that replace a `match`. They evaluate its subject once."""
        subject = self._new_variable()
        later_cases: list[ast.stmt] = []
        for case in reversed(node.cases):
            later_cases = self._case(case, subject, later_cases)
        assignment = ast.Assign([ast.Name(subject, ast.Store())], node.subject)
        return [ast.copy_location(assignment, node), *later_cases]

    def _case(self, case: ast.match_case, subject: str, later_cases: list[ast.stmt]) -> list[ast.stmt]:
        """Return the statements that run this case if it applies, and `later_cases` otherwise.

        As in Python, names are bound once the whole pattern has matched, and stay bound if the guard then fails.
        """
        pattern = case.pattern
        setup, test, captures = self._check(pattern, subject)
        bindings = [parse_statement(f"{name} = {variable}", pattern) for name, variable in captures.items()]
        if case.guard is None:
            body = [*bindings, *case.body]
            return [*setup, *_only_if(test, body, later_cases, pattern)]
        if test is None:
            return [*setup, *bindings, ast.copy_location(ast.If(case.guard, case.body, later_cases), pattern)]
        # Both the test and the guard can lead to the later cases. A flag saves writing and tracing those twice.
        applies = self._new_variable()
        guard = ast.copy_location(ast.If(case.guard, [parse_statement(f"{applies} = True", pattern)], []), pattern)
        return [
            *setup,
            parse_statement(f"{applies} = False", pattern),
            make_if(test, [*bindings, guard], [], pattern),
            make_if(applies, case.body, later_cases, pattern),
        ]

    def _check(self, pattern: ast.pattern, subject: str) -> _Check:
        """Return the check of a pattern against the variable named `subject`."""
        match pattern:
            case ast.MatchValue(value=value):
                return _Check([], f"{subject} == {ast.unparse(value)}", {})
            case ast.MatchSingleton(value=constant):
                return _Check([], f"{subject} is {constant}", {})
            case ast.MatchAs(pattern=inner, name=name):
                check = self._check(inner, subject) if inner else _Check([], None, {})
                return check._replace(captures=check.captures | {name: subject}) if name else check
            case ast.MatchStar(name=name):
                return _Check([], None, {name: subject} if name else {})
            case ast.MatchOr():
                return self._check_alternatives(pattern, subject)
            case ast.MatchClass(cls=cls, patterns=[], kwd_patterns=[]):
                return _Check([], f"isinstance({subject}, {ast.unparse(cls)})", {})
        return self._check_parts(pattern, subject)

    def _check_alternatives(self, pattern: ast.MatchOr, subject: str) -> _Check:
        """Return the check of `a | b`. The first alternative that matches gives the captured values."""
        checks = [self._check(alternative, subject) for alternative in pattern.patterns]
        if not any(check.setup for check in checks):  # Nothing is taken apart, so each capture is the subject itself.
            return _Check([], " or ".join(check.test or "True" for check in checks), checks[0].captures)
        matched = self._new_variable()
        captures = {name: self._new_variable() for name in checks[0].captures}
        attempts: list[ast.stmt] = []
        for check in reversed(checks):
            copies = [parse_statement(f"{captures[name]} = {part}", pattern) for name, part in check.captures.items()]
            success = [*copies, parse_statement(f"{matched} = True", pattern)]
            attempts = [*check.setup, *_only_if(check.test, success, attempts, pattern)]
        return _Check([_reset([matched, *captures.values()], pattern), *attempts], matched, captures)

    def _check_parts(self, pattern: ast.pattern, subject: str) -> _Check:
        """Return the check of a sequence, mapping or class pattern: Python finds the parts, and each is checked."""
        fits, matched = self._new_variable(), self._new_variable()
        outline, parts = self._outline_of(pattern)
        checks = [self._check(inner, variable) for variable, inner in parts.items()]

        case = ast.match_case(outline, None, [parse_statement(f"{fits} = True", pattern)])
        taking_apart: ast.stmt = ast.copy_location(ast.Match(ast.Name(subject, ast.Load()), [case]), pattern)
        if isinstance(pattern, ast.MatchClass):  # Only `isinstance` knows the class that a traced value stands for.
            taking_apart = make_if(f"isinstance({subject}, {ast.unparse(pattern.cls)})", [taking_apart], [], pattern)
        testing = [parse_statement(f"{matched} = True", pattern)]
        for check in reversed(checks):
            testing = [*check.setup, *_only_if(check.test, testing, [], pattern)]
        setup = [_reset([fits, matched, *parts], pattern), taking_apart, make_if(fits, testing, [], pattern)]
        return _Check(setup, matched, {name: part for check in checks for name, part in check.captures.items()})

    def _outline_of(self, pattern: ast.pattern) -> tuple[ast.pattern, dict[str, ast.pattern]]:
        """Return a copy of a pattern that captures each part in a new variable, and the pattern of each variable."""
        parts: dict[str, ast.pattern] = {}

        def capture(inner: ast.pattern) -> ast.pattern:
            variable = self._new_variable()
            parts[variable] = inner
            named = ast.MatchStar(variable) if isinstance(inner, ast.MatchStar) else ast.MatchAs(None, variable)
            return ast.copy_location(named, inner)

        outline = copy.copy(pattern)
        assert isinstance(outline, ast.MatchSequence | ast.MatchMapping | ast.MatchClass)
        outline.patterns = list(map(capture, outline.patterns))
        if isinstance(outline, ast.MatchClass):
            outline.kwd_patterns = list(map(capture, outline.kwd_patterns))
        if isinstance(outline, ast.MatchMapping) and outline.rest:
            rest = self._new_variable()
            parts[rest] = ast.MatchAs(None, outline.rest)
            outline.rest = rest
        return outline, parts


def _only_if(test: str | None, body: list[ast.stmt], orelse: list[ast.stmt], location: ast.AST) -> list[ast.stmt]:
    """Return `body` under the test of a `_Check`, or by itself if that check has no test."""
    return body if test is None else [make_if(test, body, orelse, location)]


def _reset(variables: list[str], location: ast.AST) -> ast.stmt:
    """Build the statement that sets variables to False, so that a loop around it need not carry their old values."""
    return parse_statement(" = ".join([*variables, "False"]), location)
