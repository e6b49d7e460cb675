"""The docker launcher, on a real engine."""

import json
import os
import shutil
import socket
import uuid
import zipfile
from dataclasses import replace

import httpx
import pytest

from autotune.errors import HostUnavailable, InputError, ServerDied, ServerFault
from autotune.hosts.host import open_host
from autotune.launch import Copy, Mod
from autotune.launchers import missing
from autotune.launchers.checkpoints import trusted_layout
from autotune.recipes import read_source, render
from autotune.records import LOCAL, LaunchOptions
from autotune.secrets import Secrets
from tests.support.images import need_docker, scripted_image
from tests.support.needs import need

TOKEN = "a-private-value-123"


def container_of(bench):
    found = need_docker().containers.list(filters={"label": f"autotune.study={bench.uid}"})
    return next(one for one in found if not one.name.endswith("-relay"))


def env_of(container):
    return dict(entry.split("=", 1) for entry in container.attrs["Config"]["Env"])


def mounts_of(container):
    return {mount["Destination"]: (mount["Source"], mount["RW"]) for mount in container.attrs["Mounts"]}


def write_mod(folder, script):
    folder.mkdir()
    (folder / "run.sh").write_text(f"#!/bin/bash\n{script}\n")
    (folder / "template.jinja").write_text("from the mod\n")
    return Mod(f"mods/{folder.name}", str(folder))


def test_a_compose_volume_that_docker_lacks_is_made_with_its_driver_opts(bench):
    (bench.folder / "models").mkdir()
    (bench.folder / "models/note").write_text("from the volume\n")
    (bench.folder / ".env").write_text("MODELS=./models\n")
    name, command = f"weights-{bench.uid}", "cat /m/note; vllm serve org/model"
    compose = {
        "services": {"llm": {"image": scripted_image(), "command": ["bash", "-c", command], "volumes": ["w:/m:ro"]}},
        "volumes": {"w": {"name": name, "driver_opts": {"type": "none", "o": "bind,ro", "device": "${MODELS}"}}},
    }
    (bench.folder / "compose.yaml").write_text(json.dumps(compose))
    try:
        with bench.serve(bench.open("docker"), render(read_source(str(bench.folder / "compose.yaml"))[0])):
            pass
    finally:
        need_docker().api.remove_volume(name, force=True)
    assert "\nfrom the volume\n" in bench.log.read_text()


def test_mods_and_hooks_run_in_order_around_the_server(bench):
    mod = write_mod(bench.folder / "fix", 'cp template.jinja "$WORKSPACE_DIR"')
    with zipfile.ZipFile(bench.folder / "more.zip", "w") as archive:
        archive.writestr("more/run.sh", 'echo "from the zip" >> "$WORKSPACE_DIR/template.jinja"')
    (bench.folder / "extra.txt").write_text("copied\n")
    recipe = bench.boxed(
        mods=(mod, Mod("more.zip", str(bench.folder / "more.zip"))),
        pre_exec=(Copy(str(bench.folder / "extra.txt"), "/opt/extra"), "cat /opt/extra/extra.txt >> template.jinja"),
        shell_before="cat template.jinja; ",
        post_exec=("echo after http://localhost:8000",),
        post_commands=(f"echo {{base_url}} > {bench.folder}/posted",),
    )
    with bench.serve(bench.open("docker"), recipe) as served:
        assert (bench.folder / "posted").read_text() == f"{served.url}/v1\n"
    assert "\nfrom the mod\nfrom the zip\ncopied\n" in bench.log.read_text()
    assert f"after {served.url}\n" in bench.log.read_text()


def test_a_failing_mod_is_named_and_the_server_never_starts(bench):
    recipe = bench.boxed(mods=(write_mod(bench.folder / "fix", "echo 'error: patch does not apply'; exit 1"),))
    with pytest.raises(ServerDied) as death, bench.serve(bench.open("docker"), recipe):
        pass
    assert death.value.failure.cause == "mod mods/fix failed: error: patch does not apply"


