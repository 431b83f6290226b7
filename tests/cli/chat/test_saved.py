import stat

from leadout.cli.chat.saved import SavedChat, load_chat, save_chat


def test_only_its_owner_can_read_a_saved_chat(tmp_path):
    chat = SavedChat("model", {}, "a secret", [])
    (older := tmp_path / "older.json").touch()
    older.chmod(0o644)
    for path in older, tmp_path / "new.json":
        save_chat(path, chat)
        assert (stat.S_IMODE(path.stat().st_mode), load_chat(path)) == (0o600, chat)
