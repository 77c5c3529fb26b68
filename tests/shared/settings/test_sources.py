from pathlib import Path

import pytest

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.settings.flower import FlowerSettings
from tokenspool_shared.settings.sources import load_settings
from tokenspool_shared.settings.worker import WorkerSettings


def refusal(cls=WorkerSettings, flags=None, config_file=None):
    with pytest.raises(StartError) as caught:
        load_settings(cls, flags or {}, config_file)
    return str(caught.value)


def test_flags_override_variables_override_dotenv_override_the_file(monkeypatch):
    Path("tokenspool.toml").write_text("slots = 1\nthreads = 1\ncontext = 11\nstep_tokens = 1\n")
    Path(".env").write_text("TOKENSPOOL_SLOTS=2\nTOKENSPOOL_THREADS=2\nTOKENSPOOL_CONTEXT=22\n")
    monkeypatch.setenv("TOKENSPOOL_SLOTS", "3")
    monkeypatch.setenv("TOKENSPOOL_THREADS", "3")
    settings = load_settings(WorkerSettings, {"slots": "4", "threads": None})
    assert settings.model_dump(exclude_unset=True) == {"slots": 4, "threads": 3, "context": 22, "step_tokens": 1}


def test_the_config_flag_overrides_the_variable_which_overrides_the_default_file(monkeypatch):
    for slots, name in enumerate(["tokenspool.toml", "variable.toml", "flag.toml"], 1):
        Path(name).write_text(f"slots = {slots}")
    assert load_settings(WorkerSettings, {}).slots == 1
    monkeypatch.setenv("TOKENSPOOL_CONFIG", "variable.toml")
    assert load_settings(WorkerSettings, {}).slots == 2
    assert load_settings(WorkerSettings, {}, Path("flag.toml")).slots == 3


def test_one_environment_serves_every_service(monkeypatch):
    monkeypatch.setenv("TOKENSPOOL_URL", "http://127.0.0.1:1")
    Path("tokenspool.toml").write_text("port = 9000\nslots = 4\ndata_dir = 'd'")
    assert load_settings(ApiSettings, {}).model_dump(exclude_unset=True) == {"port": 9000}
    assert load_settings(WorkerSettings, {}).model_dump(exclude_unset=True) == {"slots": 4}
    assert load_settings(FlowerSettings, {}).flower_port == 5555


def test_empty_and_foreign_variables_are_unset(monkeypatch):
    Path(".env").write_text("DATABASE_URL=x\nslots=9\nTOKENSPOOL_THREADS=\nTOKENSPOOL_CONTEXT=64\n")
    monkeypatch.setenv("TOKENSPOOL_CONTEXT", "")
    monkeypatch.setenv("TOKENSPOOL_NONSENSE", "")
    assert load_settings(WorkerSettings, {}).model_dump(exclude_unset=True) == {"context": 64}


def test_the_variables_that_kubernetes_makes_for_a_service_are_not_settings(monkeypatch):
    for prefix in ("TOKENSPOOL", "TOKENSPOOL_API", "TOKENSPOOL_FLOWER"):
        monkeypatch.setenv(f"{prefix}_PORT", "tcp://10.0.0.1:80")
        for ending in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_80_TCP", "PORT_80_TCP_ADDR"):
            monkeypatch.setenv(f"{prefix}_{ending}", "1")
    assert load_settings(ApiSettings, {}).port == 8000
    assert load_settings(FlowerSettings, {}).flower_port == 5555


def test_lists_and_tables_are_read_from_variables(monkeypatch):
    monkeypatch.setenv("TOKENSPOOL_API_KEYS", "one, two")
    monkeypatch.setenv("TOKENSPOOL_ENGINE_OPTION", '{"a": [1, 2]}')
    monkeypatch.setenv("TOKENSPOOL_PROFILES", '{"small": {"slots": 2}}')
    assert [key.get_secret_value() for key in load_settings(ApiSettings, {}).api_keys] == ["one", "two"]
    worker = load_settings(WorkerSettings, {})
    assert (worker.engine_option, worker.profiles) == ({"a": [1, 2]}, {"small": {"slots": 2}})


def test_files_saved_on_windows_are_read():
    Path(".env").write_bytes(b"\xef\xbb\xbfTOKENSPOOL_SLOTS=5\r\n")
    Path("tokenspool.toml").write_bytes(b"\xef\xbb\xbfthreads = 6\r\n")
    assert load_settings(WorkerSettings, {}).model_dump(exclude_unset=True) == {"slots": 5, "threads": 6}


def test_a_virtual_environment_named_dotenv_is_left_alone():
    Path(".env").mkdir()
    assert load_settings(WorkerSettings, {}).model_fields_set == set()


def test_an_unknown_variable_is_named_with_its_near_miss_and_without_its_value(monkeypatch):
    monkeypatch.setenv("TOKENSPOOL_ADMIN_KY", "hunter2")
    assert refusal() == "Unknown setting TOKENSPOOL_ADMIN_KY. Did you mean TOKENSPOOL_ADMIN_KEY?"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (".env", b"TOKENSPOOL_SLOT=1", "Unknown setting TOKENSPOOL_SLOT in .env. Did you mean TOKENSPOOL_SLOTS?"),
        (".env", b"TOKENSPOOL_SLOTS=0", "slots = '0' (from TOKENSPOOL_SLOTS in .env)"),
        (".env", b"TOKENSPOOL_PROFILES=small", "profiles (TOKENSPOOL_PROFILES in .env): it must be JSON"),
        (".env", "TOKENSPOOL_SLOTS=1".encode("utf-16"), "another encoding"),
        ("tokenspool.toml", b"kv-cache-mb = 1", "`kv-cache-mb` in tokenspool.toml. Did you mean `kv_cache_mb`?"),
        ("tokenspool.toml", b"dtype = 'int3'", "dtype = 'int3' (from `dtype` in tokenspool.toml)"),
        ("tokenspool.toml", b"\nslots 4", "line 2"),
    ],
)
def test_a_bad_file_names_the_setting_and_its_place(name, content, expected):
    Path(name).write_bytes(content)
    assert expected in refusal()


def test_a_named_file_must_exist():
    assert "missing.toml does not exist" in refusal(config_file=Path("missing.toml"))


@pytest.mark.parametrize("flags", [{"redis_url": "http://me:hunter2@host"}, {"flower_login": "hunter2"}])
def test_an_invalid_secret_is_not_shown(flags):
    message = refusal(FlowerSettings, flags)
    assert next(iter(flags)) in message
    assert "hunter2" not in message
