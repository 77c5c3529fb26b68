import re
from pathlib import Path

from scripts.settings_reference import PAGE, page
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.settings.local import LocalSettings
from tokenspool_shared.settings.sources import load_settings, settings_classes


def test_the_reference_matches_the_settings_classes():
    assert PAGE.read_text("utf-8") == page(), "Run: .venv/bin/python scripts/settings_reference.py"


def test_every_setting_is_described():
    reference = page()
    for cls in settings_classes():
        for name, field in cls.model_fields.items():
            assert field.description, f"{cls.__name__}.{name} needs a description"
            assert f"| `{name}` |" in reference


def test_the_example_file_loads():
    Path("tokenspool.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1])
    assert load_settings(LocalSettings, {}).model == ["HuggingFaceTB/SmolLM2-360M-Instruct", "search"]
    assert load_settings(ApiSettings, {}).port == 8080
