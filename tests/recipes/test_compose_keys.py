"""Each key of a Compose service gives a Docker option, is irrelevant to one container, or is named to the user."""

import shutil

import pytest
import yaml

from autotune.recipes import read_source, render, write_back

SERVER = {"image": "vllm/vllm-openai:v1", "command": "a/b --seed 1"}
# The keys are those of the Compose specification's service, but for the command, image, variables and `extends`.
MAPPED = """
blkio_config: {weight: 300} -> --blkio-weight 300
cap_add: [IPC_LOCK] -> --cap-add IPC_LOCK
cap_drop: [ALL] -> --cap-drop ALL
cgroup: host -> --cgroupns host
cgroup_parent: p -> --cgroup-parent p
container_name: n -> --name n
cpu_period: 1000 -> --cpu-period 1000
cpu_quota: 2000 -> --cpu-quota 2000
cpu_shares: 2 -> --cpu-shares 2
cpus: 1.5 -> --cpus 1.5
cpuset: 0-3 -> --cpuset-cpus 0-3
deploy: {resources: {limits: {cpus: 2, memory: 1g, pids: 9}}} -> --memory 1g --cpus 2 --pids-limit 9
deploy: {resources: {reservations: {memory: 1g}}} -> --memory-reservation 1g
deploy: {resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}} -> --gpus 1
device_cgroup_rules: [c 1:3 r] -> --device-cgroup-rule c 1:3 r
devices: [{source: /dev/a, target: /dev/b, permissions: r}] -> --device /dev/a:/dev/b:r
dns: 192.0.2.1 -> --dns 192.0.2.1
dns_opt: [use-vc] -> --dns-option use-vc
dns_search: a.test -> --dns-search a.test
domainname: a.test -> --domainname a.test
extra_hosts: {a: [192.0.2.1, 192.0.2.2]} -> --add-host a=192.0.2.1 --add-host a=192.0.2.2
gpus: all -> --gpus all
gpus: [{device_ids: [0]}] -> --gpus device=0
group_add: [video] -> --group-add video
hostname: h -> --hostname h
init: true -> --init
ipc: container:c -> --ipc container:c
mem_limit: 1g -> --memory 1g
mem_reservation: 1g -> --memory-reservation 1g
mem_swappiness: 0 -> --memory-swappiness 0
memswap_limit: 2g -> --memory-swap 2g
network_mode: host -> --network host
oom_kill_disable: true -> --oom-kill-disable
oom_score_adj: 5 -> --oom-score-adj 5
pid: host -> --pid host
pids_limit: 9 -> --pids-limit 9
ports: [{published: 1, target: 2, protocol: udp}, "3:4"] -> --publish 1:2/udp --publish 3:4
privileged: true -> --privileged
read_only: true -> --read-only
restart: always -> --restart always
runtime: nvidia -> --runtime nvidia
security_opt: [label=disable] -> --security-opt label=disable
shm_size: 1g -> --shm-size 1g
stop_signal: SIGINT -> --stop-signal SIGINT
sysctls: {net.core.somaxconn: 9} -> --sysctl net.core.somaxconn=9
tmpfs: /t -> --tmpfs /t
ulimits: {nofile: {soft: 1, hard: 2}} -> --ulimit nofile=1:2
user: u -> --user u
userns_mode: host -> --userns host
uts: host -> --uts host
volumes: [{type: bind, source: /a, target: /b, read_only: true, bind: {selinux: z}}] -> --volume /a:/b:ro,z
volumes: [{type: bind, source: /a, target: /b, bind: {propagation: rslave}}] -> --volume /a:/b:rslave
volumes: [{type: volume, source: v, target: /b, volume: {nocopy: true}}] -> --volume v:/b:nocopy
volumes: [{type: tmpfs, target: /t, read_only: true}] -> --tmpfs /t:ro
volumes_from: ["container:weights:ro"] -> --volumes-from weights:ro
working_dir: /w -> --workdir /w
"""
IRRELEVANT = """
{attach: false, build: ., develop: {watch: []}, expose: [1], profiles: [p], pull_policy: always, pull_refresh_after: 1d,
 stdin_open: true, tty: true, scale: 1, network_mode: bridge, networks: {default: null}, x-mine: 1,
 deploy: {mode: global, replicas: 1, endpoint_mode: vip, labels: [a], placement: {constraints: [a]}, x-mine: 1,
          update_config: {delay: 1s}, rollback_config: {delay: 1s}}}
"""
NAMED = """
annotations configs cpu_count cpu_percent cpu_rt_period cpu_rt_runtime credential_spec.file depends_on external_links
healthcheck.test isolation label_file labels links logging.driver mac_address models network_mode networks platform
post_start.command pre_stop.command provider.type scale secrets stop_grace_period storage_opt.size use_api_socket
volumes_from shm_sise
"""
NAMED_WITHIN = """
blkio_config.device_read_bps blkio_config.device_read_iops blkio_config.device_write_bps blkio_config.device_write_iops
blkio_config.weight_device deploy.replicas deploy.restart_policy deploy.resources.reservations.cpus
deploy.resources.reservations.generic_resources deploy.resources.reservations.devices.options gpus.options gpus.driver
gpus.capabilities deploy.resources.limits.memroy
"""


