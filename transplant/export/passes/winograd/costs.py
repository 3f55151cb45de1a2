"""Chooses the tiles by arithmetic and memory traffic, never by a timing: one model always gives one file.

Costs are in multiply-adds. The constants lie between XNNPACK's on server cores with AVX2 and with AVX-512.
"""

import itertools
from typing import NamedTuple

from transplant.export.passes.winograd.tiles import Axis, Tiling, tiling

MAX_GAIN = 12  # times the direct sum's rounding error
WORTH_IT = 0.9  # of the direct convolution's cost
_SIZES, _MAX_TAPS = range(2, 8), 11
_PACKING = 25  # a weight
_WEIGHT = 20  # fetching a weight, which no cache holds from one call to the next
_MOVE, _FAR_MOVE, _CACHED = 12, 24, 2**18  # moving an activation within a core's cache, or beyond; what that holds
_ROWS = 7  # that a kernel computes at once
_OPERATOR = 130_000  # starting one
_GATHERED_MOVE, _GATHERED_START = 27, 6_000_000  # in TensorFlow, for an activation and for all operators


class Choice(NamedTuple):
    """Without `rows`, that axis keeps its direct sum."""

    rows: Tiling | None
    columns: Tiling


def cheapest_gathered(rows: Axis, columns: Axis, inputs: int, outputs: int) -> Choice | None:
    """In TensorFlow, where oneDNN packs the weights anew on every call."""

    def cost(down: Tiling, across: Tiling) -> int:
        tiles, products = down.tiles * across.tiles, down.products * across.products
        seen, size = down.reading.shape[1] * across.reading.shape[1], down.size * across.size
        moved = (seen + products) * inputs + (products + 3 * size) * outputs
        transforms = products * (seen * inputs + size * outputs)
        by_tile = transforms + _GATHERED_MOVE * moved
        return int(products * inputs * outputs * (tiles + _PACKING) + tiles * by_tile + _GATHERED_START)

    best = min(_pairs(rows, columns), key=lambda pair: cost(*pair), default=None)
    direct = rows.outputs * columns.outputs * rows.taps * columns.taps * inputs * outputs
    return Choice(*best) if best and cost(*best) < WORTH_IT * direct else None


def _tilings(axis: Axis) -> list[Tiling]:
    tilings = [tiling(axis, size) for size in _SIZES if axis.stride < axis.taps <= _MAX_TAPS]
    return [one for one in tilings if one.gain <= MAX_GAIN]


def _pairs(rows: Axis, columns: Axis) -> list[tuple[Tiling, Tiling]]:
    return [(a, b) for a, b in itertools.product(_tilings(rows), _tilings(columns)) if a.gain * b.gain <= MAX_GAIN]


def cheapest(rows: Axis, columns: Axis, inputs: int, outputs: int) -> Choice | None:
    """For a convolution of these channels; None where the direct one is about as quick."""
    costs = [(_along_rows(rows, one, inputs, outputs), Choice(None, one)) for one in _tilings(columns)]
    costs += [(_in_both(*pair, inputs, outputs), Choice(*pair)) for pair in _pairs(rows, columns)]
    cost, choice = min(costs, key=lambda pair: pair[0], default=(0, None))
    direct = _product(rows.outputs * columns.outputs, rows.taps * columns.taps * inputs * outputs)
    return choice if cost < WORTH_IT * direct else None


def _product(pixels: int, weights: int) -> int:
    return weights * (_filled(pixels) + _WEIGHT)


def _filled(rows: int) -> int:
    return rows + -rows % _ROWS


def _moves(*sizes: int) -> int:
    return sum(_OPERATOR + size * (_MOVE if size <= _CACHED else _FAR_MOVE) for size in sizes)


def _transform(rows: int, depth: int, vectors: int) -> int:
    """A small matrix times activations, which are packed first."""
    return _filled(rows) * depth * vectors + _moves(depth * vectors, rows * vectors)


def _along_rows(rows: Axis, columns: Tiling, inputs: int, outputs: int) -> int:
    tiles = rows.outputs * columns.tiles
    is_cropped = columns.axis.outputs % columns.size > 0
    return (
        _transform(columns.tiles * columns.products, columns.axis.length, rows.length * inputs)
        + _product(tiles, columns.products * rows.taps * inputs * outputs)
        + _transform(columns.size, columns.products, tiles * outputs)
        + _moves(*[tiles * columns.size * outputs] * (2 + is_cropped))
    )


def _in_both(rows: Tiling, columns: Tiling, inputs: int, outputs: int) -> int:
    tiles, products, size = rows.tiles * columns.tiles, rows.products * columns.products, rows.size * columns.size
    is_cropped = any(one.axis.outputs % one.size for one in (rows, columns))
    lines, width = rows.tiles * rows.products, columns.axis.length
    return (
        _transform(lines, rows.axis.length, width * inputs)
        + _transform(columns.products * _filled(columns.tiles), width, lines * inputs)
        + _product(tiles, products * inputs * outputs)
        + _transform(size, products, tiles * outputs)
        + _moves(*[tiles * size * outputs] * (3 + is_cropped))
    )
