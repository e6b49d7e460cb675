import pytest

from autotune.secrets import Secrets, hide_password, is_secret_name


@pytest.mark.parametrize("name", ["HF_TOKEN", "--api-key", "hf_token", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD"])
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize("name", ["MAX_TOKENS", "--tokenizer", "num_speculative_tokens", "PATH", "KEY_CACHE"])
def test_ordinary_names(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    ("url", "hidden"),
    [
        ("postgresql://me:p@ss@db:5432/x", "postgresql://me:***@db:5432/x"),
        ("postgresql://me:a/b+c@db/x", "postgresql://me:***@db/x"),
        ("postgresql://db/x?password=abc&sslmode=require", "postgresql://db/x?password=***&sslmode=require"),
        ("http://127.0.0.1:5000/a@b", "http://127.0.0.1:5000/a@b"),
    ],
)
def test_passwords_in_urls_are_masked(url, hidden):
    assert hide_password(url) == hidden


def test_a_recipes_secret_outranks_the_environments_and_both_are_scrubbed(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "ambient/value")
    secrets = Secrets({"HF_TOKEN": "lifted-value"})
    assert secrets.reveal("${HF_TOKEN} ${NOT_SET_ANYWHERE}") == "lifted-value ${NOT_SET_ANYWHERE}"
    assert secrets.scrub("lifted-value ambient%2Fvalue") == "${HF_TOKEN} ${HF_TOKEN}"