def test_an_eugr_recipe_gets_the_owners_caches_and_its_pinned_revision(bench):
    bench.cache_model()
    launcher, recipe = bench.open("docker"), bench.boxed("--spec-method", "mtp", "--spec-tokens", "2")
    pins = launcher.prepare([recipe], None)
    bench.cache_model(commit="b" * 40)
    assert launcher.prepare([recipe], pins) == pins and pins.revisions == {"org/model": "a" * 40}
    with bench.serve(launcher, recipe):
        container = container_of(bench)
    assert f"--revision {'a' * 40}" in container.attrs["Args"][-1]
    assert container.attrs["Config"]["Image"] == pins.images[recipe.image]
    for folder in (".cache/huggingface", ".cache/flashinfer", ".triton"):
        assert mounts_of(container)[f"/root/{folder}"] == (str(bench.home / folder), True)
    assert env_of(container)["MAX_JOBS"] == "4" and "VLLM_CACHE_ROOT" not in json.dumps(container.attrs)
    assert (container.attrs["HostConfig"]["NetworkMode"], container.attrs["HostConfig"]["IpcMode"]) == ("host", "host")
    assert any("no GPU" in line for line in bench.said)


def test_a_sparkrun_recipe_runs_as_the_user_with_its_own_cache_path(bench):
    recipe = bench.boxed(style="sparkrun", env={"MAX_JOBS": "9"}, docker_flags=(("--shm-size", "1g"),))
    tuned = bench.home / ".cache/sparkrun/tuning/vllm"
    tuned.mkdir(parents=True)
    (tuned / "E=256.json").write_text("{}")
    sparkrun = os.environ.get("AUTOTUNE_TEST_SPARKRUN") or shutil.which("sparkrun")
    need(sparkrun, "sparkrun")
    (bench.folder / "bin/sparkrun").symlink_to(sparkrun)
    with bench.serve(bench.open("docker"), recipe):
        container = container_of(bench)
    env, account = env_of(container), bench.host.account
    assert (env["HF_HOME"], env["HOME"], env["MAX_JOBS"]) == ("/cache/huggingface", "/tmp", "9")
    assert mounts_of(container)["/cache/huggingface"][0] == str(bench.home / ".cache/huggingface")
    assert container.attrs["Config"]["User"] == f"{account['uid']}:{account['gid']}"
    assert container.attrs["HostConfig"]["ShmSize"] == 1 << 30
    assert mounts_of(container)[env["VLLM_TUNED_CONFIG_FOLDER"]][0] == str(tuned)
    assert any("io_uring_setup" in option for option in container.attrs["HostConfig"]["SecurityOpt"])


def test_a_pasted_command_keeps_its_mounts_but_not_its_name_port_or_restart_policy(bench):
    name, image = f"owners-{uuid.uuid4().hex}", scripted_image(entrypoint=["vllm", "serve"], bash=False)
    flags = {
        "--name": name,
        "--restart": "always",
        "--publish": "8000:8000",
        "--volume": "~/m:/m:ro",
        "--cpu-rt-period": "9",
    }
    recipe = bench.launch(style="docker", image=image, implied_words=2, docker_flags=tuple(flags.items()))
    owners = need_docker().containers.run(
        image, entrypoint=["sleep", "600"], name=name, detach=True, network_mode="none"
    )
    try:
        launcher = bench.open("docker")
        with bench.serve(launcher, recipe) as served:
            container = container_of(bench)
        launcher.clean_up()
        owners.reload()
        assert owners.status == "running"
    finally:
        owners.remove(force=True)
    port = str(httpx.URL(served.url).port)
    assert container.attrs["HostConfig"]["PortBindings"] == {f"{port}/tcp": [{"HostIp": "127.0.0.1", "HostPort": port}]}
    assert container.attrs["HostConfig"]["RestartPolicy"]["Name"] in ("", "no")
    assert mounts_of(container)["/m"] == (str(bench.home / "m"), False)
    assert any("--cpu-rt-period" in line for line in bench.said)


def test_a_changed_image_is_refused_with_the_way_back(bench):
    tag, client = f"autotune-test:{uuid.uuid4().hex}", need_docker()
    launcher, recipe = bench.open("docker"), bench.launch(image=tag)
    with pytest.raises(InputError, match="built locally, so it is not pulled"):
        launcher.prepare([recipe], None)
    client.api.tag(scripted_image(), tag)
    try:
        pins = launcher.prepare([recipe], None)
        client.api.tag(scripted_image(entrypoint=["vllm", "serve"], bash=False), tag)
        with pytest.raises(InputError, match=f"docker tag {pins.images[tag][7:19]} {tag}"):
            launcher.prepare([recipe], pins)
    finally:
        client.api.remove_image(tag)


