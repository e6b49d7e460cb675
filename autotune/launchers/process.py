"""The process launcher: the recipe's command, run on the host from PATH."""

from __future__ import annotations

import re
from dataclasses import replace

from autotune.hosts.agent import machine, programs
from autotune.hosts.job import running
from autotune.launch import Launch
from autotune.launchers import caches, shell
from autotune.launchers.backend import Attempt, Backend, Deployment, Ending, Needs
from autotune.launchers.checkpoints import WeightsLocation, is_offline, locations

_ONLY_ENTERS = re.compile(r"(?:\s*(?:cd|source|\.|export|set|conda activate) [^;&|\n]*(?:&&|;|\n))*\s*(?:exec\s+)?")
_PRINT_PATH = 'path=$(command -v "$0") && cd "$(dirname "$path")" && echo "program: $PWD/${path##*/}"'
_KERNEL_PACKAGES = ("torch", "triton", "flashinfer")  # a new one changes speeds as a new engine does


def _is_on_path(launch: Launch) -> bool:
    """Whether its program can be looked up beforehand. Shell before the server may well change PATH."""
    return launch.shell_before.strip() in ("", "exec") and "$" not in launch.env.get("PATH", "")


class ProcessBackend(Backend):
    """Runs the recipe's command on the host itself."""

    def needs(self, launch: Launch) -> Needs:
        needs, host = Needs(), self.context.host
        for program in ("bash", *(launch.argv[:1] if _is_on_path(launch) else ())):
            if not host.call(machine.which, program, None if program == "bash" else launch.env.get("PATH")):
                needs.faults.append(
                    f"{program} is not on the PATH of {host}. Install it there, give its full path in the recipe, "
                    "or run the recipe's image with --launcher docker."
                )
        skipped = [f"mod {mod.name}" for mod in launch.mods]
        skipped += [key for key, steps in (("pre_exec", launch.pre_exec), ("post_exec", launch.post_exec)) if steps]
        if skipped:
            self.context.say(f"The process launcher has no container, so it does not apply: {', '.join(skipped)}.")
        return needs

    def locations(self, launch: Launch) -> list[WeightsLocation]:
        return locations(self.context.host, launch, None)

    def contents(self, launch: Launch) -> dict[str, str]:
        program = launch.argv[0] if _is_on_path(launch) else self._program_after_shell(launch)
        if not program:
            return {}
        packages = [launch.engine, *_KERNEL_PACKAGES]
        digest = self.context.host.call(programs.digest, program, launch.env.get("PATH"), packages)
        return {f"the engine that `{launch.argv[0]}` runs": digest} if digest else {}

    def _program_after_shell(self, launch: Launch) -> str | None:
        """Its path, where the shell before it does no more than enter a folder or an environment."""
        if not _ONLY_ENTERS.fullmatch(launch.shell_before):
            return None
        script = replace(launch, argv=("sh", "-c", _PRINT_PATH, launch.argv[0]), shell_after="").script()
        env = shell.environment(self.context, launch)
        hidden, output = shell.hidden_values(self.context, env), bytearray()
        with running(self.context, {"argv": ["bash", "-c", script], "env": env, "hidden": hidden}) as job:
            job.wait(output.extend)
        found = re.search(r"^program: (.+)$", output.decode(errors="replace"), re.MULTILINE)
        return found[1] if found else None

    def keeps_offline(self, launch: Launch) -> bool:
        inherited = self.context.host.call(machine.variable, "HF_HUB_OFFLINE") or ""
        return is_offline({"HF_HUB_OFFLINE": inherited, **launch.env})

    def deployment(self, attempt: Attempt) -> Deployment:
        return ProcessDeployment(self.context, attempt)


class ProcessDeployment(Deployment):
    """A server that is its watchdog's child."""

    def start(self) -> None:
        context, launch = self.context, self.attempt.launch
        env = shell.environment(context, launch)
        if not context.host.call(machine.variable, "MAX_JOBS"):
            env |= caches.compiler_limit(env)
        script = shell.script(launch, caches.words_for(self.attempt.cache_folder))
        self.job.start(
            {
                "argv": [context.host.call(machine.which, "bash") or "bash", "-c", script],
                "env": {"PYTHONUNBUFFERED": "1", **env},
                "hidden": shell.hidden_values(context, env),
                "floor": self.memory_floor(),
            }
        )

    def copy_log(self, *, to_the_end: bool = False) -> None:
        self.job.copy_output(self.attempt.log.feed, to_the_end=to_the_end)

    def ending(self) -> Ending | None:
        state = self.job.state()
        if state["lost"]:
            return Ending(lost="its watchdog was killed or the host restarted")
        return None if state["status"] is None else Ending(state["status"])

    def run_beside(self, script: str) -> int | None:
        return 0  # there is no container to run it in, as `needs` has said

    def remove(self, grace_s: float) -> None:
        self.job.remove(grace_s)
