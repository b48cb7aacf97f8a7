import pytest

from kvplug import KvplugError
from kvplug.files import staged_file
from kvplug_export.io import atomic
from kvplug_export.io.atomic import staged_folder
from support.models import contents

pytestmark = pytest.mark.fast


@pytest.fixture
def earlier(tmp_path):
    folder = tmp_path / "model"
    (folder / "notes").mkdir(parents=True)
    for name in ("tokenizer.json", "chat_template.jinja", "README", "notes/kvplug.json"):
        (folder / name).write_text("old")
    (folder / "kvplug.json").write_text('{"files": ["tokenizer.json"]}')
    return folder


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_new_export_replaces_our_files_and_keeps_the_users(earlier, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(atomic, "RENAME_EXCHANGE", 1 << 20)
    with staged_folder(earlier) as folder:
        (folder / "kvplug.json").write_text("new")
    found = {str(path): data for path, data in contents(earlier).items()}
    assert found == {
        "kvplug.json": b"new",
        "chat_template.jinja": b"old",
        "tokenizer.json.1.bak": b"old",  # with no checksum, it may have been edited
        "README": b"old",
        "notes": False,
        "notes/kvplug.json": b"old",
    }
    assert list(earlier.parent.iterdir()) == [earlier]


@pytest.mark.parametrize(
    "fault, seen", [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), KvplugError)]
)
def test_a_failure_leaves_everything_as_it_was(earlier, fault, seen):
    before = contents(earlier.parent)
    with pytest.raises(seen), staged_folder(earlier) as folder:
        (folder / "kvplug.json").write_text("half")
        raise fault
    with pytest.raises(seen), staged_file(earlier / "README") as file:
        file.write_text("half")
        raise fault
    assert contents(earlier.parent) == before


def test_a_link_to_the_output_stays_a_link(earlier):
    link = earlier.with_name("link")
    link.symlink_to(earlier)
    with staged_folder(link) as folder:
        (folder / "kvplug.json").write_text("new")
    assert link.is_symlink()
    assert (earlier / "kvplug.json").read_text() == "new"


@pytest.mark.parametrize(
    "target, words", [("..", "left alone"), ("README", "is a file"), ("README/x", "Cannot write"), (".", "current")]
)
def test_what_cannot_be_replaced_is_refused_at_the_start(earlier, monkeypatch, target, words):
    monkeypatch.chdir(earlier)
    with pytest.raises(KvplugError, match=words), staged_folder(earlier / target):
        pytest.fail("the work was started")
