"""What a server says of itself on its pages: which engine it is, how it is set up and how loaded it is."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping

from autotune.client.http import Client, together
from autotune.engines import Counters, Engine, engine_for, known_engines, read_counters

_READINGS, _PAUSE_S = 4, 0.5
# By engine: a page, and what only that engine writes on it. The first that fits decides.
_SIGNS = (
    ("vllm", "/metrics", r"(?m)^vllm:"),
    ("sglang", "/metrics", r"(?m)^sglang[:_]"),
    ("llama_cpp", "/props", r'"default_generation_settings"'),
    ("sglang", "/server_info", r'"max_total_num_tokens"'),
    ("sglang", "/get_server_info", r'"max_total_num_tokens"'),
    ("vllm", "/v1/models", r'"owned_by": ?"vllm"'),
)


async def read_pages(client: Client) -> dict[str, str]:
    """Fetch every page that a known engine has, and return those that this server answers, by path."""
    paths = sorted({"/v1/models", *(path for engine in known_engines().values() for path in engine.info_paths)})
    answers = await together(*map(client.fetch, paths))
    return {path: body for path, (status, body) in zip(paths, answers, strict=True) if status == 200}


def engine_of(pages: Mapping[str, str]) -> Engine:
    return engine_for(next((name for name, path, sign in _SIGNS if re.search(sign, pages.get(path, ""))), "unknown"))


async def read_load(client: Client) -> tuple[Counters, ...]:
    """Read the counters; several times if requests are waiting, to tell a queue from a moment's wait."""
    readings: list[Counters] = []
    while len(readings) < _READINGS:
        status, body = await client.fetch("/metrics")
        if status != 200:
            break
        readings.append(read_counters(body))
        if not readings[-1].waiting:
            break
        await asyncio.sleep(_PAUSE_S)
    return tuple(readings)
