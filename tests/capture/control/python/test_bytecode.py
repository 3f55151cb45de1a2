"""What a running frame is about to do, read from its bytecode."""

import logging
import sys

import pytest
import torch

from transplant.capture.control.python import bytecode

pytestmark = pytest.mark.unit


def in_a_handler():
    return bytecode.swallows_input_errors(sys._getframe(1))


def handled_by(clauses):
    names = {"in_a_handler": in_a_handler, "torch": torch}
    exec(f"def f():\n  try:\n    return in_a_handler()\n  {clauses}", names)
    return names["f"]()


@pytest.mark.parametrize(
    ("clauses", "expected"),
    [
        ("except RuntimeError: pass", True),
        ("except: return 1", True),
        ("except (KeyError, torch.linalg.LinAlgError) as e: print(e)", True),
        ("except KeyError: pass\n  except IndexError: pass", True),
        ("except Exception as e:\n    if 'memory' not in str(e): raise", True),
        ("except (TypeError, ImportError): pass", False),
        ("except torch.OutOfMemoryError: pass", False),
        ("except Exception as e: raise ValueError('no') from e", False),
        ("finally: print", False),
    ],
)
def test_which_handlers_swallow_an_operators_error(clauses, expected):
    assert handled_by(clauses) is expected


class Number:
    def __format__(self, form=""):
        frame = sys._getframe(1)
        self.is_for_a_message = bytecode.builds_a_message(frame.f_code, frame.f_lasti)
        return "1"

    __str__ = __format__


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("print(f'{n} items')", True),
        ("logging.getLogger().debug('got ' + str(n))", True),
        ("torch._assert(True, 'got {}'.format(n))", True),
        ("key = f'task{n}'", False),
        ("print({'1': 0}[str(n)])", False),
        ("torch.log(torch.ones(len(f'{n}')))", False),
    ],
)
def test_which_text_is_only_a_message(statement, expected):
    exec(statement, {"n": (number := Number()), "torch": torch, "logging": logging})
    assert number.is_for_a_message is expected
