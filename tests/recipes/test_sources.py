import http.server
import ssl
import subprocess
import threading
from dataclasses import replace

import pytest
import yaml

from autotune.errors import InputError
from autotune.recipes import read_source, render, write_back
from autotune.recipes.read.sources import raw_url
from tests.recipes import samples
from tests.recipes.samples import rendered, with_command

SECRET = "s3cretValue99"
TOKEN = "hf_" + "aB3" * 10


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def save(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


DAMAGE = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "non-breaking spaces": lambda text: text.replace(" ", "\u00a0"),
    "blanks after a backslash": lambda text: text.replace("\\\n", "\\ \t\n"),
    "dashes": lambda text: text.replace(" --", " \u2013"),
    "curly quotes": lambda text: (
        text.replace(" '{", " \u2018{").replace("}'", "}\u2019").replace('"mtp"', "\u201cmtp\u201d")
    ),
    "fenced": lambda text: f"Try this, it's good:\n```\n{text}\n```\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("text", [samples.EUGR, samples.SPARKRUN, samples.SNIPPET], ids=["v1", "v2", "docker"])
def test_a_file_as_people_save_it_renders_like_a_clean_one(tmp_path, text, damage):
    source, _ = read_source(save(tmp_path / "r", DAMAGE[damage](text)))
    assert replace(render(source), mods=()) == replace(rendered(text), mods=())


@pytest.mark.parametrize(
    "text",
    [
        with_command("vllm serve m") + f"env: {{HF_TOKEN: {SECRET}, OTHER: {TOKEN}}}\n# was {SECRET}\n",
        with_command("vllm serve m") + f"env:\n  MY_API_KEY: >-\n    {SECRET}\n",
        with_command("vllm serve m --api-key '{key}'", f"{{key: {SECRET}}}"),
        with_command(f"vllm serve m --api-key '{SECRET}' --hf-token={TOKEN}"),
        with_command(f"export HF_TOKEN='{SECRET}'; vllm serve m"),
        with_command("vllm serve m") + f"pre_exec:\n  - git clone 'https://me:{SECRET}@example.com/x'\n",
        f"model: a/b\nruntime: vllm\ndefaults:\n  api_key: {SECRET}\n",
        samples.EUGR.replace("--enable-prefix-caching", f"--api-key {SECRET}"),
        f"# {TOKEN}\ndocker run -e HF_TOKEN='{SECRET}' i vllm serve m",
        f"KEY={SECRET}\ndocker run i vllm serve m --api-key $KEY",
        f"docker run -e HF_TOKEN=${{HF_TOKEN:-{SECRET}}} i vllm serve m",
        f"docker run i bash -c 'vllm serve m --api-key {SECRET}'",
    ],
)
@pytest.mark.parametrize("format", ["recipe", "docker"])
def test_a_literal_secret_goes_no_further_than_the_reader(tmp_path, text, format):
    source, secrets = read_source(save(tmp_path / "r", text))
    launch = render(source)
    export = write_back(source, launch, format=format)
    everything = repr((source, launch, export))
    assert SECRET not in everything and TOKEN not in everything
    assert SECRET in [secrets.get(name) for name in launch.secrets]
    assert launch.secrets[0] in export.warnings[-1]


def test_an_exported_reference_gives_the_secret_under_eugr(tmp_path):
    text = samples.EUGR.replace("--enable-prefix-caching", f"--api-key '{SECRET}'")
    source, secrets = read_source(save(tmp_path / "r", text))
    recipe = yaml.safe_load(write_back(source, render(source)).text)
    script = 'vllm() { printf "%s\\n" "$@"; }\n' + recipe["command"].format(**recipe["defaults"])
    assert f"--api-key\n{SECRET}\n" in subprocess.check_output(["/bin/bash", "-c", script], env=secrets, text=True)


def test_a_secret_given_as_a_knob_is_not_exported():
    export = samples.exported(samples.EUGR, env={"HF_TOKEN": TOKEN})
    assert rendered(export.text).env == {"HF_TOKEN": "${HF_TOKEN}"}


def test_words_about_tokens_are_not_secrets(tmp_path):
    text = with_command("""vllm serve m --x '{"eos_token":"</s>"}' --max-tokens 4096""")
    text += "# first token: 80 ms; pass --api-key to protect it\nenv: {QUANT_PER_TOKEN: enabled}\n"
    source, secrets = read_source(save(tmp_path / "r", text))
    assert (source.text, secrets) == (text, {})


def test_an_include_is_merged_and_written_out_when_the_export_leaves_it_behind(tmp_path):
    save(tmp_path / "base.yaml", with_command("vllm serve m --x {k} --y {j}", "{k: 3, j: 1}") + "env: {A: 1, B: 2}\n")
    source, _ = read_source(save(tmp_path / "r.yaml", "include: base\ndefaults:\n  k: 4\nenv:\n  A: null\n"))
    launch = render(source)
    assert (launch.argv[3:], launch.env) == (("--x", "4", "--y", "1"), {"B": "2"})
    launch = replace(launch, argv=(*launch.argv[:-1], "2"), env={})
    for folder in (tmp_path, tmp_path / "elsewhere"):
        text = write_back(source, launch, folder=folder).text
        again = render(read_source(save(folder / "tuned.yaml", text))[0])
        assert (again.argv, again.env, "include" in text) == (launch.argv, {}, folder == tmp_path)


def test_a_circle_of_includes_is_refused(tmp_path):
    with pytest.raises(InputError, match="circle"):
        read_source(save(tmp_path / "r.yaml", "include: r\n"))


def test_a_registry_recipe_is_found_by_name_with_its_mods(tmp_path):
    clone = tmp_path / ".cache/sparkrun/registries/lab"
    save(tmp_path / ".config/sparkrun/registries.yaml", "registries: [{name: lab, subpath: r, mods_subpath: m}]")
    save(clone / "r/birds/heron.yaml", samples.SPARKRUN + "mods: [mods/fix]\n")
    save(clone / "m/fix/run.sh")
    for name in ("heron", "@lab/heron"):
        source, _ = read_source(name)
        assert (source.origin, render(source).mods[0].path) == ("@lab/birds/heron", str(clone / "m/fix"))
    with pytest.raises(InputError, match="sparkrun registry update"):
        read_source("@lab/egret")


def test_eugr_mods_resolve_from_the_checkout_and_an_export_elsewhere_warns(tmp_path):
    save(tmp_path / "checkout/mods/fix-template/run.sh")
    source, _ = read_source(save(tmp_path / "checkout/recipes/big/r.yaml", samples.EUGR))
    launch = render(source)
    assert launch.mods[0].path == str(tmp_path / "checkout/mods/fix-template")
    assert write_back(source, launch, folder=tmp_path / "checkout/recipes").warnings == ()
    assert "fix-template will not be found" in write_back(source, launch, folder=tmp_path).warnings[0]


def test_a_github_page_stands_for_its_file():
    assert raw_url("https://github.com/a/b/blob/main/r.yaml#L3") == "https://raw.githubusercontent.com/a/b/main/r.yaml"


def test_a_recipe_is_read_over_https_only(tmp_path, monkeypatch):
    pages = {"/r": samples.EUGR, "/page": "<!DOCTYPE html>", "/big": "#" * (2 << 20)}

    class Pages(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in pages else 404)
            self.end_headers()
            self.wfile.write(pages.get(self.path, "").encode())

    pem = tmp_path / "server.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with http.server.HTTPServer(("127.0.0.1", 0), Pages) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base = f"127.0.0.1:{server.server_port}"
        assert read_source(f"https://{base}/r")[0].text == samples.EUGR
        for path, cause in {"gone": "HTTP 404", "page": "a web page", "big": "limit of 1 MiB"}.items():
            with pytest.raises(InputError, match=cause):
                read_source(f"https://{base}/{path}")
        with pytest.raises(InputError, match="not served over https"):
            read_source(f"http://{base}/r")
        server.shutdown()


def test_a_secret_is_taken_from_a_variable_with_a_short_name(tmp_path):
    (path := tmp_path / "r.sh").write_text("K=abcd1234xyz\ndocker run i vllm serve a --api-key $K\n")
    source, secrets = read_source(str(path))
    assert secrets == {"API_KEY": "abcd1234xyz"}
    assert "abcd1234xyz" not in source.text
