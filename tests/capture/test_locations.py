"""Whose code a frame belongs to is decided by the package's root folder and by decorators, never by a file's name."""

import importlib.util
import json
import os
import shutil

import pytest
import torch

import transplant
from transplant.capture import locations

pytestmark = pytest.mark.unit

ROOT = transplant.__path__[0]
OUR_FILE = os.path.join(ROOT, "some", "new", "folder", "renamed.py")


def defined_in(file, source, **names):
    """Return the function `f` that the source defines, as if the source were in that file."""
    exec(compile(source, file, "exec"), names)
    return names["f"]


def caught(function, *args):
    with pytest.raises(Exception) as info:
        function(*args)
    return info.value


@pytest.mark.parametrize(
    ("file", "is_from_user_code"),
    [
        (OUR_FILE, False),
        (transplant.__file__, False),
        (torch.nn.modules.linear.__file__, False),
        (json.__file__, False),
        ("<frozen importlib._bootstrap>", False),
        ("<eval_with_key>.3", False),
        (os.path.join(f"{ROOT}_models", "net.py"), True),
        (os.path.join(f"{torch.__path__[0]}vision", "resnet.py"), True),
        (os.path.join(os.path.dirname(os.__file__), "site-packages", "timm", "vit.py"), True),
        ("<stdin>", True),
        (__file__, True),
    ],
)
def test_whose_file_it_is(file, is_from_user_code):
    assert locations.is_user_file(file) is is_from_user_code


def test_the_package_root_does_not_depend_on_where_this_module_lies(tmp_path):
    spec = importlib.util.spec_from_file_location("moved", shutil.copy(locations.__file__, tmp_path))
    moved = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(moved)
    assert not moved.is_user_file(transplant.__file__)
    assert moved.is_user_file(str(tmp_path / "net.py"))


def test_the_models_frames_start_at_the_marked_function_in_any_file():
    def forward():
        return locations.here()

    source = "def f(model): return model()"
    assert defined_in(os.path.join(ROOT, "capture", "module", "flatten.py"), source)(forward) == ""
    entry = locations.model_entry(defined_in(OUR_FILE, "def f(module): return module()"))
    assert entry(forward) == f"{__file__}:{forward.__code__.co_firstlineno + 1} `return locations.here()`"


def test_only_a_marked_function_passes_its_callers_request_on():
    unmarked = defined_in(OUR_FILE, "def f(): return locations.is_called_by_user()", locations=locations)
    marked = defined_in(OUR_FILE, "def f(x=0): return locations.is_called_by_user()", locations=locations)
    assert not unmarked()
    assert locations.relay(marked)()


def test_an_accident_is_our_fault_only_in_the_tracers_own_work():
    for_the_model = defined_in(OUR_FILE, "def f(items): return items[3]")
    own_work = locations.tracer_internal(defined_in(OUR_FILE, "def f(table): return table[3]"))
    deliberate = locations.tracer_internal(defined_in(OUR_FILE, "def f(): raise ValueError('refused')"))
    assert not locations.is_internal_error(caught(for_the_model, []))
    assert locations.is_internal_error(caught(own_work, []))
    assert not locations.is_internal_error(caught(deliberate))
    assert not locations.is_internal_error(caught(lambda: [][3]))


def test_the_tracers_wrong_call_of_a_library_is_our_fault():
    wrapper = defined_in(torch.__file__, "def f(*args): return (lambda: None)(*args)")
    own_work = locations.tracer_internal(defined_in(OUR_FILE, "def f(library): return library(1)"))
    for_the_model = defined_in(OUR_FILE, "def f(library): return library(2)")
    assert locations.is_internal_error(caught(own_work, wrapper))
    assert not locations.is_internal_error(caught(for_the_model, wrapper))


def test_an_error_is_located_at_its_first_cause():
    model = defined_in("net.py", "def f():\n    return 1 / 0")
    source = "def f(model):\n    try: model()\n    except Exception as error: raise RuntimeError from error"
    assert locations.of_error(caught(defined_in(OUR_FILE, source), model)) == "net.py:2"


def test_the_innermost_location_in_the_users_code_is_described():
    assert locations.describe([("outer.py", 1), ("inner.py", 7), (OUR_FILE, 3)]) == "inner.py:7"
    assert locations.describe([(OUR_FILE, 3)]) == ""


def test_a_stored_location_has_no_folder():
    assert locations.without_folder(os.path.join("home", "ann", "net.py:12 `a / b`")) == "net.py:12 `a / b`"
    assert locations.without_folder("<stdin>:3") == "<stdin>:3"
