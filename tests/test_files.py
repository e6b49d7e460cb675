import resource

import pytest

from autotune.errors import InputError
from autotune.files import load_yaml, read_text, write_text

RECIPE = "model: acme/heron\ncontainer: vllm-node\ncommand: |\n  vllm serve {model} --port 8000\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
WESTERN = ["caf\u00e9", "\u00e9", "Gr\u00f6\u00dfe", "it\u2019s", "\u201cfast\u201d", "\u2013port", "a\u00a0b", "plain"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_every_usual_encoding_gives_the_same_text(tmp_path, encoding):
    for word in WESTERN:
        for text in (f"name: {word}\nport: 1\n", f"# {word}\n{RECIPE}", f"{RECIPE * 20}# {word}\n"):
            (tmp_path / "f").write_bytes(text.replace("\n", "\r\n").encode(encoding))
            assert read_text(tmp_path / "f") == text


@pytest.mark.parametrize(
    ("encoding", "words", "name"),
    [("gbk", "这是一个用于推理的配置文件", "GBK"), ("cp1251", "Рецепт для запуска модели", "Windows-1251")],
)
def test_another_alphabet_is_read_rightly_and_a_guess_is_never_silent(tmp_path, caplog, encoding, words, name):
    (tmp_path / "clear").write_bytes(f"# {words}\n{RECIPE}".encode(encoding))
    assert read_text(tmp_path / "clear") == f"# {words}\n{RECIPE}"
    assert f"clear is not in UTF-8, and was read as {name}" in caplog.text

    (tmp_path / "faint").write_bytes(f"{RECIPE * 20}# {words[0]}\n".encode(encoding))
    read_text(tmp_path / "faint")
    assert "faint is not in UTF-8, and was read as" in caplog.text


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
