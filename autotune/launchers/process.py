"""The process launcher: the recipe's command, run on the host from PATH."""

from __future__ import annotations

from autotune.hosts.agent import machine
from autotune.launchers import shell
from autotune.launchers.backend import Attempt, Backend, Deployment, Ending, Needs
from autotune.launchers.checkpoints import WeightsLocation, locations
from autotune.launchers.docker.layout import compile_variables
from autotune.recipes.launch import Launch

_INHERITED = ("MAX_JOBS", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")


class ProcessBackend(Backend):
    """Runs the recipe's command on the host itself."""

    def needs(self, launch: Launch) -> Needs:
        needs, host = Needs(), self.context.host
        # Shell before the server may well change PATH.
        sure = launch.shell_before.strip() in ("", "exec") and "$" not in launch.env.get("PATH", "")
        for program in ("bash", *(launch.argv[:1] if sure else ())):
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

    def deployment(self, attempt: Attempt) -> Deployment:
        return ProcessDeployment(self.context, attempt)


class ProcessDeployment(Deployment):
    """A server that is its watchdog's child."""

    def start(self) -> None:
        context, launch = self.context, self.attempt.launch
        inherited = {name: value for name in _INHERITED if (value := context.host.call(machine.variable, name))}
        env = inherited | shell.environment(context, launch)
        env |= compile_variables(launch, env, context.host.account["home"], self.attempt.cache_key)
        self.job.start(
            {
                "argv": [context.host.call(machine.which, "bash") or "bash", "-c", shell.script(launch)],
                "env": {"PYTHONUNBUFFERED": "1", **env},
                "hidden": shell.hidden_values(context, env),
                "floor_gib": context.options.memory_floor_gib,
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
