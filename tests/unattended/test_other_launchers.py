"""Other ways in which owners start vLLM. The scripted server stands in for it, since only its process matters here."""

import httpx
import pytest

from autotune.recipes import render
from autotune.records import LOCAL
from autotune.sources import open_source
from autotune.study import unattended
from tests.support.images import scripted_image
from tests.support.owner import wait_until
from tests.unattended.conftest import docker
from tests.unattended.test_pause import study_that_pauses

SERVE = "vllm serve acme/tiny --host 0.0.0.0 --port {port} --max-model-len 4096"
WAYS = {
    "as a user, in the background, with a watcher": (
        ["--rm", "--init", "--user", "1000:1000", "-e", "HOME=/tmp", "--network", "host"],
        ["bash", "-c", "sleep infinity"],
        f"nohup bash -c '{SERVE}' >/tmp/serve.log 2>&1 & (while true; do sleep 5; done) >/dev/null 2>&1 &",
    ),
    "by a start-up script, behind a published port": (
        ["--rm", "-p", "127.0.0.1:{port}:{port}"],
        ["bash", "-c", f"if [ -d /tmp ]; then {SERVE}; fi; true"],
        None,
    ),
}


@pytest.mark.parametrize(("options", "command", "later"), WAYS.values(), ids=WAYS)
def test_it_is_read_and_comes_back_once(served, options, command, later):
    owners, said = served(), []
    words = ["-e", "HF_HUB_DISABLE_IMPLICIT_TOKEN=1", *options, scripted_image(), *command]
    owners.start(*(word.format(port=owners.port) for word in words))
    if later:
        docker("exec", "-u", "0", owners.id, "chmod", "755", "/root")  # the image's Python may lie under it
        owners.shell(later.format(port=owners.port))
    wait_until(owners.answers)
    source, secrets = open_source(f"container:{owners.name}")

    with unattended.borrowed(study_that_pauses(owners.name), [LOCAL], said.append):
        assert not owners.answers()

    launch = render(source)
    assert launch.argv == tuple(SERVE.format(port=owners.port).split())
    assert (launch.env["HF_HUB_DISABLE_IMPLICIT_TOKEN"], secrets) == ("1", {})
    assert (("--user", "1000:1000") in launch.docker_flags) == bool(later)
    assert "answers again" in said[-1]
    assert (
        httpx.get(f"http://127.0.0.1:{owners.port}/v1/models", trust_env=False).json()["data"][0]["id"] == "acme/tiny"
    )
    assert docker("top", owners.name).count("-m scripted_server vllm serve") == 1
