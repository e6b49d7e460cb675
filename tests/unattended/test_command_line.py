"""An unattended study from the command line: a server in a real container, tuned, killed, resumed and handed back."""

from tests.support.images import scripted_image
from tests.support.owner import wait_until

STUDY = """\
recipe: container:{name}
trials: 2
quick: true
quality: none
sampler: grid
workloads: [{{name: chat, concurrency: [1], max_tokens: 16}}]
space:
  kv_cache_dtype: [auto, fp8_e4m3]
"""


def test_a_killed_study_resumes_detached_hands_the_server_back_and_exports_a_script(served, owner):
    owners = served().start("--rm", "--network", "host", scripted_image(), "sleep", "infinity")
    serve = (
        f"vllm serve acme/tiny --host 127.0.0.1 --port {owners.port} --max-model-len 4096 --no-enable-prefix-caching"
    )
    owners.shell(f"nohup {serve} --api-key k3y-of-the-owner >/tmp/serve.log 2>&1 &")
    owners.ready()
    owner.write("study.yaml", STUDY.format(name=owners.name))
    notice = 'echo "$AUTOTUNE_STUDY $AUTOTUNE_VERDICT" >> ended # token=n0tice-s3cret'

    first = owner.spawn(
        "study", "start", "study.yaml", "--pause", owners.name, "--until", "2999-01-01T07:00", "--on-end", notice
    )
    wait_until(lambda: first.poll() is not None or ((study := owner.study()) and study.trials))
    first.kill()
    assert "Pausing" in "".join(first.communicate())
    assert not owners.answers()

    owner.run("study", "resume", "--detach")
    ended = wait_until(lambda: (owner.folder / "ended").exists() and (owner.folder / "ended").read_text(), 500)

    assert owners.answers()
    assert owners.containers() == [owners.name]
    study = owner.study()
    assert [trial.outcome for trial in study.trials] == ["measured", "measured"]
    assert ended.split()[0] == study.name
    assert len(ended.splitlines()) == 1
    assert study.goal.handback_s > study.trials[0].boot.seconds
    script = owner.read("study", "export", "--trial", 1).stdout
    assert "docker run -d" in script
    assert [line for line in script.splitlines() if line.startswith("#") and "add" in line and "fp8_e4m3" in line]
    stored = b"".join(
        path.read_bytes() for path in owner.home.rglob("*") if path.is_file() and path.name != "on-end.json"
    )
    assert b"k3y-of" not in stored + script.encode()
    assert b"n0tice" not in stored
