import gc

import numpy as np
import pytest

from transplant._support import stages, versions
from transplant._support.array_files import ArrayFile
from transplant._support.extras import import_optional
from transplant._support.trees import leaves, map_leaves, per_axis
from transplant.errors import InternalError, SpecError, TransplantError

pytestmark = pytest.mark.unit


def test_trees():
    tree = {"a": (1, "x", [2]), 3: {"b": 4}}
    assert list(leaves(tree, int)) == [1, 2, 4]
    assert map_leaves(tree, int, str) == {"a": ["1", "x", ["2"]], 3: {"b": "4"}}
    assert [per_axis(given, 2) for given in (3, [3], (1, 2))] == [[3, 3], [3, 3], [1, 2]]


def test_an_array_is_taken_by_position_before_its_name(tmp_path):
    np.savez(tmp_path / "a.npz", image=[1], input_0=np.array([2], ">f4"), words=["a"])
    arrays = ArrayFile(tmp_path / "a.npz")
    first = arrays.take("image", "input_0")
    assert first.tolist() == [2] and first.dtype.isnative
    assert arrays.take("image", "input_0").tolist() == [1]
    with pytest.raises(TransplantError, match="no numeric array named 'input_1' or 'words'"):
        arrays.take("words", "input_1")


def test_a_library_that_fails_on_import_is_named(tmp_path, monkeypatch):
    (tmp_path / "needs_more.py").write_text("raise RuntimeError('protobuf is too old')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TransplantError, match=r"This needs needs_more, which is installed but .*protobuf is too old"):
        import_optional("needs_more", "This")


def test_a_missing_library_is_named():
    with pytest.raises(TransplantError, match=r"This needs not-installed\. Install it with: pip install not-installed"):
        import_optional("not_installed.part", "This")


def test_only_newer_libraries_get_a_note(monkeypatch):
    monkeypatch.setattr(versions, "installed", lambda: {"torch": "2.8.0+cpu", "numpy": "99.0"})
    assert versions.newer_than_tested() == []
    monkeypatch.setattr(versions, "installed", lambda: {"torch": "2.100.0", "keras": "3.8.0"})
    (note,) = versions.newer_than_tested()
    assert "torch 2.100.0" in note and "keras" not in note


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyError, InternalError), (SpecError, SpecError), (MemoryError, MemoryError)]
)
def test_a_stage_reports_only_unexpected_errors_as_its_own(raised, seen):
    thresholds = gc.get_threshold()
    with pytest.raises(seen) as caught, stages.stage("outer work"), stages.stage("inner work"):
        raise raised("cause")
    assert ("failed while inner work" in str(caught.value)) == (seen is InternalError)
    assert gc.get_threshold() == thresholds


def test_a_wrong_call_of_an_entry_point_stays_a_type_error():
    function = stages.entry_point("adding")(lambda x: x + 1)
    with pytest.raises(TypeError):
        function(1, 2)
    with pytest.raises(InternalError, match="while adding: TypeError"):
        function("text")


def test_dumps_are_numbered_and_computed_only_on_request(tmp_path, monkeypatch):
    monkeypatch.delenv(stages.DUMP_VARIABLE, raising=False)
    stages.dump("skipped", lambda: pytest.fail("The text was computed."))
    monkeypatch.setenv(stages.DUMP_VARIABLE, str(tmp_path))
    for name in ("graph", "spec"):
        stages.dump(name, name.upper)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "00-graph.txt": "GRAPH\n",
        "01-spec.txt": "SPEC\n",
    }
