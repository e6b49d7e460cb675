"""What is made from an owner's container, on real Docker: its export, its snapshot and its replacement."""

import io
import json
import os
import re
import subprocess
import tarfile

import pytest

from autotune.containers.containers import find_container, open_docker
from autotune.containers.replacement import base_images, make_replacements
from autotune.recipes import render
from autotune.recipes.docker_options import OPTIONS, create_request, inspected_flags, set_option
from autotune.records import LOCAL
from autotune.sources import open_source
from autotune.sources.snapshots import remove_snapshots
from autotune.study.rendering import render_recipe
from tests.support.images import need_docker, scripted_image
from tests.support.owner import BRIEF, Owner
from tests.unattended.conftest import docker

TOKEN, KEY = "hf_" + "PlantedTokenOfTheOwner0123456789", "planted-key-4711"
SERVE = "vllm serve acme/tiny --host 0.0.0.0 --port {port} --max-model-len 4096"
PROFILE = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["swapon"], "action": "SCMP_ACT_ERRNO"}]}
MANY_OPTIONS = """
    --restart on-failure:3 --init -it --stop-signal SIGINT -p 127.0.0.1:{port}:{port} --expose 9100/udp --hostname spark
    --health-cmd=true --health-interval 90s --health-timeout 1500ms --health-retries 7 --health-start-period 10m
    --log-driver local --log-opt max-size=5m --security-opt seccomp={folder}/profile.json --cap-drop MKNOD
    --cpu-period 50000 --cpu-quota 90000 --memory 2g --memory-swappiness 0 --shm-size 1g --ulimit nofile=900:1000
    -v {folder}:/shared:ro,z --mount type=bind,src={folder},dst=/also,readonly --tmpfs /fast:size=1m -w /tmp
    --mount type=tmpfs,dst=/quick,tmpfs-size=1048576 --add-host nas:192.0.2.7 --dns-search lan --group-add 44
    --device /dev/null:/dev/extra --label note=mine -e HF_TOKEN={token} -e PLAIN=$literal\u200b
    --network {name} --network-alias llm
"""


def inspected(container):
    """Return what `docker inspect` shows of how a container was made, without what is new for each container."""
    (attrs,) = json.loads(docker("inspect", container))
    config, own = attrs["Config"], attrs["Id"][:12]
    networks = attrs["NetworkSettings"]["Networks"].items()
    return {
        **config,
        **attrs["HostConfig"],
        "Name": attrs["Name"],
        "Hostname": config["Hostname"].replace(own, ""),
        "Env": sorted(config["Env"]),
        "Networks": {name: sorted({*(network["Aliases"] or ())} - {own}) for name, network in networks},
    }


def run_export(owners, folder, **knobs):
    script = render_recipe(f"container:{owners.name}", knobs).as_recipe(folder).text
    secrets = open_source(f"container:{owners.name}")[1]
    docker("rm", "-f", owners.id)
    env = os.environ | secrets | {"HOME": str(folder)}
    subprocess.run(["bash", "-c", script], env=env, check=True)
    return script


def layers_of(image):
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["docker", "save", image]))) as saved:
        files = [saved.extractfile(entry).read() for entry in saved if entry.isfile()]
    assert any(b"scripted_server" in file for file in files)  # so the layers are not compressed
    return b"".join(files)


@pytest.fixture
def networks(served):
    owners = served()
    names = [docker("network", "create", name) and name for name in (owners.name, f"{owners.name}-2")]
    yield owners, names
    owners.remove()
    docker("network", "rm", *names)