def test_a_changed_mod_is_refused_as_a_changed_image_is(bench):
    launcher, recipe = bench.open("docker"), bench.boxed(mods=(write_mod(bench.folder / "fix", "true"),))
    pins = launcher.prepare([recipe], None)
    (bench.folder / "fix/__pycache__").mkdir()
    (bench.folder / "fix/__pycache__/patch.pyc").touch()
    assert launcher.prepare([recipe], pins) == pins
    (bench.folder / "fix/template.jinja").write_text("edited\n")
    with pytest.raises(HostUnavailable, match="fix has changed"), bench.serve(launcher, recipe):
        pass
    with pytest.raises(InputError, match=r"the mod \S+/fix has changed.*start a new study"):
        launcher.prepare([recipe], pins)


def test_a_container_removed_from_outside_is_not_the_settings_fault(bench):
    with pytest.raises(HostUnavailable, match="removed"), bench.serve(bench.open("docker"), bench.boxed()):
        container_of(bench).remove(force=True)
        raise ServerFault("the server hung up")


def test_missing_weights_are_fetched_in_the_container_once(bench, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    (bench.folder / "huggingface_hub.py").write_text(
        "import os, pathlib\n"
        "def list_repo_files(repo, revision): return ['model.safetensors', 'README.md']\n"
        "def snapshot_download(repo, revision, cache_dir, allow_patterns):\n"
        "    folder = pathlib.Path(cache_dir, 'models--org--model/snapshots/c0ffee'); folder.mkdir(parents=True)\n"
        "    for name in allow_patterns or list_repo_files(repo, revision):\n"
        "        (folder / name).write_text(os.environ['HF_TOKEN'])\n"
    )
    recipe = bench.boxed(docker_flags=(("--volume", f"{bench.folder}/huggingface_hub.py:/opt/huggingface_hub.py:ro"),))
    launcher = bench.open("docker", secrets={"HF_TOKEN": TOKEN})
    assert launcher.prepare([recipe], None).revisions == {"org/model": "c0ffee"}
    assert [path.read_text() for path in bench.home.glob(".cache/huggingface/hub/*/snapshots/*/*")] == [TOKEN] * 2
    bench.said.clear()
    launcher.prepare([recipe], None)
    assert not bench.said


def test_what_is_missing_is_listed_even_without_docker(bench, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{bench.folder}/absent.sock")
    recipe = bench.launch(image="vllm-node", mods=(Mod("mods/fix", None, ("/recipes/mods/fix",)),), nodes=2)
    recipe = replace(recipe, docker_flags=(("--volume", "/home/someone-else/templates:/out"),))
    with open_host(LOCAL) as host:
        needs = missing(host, [recipe], LaunchOptions(), Secrets())
    found = "\n".join(needs.faults + needs.fetches)
    for words in (
        "Docker does not answer",
        "/recipes/mods/fix",
        "org/model is not in the cache",
        "--launcher sparkrun",
        "/home/someone-else/templates, which is in another user's home",
    ):
        assert words in found


LOOK_AROUND = """
import json, os, socket, sys
def works(action):
    try: action()
    except OSError: return False
    return True
snapshot = os.environ["HF_HUB_CACHE"] + "/models--org--model/snapshots/" + "a" * 40
print(json.dumps({
    "uid": os.getuid(),
    "interfaces": [name for _, name in socket.if_nameindex() if name.startswith(("lo", "eth"))],
    "listener": works(lambda: socket.create_connection(("127.0.0.1", int(sys.argv[1])), 2)),
    "read weights": works(lambda: open(snapshot + "/model.safetensors").read()),
    "write weights": works(lambda: open(snapshot + "/model.safetensors", "a")),
    "token file": works(lambda: open("/root/.cache/huggingface/token").read()),
    "status": [line.split()[1] for line in open("/proc/self/status") if line.startswith(("CapBnd", "NoNewPrivs"))],
}))
"""


@pytest.mark.parametrize("host", [LOCAL, "spark-a"])
def test_an_untrusted_server_is_confined_and_still_answers(bench, sshd, host):
    snapshot = bench.cache_model()
    shared = snapshot.parents[2] / "blobs"
    shared.mkdir()
    (snapshot / "model.safetensors").rename(shared / "abc")
    (snapshot / "model.safetensors").symlink_to("../../../blobs/abc")
    (snapshot / "model.safetensors").chmod(0o666)
    (bench.home / ".cache/huggingface/token").write_text(TOKEN)
    (bench.folder / "private").mkdir()
    (bench.folder / "private/config.json").write_text('{"auths": {}}')
    asked = {"--privileged": None, "--network": "host", "--device": "/dev/null:/dev/extra", "--user": "root"}
    asked |= {"--volume": f"{bench.folder}/private:/private", "--pid": "host", "--cap-add": "SYS_ADMIN"}
    recipe = bench.boxed(
        *("--spec-model", "/private", "--spec-tokens", "2", "--api-key", "${API_KEY}"),
        env={"HF_TOKEN": "${HF_TOKEN}", "INNOCENT": "${HF_TOKEN}"},
        secrets=("HF_TOKEN", "API_KEY"),
        shell_words={"${API_KEY}": '"${API_KEY}"'},
        docker_flags=tuple(asked.items()),
        mods=(write_mod(bench.folder / "fix", 'cp template.jinja "$WORKSPACE_DIR"'),),
    )
    launcher = bench.open("docker", host, secrets={"HF_TOKEN": TOKEN, "API_KEY": TOKEN + "4"}, untrusted=True)
    launcher.prepare([recipe], None)
    with socket.create_server(("127.0.0.1", 0)) as listener, bench.serve(launcher, recipe) as served:
        assert httpx.get(f"{served.url}/v1/models", headers={"Authorization": f"Bearer {served.api_key}"}).is_success
        container = container_of(bench)
        seen = json.loads(container.exec_run(["python3", "-c", LOOK_AROUND, str(listener.getsockname()[1])]).output)
    assert seen.pop("uid") != 0
    assert seen == {
        "interfaces": ["lo"],
        "listener": False,
        "read weights": True,
        "write weights": False,
        "token file": False,
        "status": ["0000000000000000", "1"],
    }
    config = container.attrs["HostConfig"]
    assert not (config["Privileged"] or config["Devices"] or config["PidMode"] or config["CapAdd"])
    hub = "/root/.cache/huggingface/hub"
    assert set(mounts_of(container)) == {"/cache/autotune", f"{hub}/models--org--model", f"{hub}/blobs"}
    assert TOKEN not in json.dumps(container.attrs)
    assert not need_docker().containers.list(all=True, filters={"label": f"autotune.study={bench.uid}"})


@pytest.mark.parametrize(
    ("launcher", "fields", "words"),
    [
        ("process", {}, "--launcher docker"),
        ("docker", {"post_commands": ("true",)}, "post_commands"),
        ("docker", {"pre_exec": (Copy(__file__, "/x"),)}, "copies"),
    ],
)
def test_untrusted_refuses_what_it_cannot_confine(bench, launcher, fields, words):
    with pytest.raises(InputError, match=words):
        bench.open(launcher, untrusted=True).prepare([bench.boxed(**fields)], None)


@pytest.mark.parametrize("flag", [("--user", "absent"), ("--device", "/dev/absent"), ("--cpus", "9999")])
def test_a_flag_that_docker_refuses_is_not_waited_out(bench, flag):
    recipe = bench.boxed(style="docker", docker_flags=(flag,))
    with pytest.raises(ServerDied, match="Docker refused"), bench.serve(bench.open("docker"), recipe):
        pass


@pytest.mark.parametrize("flag", [("--shm-size", "big"), ("--network", "none"), ("--volume", "$NOT_SET_THERE/m:/m")])
def test_a_flag_that_cannot_be_honoured_is_named_before_any_boot(bench, flag):
    with pytest.raises(InputError, match=f"docker flag {flag[0]}"):
        bench.open("docker").prepare([bench.boxed(docker_flags=(flag,))], None)


def test_docker_flags_are_expanded_as_on_the_host(bench):
    flags = (
        ("--user", "${UID}:$(id -g)"),
        ("--hostname", "${HOSTNAME}"),
        ("--volume", "/data/${USER}:/home/$(whoami)"),
    )
    with open_host(LOCAL) as host:
        layout, account = trusted_layout(host, bench.launch(style="docker", docker_flags=flags)), host.account
    assert layout.options["--user"] == f"{os.getuid()}:{os.getgid()}"
    assert layout.options["--hostname"] == socket.gethostname()
    assert layout.mounts[f"/home/{account['user']}"].source == f"/data/{account['user']}"
