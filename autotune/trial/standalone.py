"""Every probe, on a server that someone else started."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Callable

import httpx

from autotune.client.endpoint import listed_models
from autotune.client.http import Client, run
from autotune.errors import AutotuneError, InputError
from autotune.probe_result import ProbeResult
from autotune.quality.suites import fidelity
from autotune.records import Item, ProbeOptions
from autotune.secrets import Secrets, hide_password
from autotune.trial.http_probes import HttpProbes
from autotune.trial.sweep import sweep

_NO_REFERENCE = (
    "Quality was not measured: fidelity needs a reference, which only a study has. "
    "Use --quality tools, or a JSONL file of your own prompts and answers."
)


def probe_server(
    url: str,
    options: ProbeOptions,
    *,
    api_key: str | None = None,
    model: str | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> ProbeResult:
    """Measure speed, run the checks, and then run the suite at the highest concurrency that gave no errors."""
    api_key = api_key.strip() if api_key else None
    client = open_client(url, api_key=api_key, model=model, stall_timeout_s=options.stall_timeout_s)
    root, model = client.url, str(client.model)
    scrub = Secrets({"API_KEY": api_key} if api_key else None).scrub
    nonce = secrets.token_hex(8)  # the server may have cached an earlier run's prompts
    probes = HttpProbes(root, options, api_key=api_key, model=model, has_draft_model=None, scrub=scrub, nonce=nonce)
    for sentence in (sentence for workload in options.workloads for sentence in workload.about):
        say(sentence)
    speeds = sweep(probes, options, lambda where: say(f"Measuring the speed of {model}: {where}"))
    say("Running the checks")
    checks = probes.checks()
    suite = probes.choose_suite(checks)
    if suite.name == fidelity.NAME and not options.own_items:
        return ProbeResult(model, speeds, checks, suite, (), None, (_NO_REFERENCE,))
    width = max((speed.concurrency for speed in speeds if speed.samples and not speed.errors), default=1)
    items: list[Item] = []
    for start in range(0, len(suite.items), width):
        names = suite.items[start : start + width]
        say(f"Running {suite.name}: {start + len(names)} of {len(suite.items)}")
        items += probes.items(suite, names)
    quality = suite.pool(item.score for item in items if item.score is not None)
    unscored = Counter(item.detail for item in items if item.score is None)
    notes = tuple(f"{count} of {len(items)} items were {why}" for why, count in unscored.items())
    if min(width, len(items)) > 1:
        notes += (f"Items ran up to {width} at a time, which lengthens their turns. --concurrency 1 runs each alone.",)
    return ProbeResult(model, speeds, checks, suite, tuple(items), quality, notes)


def open_client(url: str, *, api_key: str | None, model: str | None, stall_timeout_s: float) -> Client:
    """Return a client of the server at an address that the user typed, once it has answered and has that model."""
    root = root_of(url)
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise InputError("The API key holds characters that cannot be sent in a header. Copy it again.")
    client = Client(root, api_key=api_key, model=model, stall_timeout_s=stall_timeout_s)
    client.model = _choose_model(client, api_key)
    return client


def root_of(url: str) -> str:
    """Return a server's address without the path of any of its pages."""
    root = url.strip() if "://" in url else f"http://{url.strip()}"
    for ending in ("/", "/chat/completions", "/models", "/v1", "/metrics"):
        root = root.removesuffix(ending)
    try:
        address = httpx.URL(root)
        if address.scheme in ("http", "https") and address.host and 0 < (address.port or 80) < 65_536:
            return root
    except (httpx.InvalidURL, ValueError):
        pass
    raise InputError(f"{hide_password(url)!r} is not a server's address. Write it like http://localhost:8000.")


def _choose_model(client: Client, api_key: str | None) -> str:
    status, body = run(client.fetch("/v1/models"))
    where = hide_password(client.url)
    if status == 0:
        raise AutotuneError(f"Nothing answers at {where} ({body}). Check that the server is up, and its host and port.")
    if status in (401, 403):
        problem = "refused the API key" if api_key else "needs an API key"
        raise InputError(f"The server at {where} {problem} (HTTP {status}). Put the right one in AUTOTUNE_API_KEY.")
    if status >= 500:
        raise AutotuneError(f"The server at {where} is not ready (HTTP {status}). Wait until its model has loaded.")
    names = [model["id"] for model in listed_models(body)]
    if client.model and (not names or client.model in names):
        return client.model
    if not names:
        raise InputError(f"{where}/v1/models lists no model (HTTP {status}). Check the URL, or name one with --model.")
    if not client.model and len(names) == 1:
        return str(names[0])
    if f"{client.model}:latest" in names:  # Ollama's full name
        return f"{client.model}:latest"
    problem = f"has no model {client.model!r}" if client.model else "has several models"
    raise InputError(f"The server at {where} {problem}. Choose one with --model: {', '.join(names[:20])}.")
