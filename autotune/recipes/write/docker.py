"""Write a new `docker run` command that gives the container what a recipe's launcher, and so its trials, gave it."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath

from autotune.errors import InputError
from autotune.launch import Copy, Launch, Mount
from autotune.recipes.conventions import HF_HOME, OWN_USER, conventions_of
from autotune.recipes.docker_options import OPTIONS
from autotune.recipes.text.shell import for_double_quotes, quote
from autotune.recipes.write.start_command import assignment, spelled
from autotune.recipes.write.word_edits import laid_out

_STAGE = "/mnt/recipe"


def new_command(launch: Launch, origin: str) -> tuple[str, list[str]]:
    """A command that does what the recipe's launcher would, and what it leaves undone."""
    if launch.image is None:
        raise InputError(f"{origin} names no container, so it has no docker command. Export it as a recipe.")
    mounts, steps = _preparation(launch)
    flags = _flags(launch, mounts)
    lines = ["docker run"]
    lines += [name if value is None else f"{name} {_host_word(value)}" for name, value in flags]
    lines += [f"-e {assignment(name, value)}" for name, value in {**conventions_of(launch).env, **launch.env}.items()]
    if steps or launch.shell_before or launch.shell_after or launch.shell_words:
        lines += [f"-e {name}" for name in launch.secrets if name not in launch.env]
        server = laid_out(launch.argv, lambda at: _in_script(spelled(launch, launch.argv[at])))
        before = "\n".join([*steps, launch.shell_before or ("" if launch.shell_after else "exec ")])
        script = f"{_in_script(before)}{server}{_in_script(launch.shell_after)}"
        lines += ["--entrypoint bash", f'{quote(launch.image)} -c "{script}"']
    else:
        words = launch.argv[1:]
        lines += [f"--entrypoint {quote(launch.argv[0])}", quote(launch.image)]
        lines += [laid_out(words, lambda at: quote(words[at]))] if words else []
    making = ""
    if ("--user", OWN_USER) in flags:  # Docker would make a missing folder root's
        folders = [HF_HOME, *conventions_of(launch).kernel_caches.values()]
        making = f"mkdir -p {' '.join(map(_host_word, folders))}\n"
    return making + " \\\n  ".join(lines) + "\n", list(_left_undone(launch))


def _in_script(text: str) -> str:
    """For double quotes, inside which a terminal's history expansion would still take a `!`."""
    return for_double_quotes(text).replace("!", "\"'!'\"")


def _flags(launch: Launch, mounts: list[str]) -> list[tuple[str, str | None]]:
    def identity(name: str, value: str | None) -> tuple[str, str]:
        """Return what a recipe's own flag must share with one of the launcher's to replace it."""
        if name in ("--volume", "--mount"):
            return "--volume", Mount.of(name, str(value)).target
        if name == "--ulimit":
            return name, str(value).partition("=")[0]
        return name, str(value) if name in OPTIONS and OPTIONS[name].kind.repeats else ""

    own = [flag for flag in launch.docker_flags if flag[0] != "--entrypoint"]
    taken = {identity(*flag) for flag in own} | ({("--rm", "")} if "--restart" in dict(own) else set())
    conventions = conventions_of(launch)
    caches = {**conventions.kernel_caches, conventions.hf_home: HF_HOME}
    given = [("--rm", None), *conventions.flags, *(("--volume", f"{path}:{inner}") for inner, path in caches.items())]
    usual = [flag for flag in given if identity(*flag) not in taken]
    return [*usual, *own, *(("--volume", mount) for mount in mounts)]


def _host_word(value: str) -> str:
    if value == OWN_USER:
        return f'"{value}"'
    return "~/" + quote(value[2:]) if value.startswith("~/") else quote(value, every_reference=True)


def _preparation(launch: Launch) -> tuple[list[str], list[str]]:
    """The read-only mounts, and the steps inside the container, that apply mods and `pre_exec`."""
    mounts: list[str] = []
    steps = []

    def staged(path: str) -> str:
        mounts.append(f"{path}:{_STAGE}/{len(mounts)}:ro")
        return f"{_STAGE}/{len(mounts) - 1}"

    for mod in launch.mods:
        if mod.path:
            place, folder = staged(mod.path), quote(f"/workspace/mods/{mod.name}")
            unpack = f"python3 -m zipfile -e {place}" if mod.path.endswith(".zip") else f"cp -r {place}/."
            run = f'(export WORKSPACE_DIR="$PWD" && cd {folder} && chmod +x run.sh && ./run.sh)'
            steps.append(f"mkdir -p {folder} && {unpack} {folder} && {run} || exit")
    for step in launch.pre_exec:
        if isinstance(step, Copy):
            place, dest = staged(step.source), quote(step.dest)
            name = quote(PurePosixPath(step.source).name)
            steps.append(
                f"mkdir -p {dest} && {{ cp -r {place}/. {dest} 2>/dev/null || cp {place} {dest}/{name}; }} || exit"
            )
        else:
            steps.append(f"bash -c {shlex.quote(step)} || exit")
    return mounts, steps


def _left_undone(launch: Launch) -> Iterator[str]:
    if missing := [mod.name for mod in launch.mods if mod.path is None]:
        yield f"These mods were not found, so the command does not apply them: {', '.join(missing)}. It may not start."
    if launch.post_exec or launch.post_commands:
        yield "The command does not run the recipe's `post_exec` or `post_commands`."
    if launch.nodes > 1:
        yield f"The recipe needs {launch.nodes} nodes, and this command starts only one container."
    conventions = conventions_of(launch)
    if tuned := conventions.tuned_kernels:
        options = " ".join(f"-e {name}={value}" for name, value in tuned.env.items())
        yield f"If you have run `sparkrun tune`, add what sparkrun would: -v {tuned.source}:{tuned.target} {options}."
    if conventions.allows_io_uring and "instanttensor" in launch.argv:
        yield "instanttensor needs io_uring, which sparkrun allows and Docker's default seccomp profile does not."
