import json

import pytest

from autotune.secrets import Secrets
from autotune.traffic.masking import Masker

BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))
LINE, GITHUB = "MIIEvQIBADAN" + "x7Q+" * 13, "ghp_" + "a1" * 18


@pytest.mark.parametrize(
    "text",
    [
        f"Why does my file start with {BEGIN}? " + "Tell me more. " * 500,
        f"if line.startswith('{BEGIN}'):\n    return RSAPrivateKeyLoader(line)\nelif line == '{END}':",
        f"{BEGIN} and {END} enclose a key.",
        '{"page_token": 1234567, "pass": false}',
        'Output: {"page_token": 1234567, "pass": false, "cut',
        '{ "url" : "http://localhost:8000","to":"me@example.org", "name": "caf\\u00e9" }',
    ],
)
def test_what_holds_no_secret_is_unchanged(text):
    assert Masker()(text) == text


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        (f"a\n{BEGIN}\n{LINE}\n{LINE}\nAb==\n{END}\nb", "a\n***\nb"),
        (f"1\t{BEGIN}\n2\tProc-Type: 4,ENCRYPTED\n3\t{LINE}\n4\tAb==\n5\t{END}\n6\tb", "1\t***\n6\tb"),
        (f"{BEGIN}\n{LINE}\n[the output was cut] And now?", "***\n[the output was cut] And now?"),
        (f'Cut: {{"out": "a\\n{GITHUB}\\nDB_PASSWORD=hunter22\\n', 'Cut: {"out": "a\\n***\\nDB_PASSWORD=***\\n'),
        ("const clientSecret = 'abc123def'", "const clientSecret = '***'"),
        ("Authorization: Basic bWU6aHVudGVyMjI=", "Authorization: Basic ***"),
    ],
)
def test_a_secret_is_masked_and_nothing_beside_it(text, masked):
    assert Masker()(text) == masked


def test_json_is_masked_in_its_strings_at_any_depth_and_stays_json_when_it_is_stored():
    def result(token, secret, key):
        inner = json.dumps({"private_key": key, "url": f"https://me:{secret}@example.org/?token={secret}"})
        return json.dumps({"stdout": f"a\n{token}", "clientSecret": secret, "file": inner, "cmd": f'grep "{key}" .'})

    masked = Masker()(result(GITHUB, "correct-horse", f"{BEGIN}\n{LINE}\n{END}"))
    assert masked == result("***", "***", "***") == Secrets().scrub(masked)