def opened(folder, keys):
    (folder / "compose.yaml").write_text(yaml.safe_dump({"services": {"llm": SERVER | keys}}))
    return read_source(str(folder / "compose.yaml"))[0]


def nested(path):
    key, _, rest = path.partition(".")
    return {key: nested(rest) if rest else "2"}


def spelled(launch):
    return " ".join(word for flag in launch.docker_flags for word in flag if word)


@pytest.fixture(autouse=True)
def without_compose(monkeypatch, request):
    if "installed" not in request.node.name:
        monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize("line", MAPPED.strip().splitlines())
def test_a_key_gives_its_docker_option(tmp_path, line):
    keys, flags = line.split(" -> ")
    launch = render(opened(tmp_path, yaml.safe_load(keys)))
    assert (spelled(launch), launch.notes) == (flags, ())


def test_an_irrelevant_key_gives_no_option_and_no_note(tmp_path):
    source = opened(tmp_path, yaml.safe_load(IRRELEVANT))
    launch = render(source)
    assert launch.docker_flags == launch.notes == write_back(source, launch, format="docker").warnings == ()


@pytest.mark.parametrize(
    ("path", "named"),
    [*((path, path.partition(".")[0]) for path in NAMED.split()), *((path, path) for path in NAMED_WITHIN.split())],
)
def test_any_other_key_is_named(tmp_path, path, named):
    (note,) = render(opened(tmp_path, nested(path))).notes
    assert note.endswith(f": {named}.")


@pytest.mark.parametrize(
    ("keys", "named", "flags"),
    [
        ("volumes: [{type: image, source: weights, target: /m}]", "volumes.type", ""),
        ("volumes: [{type: tmpfs, target: /t, tmpfs: {size: 1gb}}]", "volumes.tmpfs", "--tmpfs /t"),
        ("volumes: [{source: v, target: /m, volume: {subpath: a}}]", "volumes.volume.subpath", "--volume v:/m"),
        ("env_file: [{path: absent, required: false, format: raw}]", "env_file.format", ""),
        ("{ipc: 'service:a', pid: 'service:a'}", "ipc, pid", ""),
        ("volumes_from: [a, 'container:b']", "volumes_from", "--volumes-from b"),
    ],
)
def test_the_plan_and_exports_to_other_formats_name_what_is_left_out(tmp_path, keys, named, flags):
    source = opened(tmp_path, yaml.safe_load(keys))
    launch = render(source)
    assert spelled(launch) == flags and launch.notes[0].endswith(f": {named}.")
    warning = f"The export leaves out these keys of the Compose service: {named}."
    for format in ("docker", "recipe"):
        assert warning in write_back(source, launch, format=format).warnings
    own = write_back(source, launch)
    assert (own.text, own.warnings) == (source.text, ())


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_an_installed_compose_brings_keys_from_another_file_and_they_are_named(tmp_path):
    (tmp_path / "base.yaml").write_text("services:\n  base:\n    image: a\n    storage_opt: {size: 1G}\n")
    launch = render(opened(tmp_path, {"extends": {"file": "base.yaml", "service": "base"}}))
    assert launch.left_out == ("storage_opt",)
