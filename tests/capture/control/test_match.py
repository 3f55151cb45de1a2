"""Python's `match` on dynamic sizes and on values."""

import pytest
import torch
from helpers.control_checks import follows
from helpers.conversion_checks import function

import transplant
from transplant.errors import TransplantError

SHAPES = [("n", "width")]
SIZES = ((2, 4), (1, 3), (1, 5), (3, 5), (2, 6), (2, 7), (1, 8))
SAMPLES = [torch.randn(size, generator=torch.Generator().manual_seed(0)) for size in SIZES]
VALUES = [*SAMPLES, *(-x for x in SAMPLES)]


def remainder(x):
    match x.shape[1] % 4:
        case 0 | 1:
            return x + 1
        case left if left > x.shape[0]:
            return x * left
        case _:
            return -x


def failed_guard_keeps_its_capture(x):
    left = 9
    match x.shape[1] % 3:
        case "none" | None | True:
            x = x * 0
        case (1 | 2) as left if x.sum() > 0:
            x = x.sin()
    return x * left


def truth_value(x):
    match x.sum().item() > 0:
        case True:
            return x + 1
        case 0:
            return x * 3
    return -x


def tensor_subject(x):
    match x[0].argmax():
        case 0 | 2:
            return x.cos()
        case index:
            return x * index


def loop_in_a_case(x):
    match x.shape[1] % 3:
        case 0:
            for i in range(x.shape[1]):
                x = x + i
    return x


def jumps_in_a_loop(x):
    for i in range(x.shape[1]):
        match i % 3, x.shape[0]:
            case 0, _:
                continue
            case 2, rows if rows > 1:
                break
        x = x + i
    return x


def tuple_of_conditions(x):
    match x.shape[1] > 4, x.shape:
        case True, (1, width):
            return x * width
        case False, _:
            return x + 1
    return -x


def class_of_a_size(x):
    match x.shape[1]:
        case float() | list([_]):
            return x + 1
        case int() as width:
            return x * width
    return -x


CASES = [
    *(remainder, failed_guard_keeps_its_capture, truth_value, tensor_subject),
    *(loop_in_a_case, jumps_in_a_loop, tuple_of_conditions, class_of_a_size),
]


@pytest.mark.parametrize("case", CASES)
def test_every_case_is_converted(case, tmp_path):
    follows(tmp_path, function(case), *VALUES, shapes=SHAPES)


def dynamic_length(x):
    match x.unbind(1):
        case [_, _, _]:
            return x + 1
    return -x


def class_with_an_argument(x):
    match x.shape[1]:
        case int(width):
            return x * width
    return -x


@pytest.mark.parametrize(
    ("case", "message"), [(dynamic_length, "sequence of dynamic length"), (class_with_an_argument, "class pattern")]
)
def test_what_python_cannot_take_apart_is_refused_with_its_line(case, message):
    with pytest.raises(TransplantError, match=message) as refusal:
        transplant.convert(function(case), (VALUES[0],), SHAPES)
    assert f"test_match.py:{case.__code__.co_firstlineno + 2}" in str(refusal.value)


def scale_for(width):
    match width:
        case int() if width == 77:
            return 2
    return 3


def test_a_rare_case_in_a_helper_that_calls_no_operator(tmp_path):
    follows(tmp_path, function(lambda x: x * scale_for(x.shape[1])), VALUES[0], torch.ones(2, 77), shapes=SHAPES)
