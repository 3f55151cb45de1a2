"""A write to one of two storages that may be the same must not go unnoticed by a read of the other."""

import pytest

from transplant.capture.control.aliases import AliasedWrite, AliasTracker

pytestmark = pytest.mark.unit

ORIGINAL, MERGED, MERGED_AGAIN, UNRELATED = range(4)


@pytest.fixture
def tracker():
    tracker = AliasTracker()
    tracker.note_alias(MERGED, ORIGINAL, "net.py:3")
    return tracker


@pytest.mark.parametrize(("written", "read"), [(MERGED, ORIGINAL), (ORIGINAL, MERGED)])
def test_a_read_after_a_write_to_an_alias_names_the_branch(tracker, written, read):
    tracker.note_reads([read], time=0)
    tracker.note_write(written, time=1)
    tracker.note_reads([written, UNRELATED], time=2)
    with pytest.raises(AliasedWrite) as caught:
        tracker.note_reads([read], time=3)
    assert caught.value.origin == "net.py:3"


def test_a_second_merge_inherits_the_aliases_of_the_first(tracker):
    tracker.note_alias(MERGED_AGAIN, MERGED, "net.py:5")
    assert sorted(tracker.aliases_of(MERGED_AGAIN)) == [ORIGINAL, MERGED]


def test_the_next_iteration_repeats_only_the_reads_inside_the_body(tracker):
    tracker.note_reads([ORIGINAL], time=5)
    tracker.note_write(MERGED, time=8)
    tracker.check_next_iteration(6, [ORIGINAL])
    with pytest.raises(AliasedWrite):
        tracker.check_next_iteration(4, [ORIGINAL])


def test_a_copied_list_must_stay_unchanged_until_the_run_goes_back(tracker):
    original, copy = [1], [1]
    tracker.note_copy([copy, original], "net.py:7", time=5)
    tracker.check_copies()
    original.append(2)
    with pytest.raises(AliasedWrite):
        tracker.check_copies()
    tracker.forget_copies_after(4)
    tracker.check_copies()