def test_the_export_differs_from_the_container_in_the_tuned_flags_alone(networks, tmp_path):
    owners, (_, second) = networks
    (tmp_path / "profile.json").write_text(json.dumps(PROFILE))
    values = {"port": owners.port, "folder": tmp_path, "token": TOKEN, "name": owners.name}
    arguments = [*SERVE.format(**values).split()[2:], "--api-key", KEY]
    owners.start(*MANY_OPTIONS.format(**values).split(), scripted_image(entrypoint=["vllm", "serve"]), *arguments)
    docker("network", "connect", "--alias", "other", second, owners.id)
    before = inspected(owners.id)

    script = run_export(owners, tmp_path, kv_cache_dtype="fp8")

    assert inspected(owners.name) == {**before, "Cmd": [*arguments, "--kv-cache-dtype", "fp8"]}
    assert TOKEN not in script and KEY not in script


@pytest.mark.parametrize(
    ("options", "command"),
    [
        ([], ["bash", "-c", f"cd /tmp && {SERVE} 2>&1 | cat"]),
        (["--entrypoint", "nohup"], SERVE.split()),
        (["--entrypoint", "vllm"], SERVE.split()[1:]),
    ],
    ids=["shell", "wrapper", "entrypoint"],
)
def test_the_export_keeps_the_way_in_which_the_server_is_started(served, tmp_path, options, command):
    owners = served()
    owners.start("--network=host", *options, scripted_image(), *(word.format(port=owners.port) for word in command))
    before = inspected(owners.ready().id)

    run_export(owners, tmp_path, **{"--max-model-len": "2048"})

    tuned = [re.sub(r"\b4096\b", "2048", word) for word in before["Cmd"]]
    assert inspected(owners.name) == {**before, "Cmd": tuned}


def test_each_option_creates_the_container_that_it_was_read_from(networks, tmp_path):
    owners, _ = networks
    (tmp_path / "profile.json").write_text(json.dumps(PROFILE))
    options = MANY_OPTIONS.format(port=owners.port, folder=tmp_path, token="", name=owners.name).split()
    first = docker("create", "--label", owners.label, *options, scripted_image(), "true")
    (attrs,), values = json.loads(docker("inspect", first)), {}
    flags = [flag for flag in inspected_flags(attrs) if flag[0] not in ("--name", "--mount")]
    for flag, text in flags:
        set_option(values, flag, text or "")

    request = create_request(values) | {"Image": scripted_image(), "Cmd": ["true"]}
    second = need_docker().api.create_container_from_config(request)["Id"]

    (again,) = json.loads(docker("inspect", second))
    assert [flag for flag in inspected_flags(again) if flag[0] != "--name"] == flags
    assert {"--cpu-quota", "--health-cmd", "--restart", "--publish"} <= values.keys() <= OPTIONS.keys()


def test_what_cdi_adds_to_a_container_is_no_reason_for_a_snapshot_and_is_not_exported(served):
    owners = served().start("--network=host", "-e", "NVIDIA_VISIBLE_DEVICES=0", scripted_image(), "sleep", "infinity")
    lib = "/usr/lib/aarch64-linux-gnu"
    files = f"""/etc/ld.so.conf.d/00-nvcr-123.conf /etc/ld.so.cache /usr/bin/nvidia-smi {lib}/libcuda.so.580.95.05
        {lib}/libGLX_indirect.so.0 {lib}/gbm/nvidia-drm_gbm.so {lib}/nvidia/xorg/libglxserver_nvidia.so
        /usr/lib/firmware/nvidia/580.95.05/gsp_ga10x.bin /usr/share/X11/xorg.conf.d/10-nvidia.conf
        /usr/lib/xorg/modules/drivers/nvidia_drv.so /etc/OpenCL/vendors/nvidia.icd /run/nvidia-ctk-hook/x"""
    owners.shell(f'for file in {" ".join(files.split())}; do mkdir -p "${{file%/*}}"; touch "$file"; done')
    serve = SERVE.format(port=owners.port).split()
    docker("exec", "-d", "-e", "NVIDIA_VISIBLE_DEVICES=void", "-e", f"NVIDIA_CTK_LIBCUDA_DIR={lib}", owners.id, *serve)

    launch = render(open_source(f"container:{owners.ready().name}")[0])

    assert launch.image == scripted_image()
    assert {name: value for name, value in launch.env.items() if "NVIDIA" in name} == {"NVIDIA_VISIBLE_DEVICES": "0"}


