import random
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from transplant._support import patches

pytestmark = pytest.mark.unit


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Greeter:
    def greet(self):
        return "original"


class Child(Greeter):
    pass


def test_a_method_is_replaced_on_this_thread_only():
    with patches.patched(Child, "greet", lambda self: "patched"):
        assert Child().greet() == "patched"
        assert on_another_thread(lambda: Child().greet()) == "original"
        assert Greeter().greet() == "original"
    assert "greet" not in vars(Child)


def test_a_builtin_is_replaced_in_one_namespace_and_removed_after_an_error():
    namespace = {}
    with pytest.raises(KeyError), patches.patched(namespace, "len", lambda thing: -1):
        assert namespace["len"]([]) == -1
        assert on_another_thread(lambda: namespace["len"]([])) == 0
        raise KeyError
    assert namespace == {}


def test_a_copy_of_a_patch_becomes_the_original():
    module = types.SimpleNamespace(answer=lambda: 1)
    with patches.patched(module, "answer", lambda: 2):
        copied = module.answer
        assert copied() == 2
    assert copied() == 1


def scaled(x, factor=2, *, offset=1):
    return x * factor + offset


def test_redirecting_reaches_earlier_imports():
    imported = scaled
    with patches.redirected(scaled, lambda x: -x):
        assert imported(3) == -3
        assert on_another_thread(lambda: imported(3)) == 7
    assert imported(3) == 7


def test_reads_are_reported_and_writes_kept():
    greeter, readers = Greeter(), []
    with patches.reads_reported(Greeter, "mood", readers.append):
        greeter.mood = "glad"
        assert on_another_thread(lambda: greeter.mood) == "glad"
        assert readers == []
        assert greeter.mood == "glad"
    assert greeter.mood == "glad"
    assert readers == [greeter]


def test_only_this_threads_warnings_are_ignored():
    with warnings.catch_warnings(record=True, action="always") as caught, patches.warnings_ignored():
        warnings.warn("mine", stacklevel=1)
        on_another_thread(lambda: warnings.warn("theirs", stacklevel=1))
    assert [str(warning.message) for warning in caught] == ["theirs"]


def test_the_callers_random_generator_does_not_advance():
    before = random.getstate()
    with patches.caller_undisturbed():
        assert random.random() != random.random()
    assert random.getstate() == before
