import zipfile

import pytest

from transplant._support import stamps
from transplant.errors import TransplantError

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_unedited_text_may_be_replaced(newline, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(stamps.stamped("layers: []\n" * 1000), newline=newline)
    stamps.check_replaceable(path, force=False)


@pytest.mark.parametrize(
    ("text", "words"), [(stamps.stamped("a\n" * 5000) + "# mine\n", "was edited"), ("a: 1\n", "not a file that")]
)
def test_a_users_text_needs_force(text, words, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(text)
    with pytest.raises(TransplantError, match=words):
        stamps.check_replaceable(path, force=False)
    stamps.check_replaceable(path, force=True)


@pytest.mark.parametrize(("name", "content"), [("model.pth", b"text"), ("config.yaml", b"PK\0\0\0\0")])
def test_data_is_never_replaced_by_text(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TransplantError, match="never replaced"):
        stamps.check_replaceable(tmp_path / name, force=True)


def test_a_stamped_archive_still_opens_and_a_change_is_noticed(tmp_path):
    path = tmp_path / "model.keras"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights", "1234")
    with pytest.raises(TransplantError, match="not marked"):
        stamps.check_default_output(path, False, "Name it")
    stamps.stamp_binary(path)
    stamps.check_default_output(path, False, "Name it")
    with zipfile.ZipFile(path) as archive:
        assert archive.read("weights") == b"1234" and archive.comment.startswith(b"transplant:")
    path.write_bytes(path.read_bytes().replace(b"1234", b"1235"))
    with pytest.raises(TransplantError, match="was changed"):
        stamps.check_default_output(path, False, "Name it")
