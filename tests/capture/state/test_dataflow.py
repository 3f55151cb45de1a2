"""Taints and fingerprints of a graph that is being traced."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from transplant.capture.state.dataflow import EARLIER_VALUE, INPUT, Dataflow

pytestmark = pytest.mark.unit


def provenances(*computations):
    """Trace each function of an input and a value from an earlier call, and return the provenances of their results."""
    found = []

    def trace(x):
        dataflow = Dataflow([x])
        for compute in computations:
            found.append(dataflow.provenance_of(compute(x.clone(), EARLIER_VALUE(torch.ones(2), "kept"))))
        return x

    make_fx(trace, tracing_mode="fake")(torch.ones(2))
    return found


def read_through_an_earlier_view(x, kept):
    view = x[:1]
    x.add_(kept)
    return view


@pytest.mark.parametrize(
    ("compute", "sources"),
    [
        (lambda x, kept: x * kept, {INPUT, "kept"}),
        (lambda x, kept: torch.ones_like(x) * kept, {"kept"}),
        (lambda x, kept: kept.copy_(x), {INPUT}),
        (lambda x, kept: kept[:1].copy_(x[:1]), {INPUT, "kept"}),
        (read_through_an_earlier_view, {INPUT, "kept"}),
    ],
)
def test_sources(compute, sources):
    assert provenances(compute)[0].sources == sources


def test_fingerprints_are_equal_for_the_same_steps_apart_from_added_zeros():
    plain, from_zeros, other = provenances(
        lambda x, _: x.sin() * 2, lambda x, _: torch.zeros(2) * 0.5 + x.sin() * 2, lambda x, _: x.sin() * 3
    )
    assert plain.fingerprint == from_zeros.fingerprint != other.fingerprint


def test_a_cached_table_has_the_outline_of_a_computed_one():
    computed, cached = provenances(lambda x, _: x + torch.arange(2).cos(), lambda x, kept: x + kept)
    assert computed.fingerprint != cached.fingerprint
    assert computed.outline == cached.outline