def with_planted_secrets(owners):
    """Start a container as eugr's launcher does, with a mod, and with secrets wherever an owner may leave one."""
    owners.start("--rm", "--network=host", "-e", f"HF_TOKEN={TOKEN}", scripted_image(), "sleep", "infinity")
    owners.shell(
        f"""mkdir -p /mods/fix /root/.cache/huggingface /root/.ssh; echo patched > /mods/fix/file; rm /bin/tr
        ln /mods/fix/file /mods/fix/same; ln -s file /mods/fix/link; chmod 750 /mods/fix
        echo {TOKEN} > /root/.cache/huggingface/token; echo {KEY} > /root/.ssh/id_ed25519; echo {KEY} > /etc/llm
        echo "hf auth login --token {TOKEN}" > /root/.bash_history; echo "export HF_TOKEN={TOKEN}" > /root/.bashrc
        echo "export WANDB_API_KEY={KEY}" > /mods/fix/run.sh"""
    )
    docker("exec", "-d", "-e", "LLM_KEY_FILE=/etc/llm", owners.id, *SERVE.format(port=owners.port).split())
    return owners.ready()


LOOK = "cat /mods/fix/{file,same,link}; ls -ld /mods/fix | head -c 10; type -p tr; echo"
AS_MODDED = "patched\npatched\npatched\ndrwxr-x---"


def test_a_replacement_has_every_file_and_its_image_has_no_secret(served):
    owners = with_planted_secrets(served())
    with open_docker(LOCAL) as dockerd:
        replacement, spare = make_replacements(find_container(dockerd, owners.name))
    image = replacement.config["Image"]
    try:
        docker("start", replacement.id)
        found = docker("exec", replacement.id, "bash", "-c", f"{LOOK}; cat /root/.cache/huggingface/token /etc/llm")
        assert found == f"{AS_MODDED}\n{TOKEN}\n{KEY}"
        with open_docker(LOCAL) as dockerd:
            assert base_images(dockerd, owners.name) == [image]
        layers = layers_of(image)
        assert TOKEN.encode() not in layers and KEY.encode() not in layers
    finally:
        docker("rm", "-f", replacement.id, spare.id)
        docker("rmi", image)


def test_a_study_leaves_no_secret_in_an_image_a_file_or_its_database_and_delete_removes_its_image(served, tmp_path):
    owners, owner = with_planted_secrets(served()), Owner(tmp_path / "owner")
    (snapshot := owner.folder / ".cache/huggingface/hub/models--acme--tiny/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot / "model.safetensors").write_text("weights")
    owner.write(".cache/huggingface/hub/models--acme--tiny/refs/main", "a" * 40)

    def snapshots():
        return docker("images", "--format", "{{.Repository}}:{{.Tag}}", f"local/{owners.name}-snapshot").split()

    assert "`study start` makes the image" in owner.read("study", "plan", f"container:{owners.name}", *BRIEF).stdout
    assert snapshots() == []

    owner.run("study", "start", f"container:{owners.name}", *BRIEF, "--trials", "1", "--name", "one")
    (image,) = snapshots()
    script = owner.read("study", "export", "-o", "tuned.sh") and (owner.folder / "tuned.sh").read_text()

    assert image in script and docker("run", "--rm", "--network=none", image, "bash", "-c", LOOK) == AS_MODDED
    made = layers_of(image) + b"".join(path.read_bytes() for path in owner.folder.rglob("*") if path.is_file())
    assert TOKEN.encode() not in made and KEY.encode() not in made
    assert list(owner.home.rglob("*.db"))

    source = owner.study().source_of({})
    assert f"Kept the image {image}" in owner.read("study", "delete", "one").stdout
    assert snapshots() == [image]
    said = []
    remove_snapshots([source], LOCAL, said.append)  # in a home that knows of no export
    assert (said, snapshots()) == ([f"Removed the image {image}."], [])
