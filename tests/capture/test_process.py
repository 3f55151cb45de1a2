"""A conversion leaves the rest of the process alone."""

import logging
import random
import sys
import threading
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers.conversion_checks import Net, function
from torch import nn

import transplant
from transplant._support import patches

X = torch.randn(2, 5)


def in_another_thread(run):
    results = []
    thread = threading.Thread(target=lambda: results.append(run()))
    thread.start()
    thread.join()
    return results[0]


class Base:
    def name(self):
        return "own"


class Derived(Base):
    pass


@pytest.mark.parametrize("owner", [Base, Derived, Derived()])
def test_a_patch_acts_on_one_thread_and_is_undone(owner):
    instance, before = owner if isinstance(owner, Base) else Derived(), dict(vars(owner))
    with patches.patched(owner, "name", lambda *_: "patched"):
        assert (instance.name(), in_another_thread(lambda: instance.name())) == ("patched", "own")
    assert dict(vars(owner)) == before


def test_other_threads_keep_their_warnings():
    with warnings.catch_warnings(record=True, action="always") as seen, patches.warnings_ignored():
        warnings.warn("ours", stacklevel=1)
        in_another_thread(lambda: warnings.warn("theirs", stacklevel=1))
    assert [str(warning.message) for warning in seen] == ["theirs"]


def test_another_thread_keeps_its_own_libraries(tmp_path):
    def bystander():
        with torch.autocast("cpu", torch.bfloat16):
            return (X @ X.T).dtype, type(np.random.uniform()), logging.root.isEnabledFor(logging.ERROR)

    def run(m, x):
        check(in_another_thread(bystander))
        return m.fc(x)

    def check(seen):
        assert seen == (torch.bfloat16, float, True)

    model = Net(run, fc=nn.Linear(5, 3))
    before = random.getstate(), torch.get_rng_state().tolist(), list(logging.root.handlers)
    transplant.convert(model, (X,)).save(tmp_path / "saved")
    assert before == (random.getstate(), torch.get_rng_state().tolist(), logging.root.handlers)


def test_a_rare_draw_is_no_constant():
    model = transplant.convert(function(lambda x: -x if random.randint(0, 9) == 0 else x * 1), (X[:1],)).model
    share = np.mean([model(np.ones((1, 5), "float32"))[0, 0] < 0 for _ in range(300)])
    assert 0.02 < share < 0.25


@pytest.mark.parametrize("draw", [lambda: random.betavariate(2, 3), np.random.default_rng(0).random])
def test_other_draws_are_refused_even_where_the_example_makes_none(draw):
    with pytest.raises(transplant.UnsupportedError, match="draws random numbers"):
        transplant.convert(function(lambda x: x * draw() if x.sum() > 99 else x), (X,))


def test_export_of_a_layer_that_calls_tf_random_with_options(tmp_path):
    def noisy(x):
        return x + tf.random.normal(tf.shape(x), stddev=0.1) * tf.random.uniform([], -1, 1, x.dtype)

    model = keras.Sequential([keras.Input((5,)), keras.layers.Lambda(noisy)])
    assert transplant.export_model(model, tmp_path / "m.tflite").passed


def test_a_module_that_forward_imports_stays_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    modules = sys.modules

    def run(x):
        import colorsys

        return x * colorsys.ONE_THIRD if "colorsys" in modules else x

    transplant.convert(function(run), (torch.randn(2, 3),))
    assert "colorsys" in sys.modules


def test_the_callers_default_device_neither_applies_nor_changes():
    model = Net(lambda m, x: m.fc(x) + torch.arange(3), fc=nn.Linear(5, 3))
    torch.set_default_device("meta")  # It stands for a GPU, which few machines have.
    try:
        result = transplant.convert(model, (X,))
        assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)
    np.testing.assert_allclose(result.model(X.numpy()), model(X).detach(), atol=1e-5)
