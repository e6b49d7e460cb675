import resource

import pytest

from autotune.errors import InputError
from autotune.files import load_yaml, read_text, write_text

RECIPE = "model: acme/heron\ncontainer: vllm-node\ncommand: |\n  vllm serve {model} --port 8000\n"
TEXT = f"{RECIPE}# caf\u00e9 \u201cfast\u201d\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, encoding):
    (tmp_path / "f").write_bytes(f"\ufeff{TEXT}".replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "f") == TEXT


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("cp1252", "f, line 5: the byte 0xE9 is not valid UTF-8"), ("utf-16-le", "UTF-16 with no byte-order mark")],
)
def test_another_encoding_is_refused_with_the_cause_and_the_fix(tmp_path, encoding, cause):
    (tmp_path / "f").write_bytes(TEXT.encode(encoding))
    with pytest.raises(InputError, match=f"{cause}.* in UTF-8"):
        read_text(tmp_path / "f")


@pytest.mark.parametrize(
    "text", ["BMW or Audi?", "a: \x1b[1mbold", '<meta charset="gbk"> caf\u00e9', "+AGE- ~{ab~}", ""]
)
def test_utf_8_that_looks_like_something_else_loads_unchanged(tmp_path, text):
    (tmp_path / "f").write_bytes(text.encode())
    assert read_text(tmp_path / "f") == text


@pytest.mark.parametrize(("data", "cause"), [(b"GGUF\3\0\0\0\x81x", "not a text file"), (b"x" * 99, "larger than")])
def test_a_wrong_file_is_refused(tmp_path, data, cause):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / "f", limit_bytes=50)


def test_pasted_yaml_is_repaired_and_prose_is_not():
    text = '\u2013block-size:\u00a0[\u201c16\u201d, \u2018a\u2019]\nnote: "the \u201cbest\u201d, it\u2019s said"\n'
    assert load_yaml(text, "f") == {"--block-size": ["16", "a"], "note": "the \u201cbest\u201d, it\u2019s said"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a:\n\tb: hunter2", "f, line 2 .* spaces, not tabs"),
        ("a: 1\nb: 'hunter2\nc: 2", "f, line 2 "),
        ("a: 2024-13-45", "Quote it"),
        ("a: \x07", "U\\+0007"),
        ("[" * 5000, "limit of 40 levels"),
        ("a: &a [*a]", "aliases"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases"),
    ],
    ids=range(7),
)
def test_broken_or_endless_yaml_is_refused_without_quoting_it(text, cause):
    with pytest.raises(InputError, match=cause) as caught:
        load_yaml(text, "f")
    assert "hunter2" not in str(caught.value)


def test_a_write_that_runs_out_of_room_leaves_the_good_file(tmp_path):
    (tmp_path / "report.html").write_text("good")
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, hard))
    try:
        with pytest.raises(InputError, match=r"report\.html cannot be written: File too large"):
            write_text(tmp_path / "report.html", "x" * (2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"report.html": "good"}


def test_a_write_keeps_links_permissions_and_line_ends(tmp_path):
    write_text(tmp_path / "run.sh", "old", mode=0o750)
    (tmp_path / "link").symlink_to("run.sh")
    write_text(tmp_path / "link", "new\r\n")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "run.sh").read_bytes() == b"new\r\n"
    assert (tmp_path / "run.sh").stat().st_mode & 0o777 == 0o750
