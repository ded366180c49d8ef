"""Atomic writes, and the wording of a full disk."""

import errno

import pytest

from lowroll import LowrollError
from lowroll.utils.files import atomic_write, is_draft, translate_io_errors, write_text_atomically


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "state.json"
    write_text_atomically(path, "old")
    with atomic_write(path) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
        assert is_draft(draft, path.name)
        assert not is_draft(path, path.name)
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_is_named_and_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "state.json"
    write_text_atomically(path, "old")

    def write_half():
        with translate_io_errors(path), atomic_write(path) as draft:
            draft.write_text("ne")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(LowrollError, match=r"The disk is too full for .*state\.json"):
        write_half()
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
