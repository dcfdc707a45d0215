"""The config file on a fake file system: who may have written it, and what a typo falls back on."""

import os
from pathlib import Path

import pytest
from pyfakefs.fake_filesystem import set_uid

from cgdev import ConfigError
from cgdev.config import DEFAULT_PATH, Config, schema
from cgdev.context import Context
from cgdev.state import last_config
from cgdev.system.files import BOOT_ID, boot_id

STRICT, AUDIT, TYPO = 'policy = "strict"\n', 'mode = "audit"\n', "polcy = 1\n"


@pytest.fixture(autouse=True)
def node(fs, monkeypatch):
    """As root, whoever runs the tests."""
    set_uid(0)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    fs.create_file(BOOT_ID, contents="this boot")
    fs.create_file(DEFAULT_PATH, st_mode=0o100644)


def for_a_hook(last_valid, text):
    last_config.save(
        "/run/cgdev", DEFAULT_PATH, last_valid.encode(), schema.parse(last_valid.encode())
    )
    Path(DEFAULT_PATH).write_text(text)
    return Context(on_fallback=lambda message: None)


def test_only_the_default_file_may_be_absent():
    os.unlink(DEFAULT_PATH)
    assert Context().config == Config()
    with pytest.raises(ConfigError, match="No such file"):
        _ = Context(config=DEFAULT_PATH).config


@pytest.mark.parametrize("text", [TYPO, "policy = strict", "[rdma", 'policy = "open"'])
def test_a_parse_or_schema_error_falls_back_for_a_hook_alone(text):
    context = for_a_hook(STRICT, text)
    assert context.config == Config(policy="strict")
    with pytest.raises(ConfigError) as raised:
        _ = Context().config
    assert str(raised.value) == str(context.config_fault)


@pytest.mark.parametrize("text", ["", TYPO])
@pytest.mark.parametrize("doubt", ["belongs to uid 7", "others can write", "No such file"])
def test_an_untrusted_or_unreadable_file_never_falls_back(doubt, text):
    context = for_a_hook(STRICT, text)
    if "uid" in doubt:
        os.chown(DEFAULT_PATH, 7, 0)
    elif "write" in doubt:
        os.chmod(DEFAULT_PATH, 0o666)
    else:
        os.unlink(DEFAULT_PATH)
        os.symlink("unmounted/cgdev.toml", DEFAULT_PATH)
    with pytest.raises(ConfigError, match=doubt):
        _ = context.config


@pytest.mark.parametrize("text", [AUDIT + TYPO, " mode='audit' # a trial\r\n[rdma", "mode = audit"])
def test_audit_mode_stays_while_the_broken_file_says_audit(text):
    assert for_a_hook(AUDIT, text).config.audit
    assert not for_a_hook(STRICT, text).config.audit


@pytest.mark.parametrize(
    "text", [TYPO, 'mode = "enforse"', f"# {AUDIT}{TYPO}", f'{AUDIT}mode = "enforce"', f"x{AUDIT}"]
)
def test_no_other_broken_file_falls_back_into_audit_mode(text):
    with pytest.raises(ConfigError):
        _ = for_a_hook(AUDIT, text).config


@pytest.mark.parametrize("change", ["reboot", "open directory", "damage"])
def test_a_kept_config_that_cannot_be_relied_on_is_not_used(change):
    context = for_a_hook(STRICT, TYPO)
    if change == "reboot":
        Path(BOOT_ID).write_text("the next boot")
        boot_id.cache_clear()
    elif change == "open directory":
        os.chmod("/run/cgdev", 0o777)
    else:
        (kept,) = Path("/run/cgdev").iterdir()
        kept.write_text(kept.read_text().replace("settings", "sittings"))
    with pytest.raises(ConfigError, match="polcy"):
        _ = context.config


def test_a_trial_of_another_file_leaves_the_hooks_own_alone_and_only_root_can_read_either():
    context = for_a_hook(STRICT, TYPO)
    last_config.save("/run/cgdev", "/root/trial.toml", AUDIT.encode(), Config(mode="audit"))
    assert context.config == Config(policy="strict")
    assert [path.stat().st_mode & 0o777 for path in Path("/run/cgdev").iterdir()] == [0o600] * 2
