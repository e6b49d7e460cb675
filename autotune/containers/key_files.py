"""Tell which of a container's files are credentials, and mask the secrets in its other files."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import pairwise

from autotune.containers.containers import ServerProcess
from autotune.secrets import TOKEN_SHAPE

_KEY_FILE = re.compile(
    r"/(\.?([\w-]+[_-])?(token|api[_-]?key)(\.txt)?|stored_tokens|\.(netrc|git-credentials|pypirc|npmrc|pgpass|env)"
    r"|\.?(credentials|secrets?)(\.(json|txt|env|ya?ml|toml))?|id_(rsa|dsa|ecdsa|ed25519)|[^/]+\.(key|p12|pfx)"
    r"|\.docker/config\.json|\.kube/config|\.ngc/config|\.config/gh/hosts\.yml)$"
    r"|/\.(ssh|aws|azure|gnupg|secrets|config/gcloud|modelscope/credentials)/"
)
# Packages have folders named `token`, and code that only looks like a secret.
_IN_A_PACKAGE = re.compile(r"/((site|dist)-packages|node_modules)/")
_NAMES_A_KEY_FILE = re.compile(r"(key|token|secret|password)[-_]?(file|path)$", re.IGNORECASE)
# In each of these, the last group that matched is the secret.
_ANYWHERE = (
    re.compile(TOKEN_SHAPE.pattern.encode()),
    re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----([A-Za-z0-9+/=\s\\]{64,})-----END"),
)
_OUTSIDE_PACKAGES = (
    re.compile(rb"""(?:_TOKEN|API_KEY|ACCESS_KEY|PASSWORD|_SECRET)=["']?(\w[\w.~+/=-]{5,})(?=["'\s;]|$)"""),
    re.compile(rb"""(?m)(?:--|^ *)(?:api[-_]key|hf[-_]token)(?:[ =]|: +)["']?(\w[\w.~+/=-]{5,})"""),
    re.compile(rb"""://[\w.-]*:([^\s/@$'"{<%]+)@"""),
)


def is_key_file(path: str) -> bool:
    """Return whether a file is, by its name, one that only holds credentials."""
    return bool(_KEY_FILE.search(path)) and not _IN_A_PACKAGE.search(path)


def named_key_files(server: ServerProcess) -> Iterator[str]:
    """Yield the absolute paths that the server is given by a flag such as --api-key-file, or by such a variable."""
    joined = (word.partition("=")[::2] for word in server.argv)
    for name, path in (*pairwise(server.argv), *joined, *server.env.items()):
        if path and _NAMES_A_KEY_FILE.search(name):
            yield path if path.startswith("/") else f"{server.folder.rstrip('/')}/{path.removeprefix('./')}"


def masked(path: str, data: bytes, secrets: Collection[str]) -> bytes:
    """Return a file's content with an `x` for each byte of a secret, so that its length and syntax stay the same."""
    for secret in secrets:
        if len(secret) >= 16 or (len(secret) >= 8 and re.search(r"\d", secret) and not secret.isdigit()):
            data = data.replace(secret.encode(), b"x" * len(secret.encode()))  # a plain word may be code too
    is_code = _IN_A_PACKAGE.search(path) or path.endswith(".py")
    for pattern in _ANYWHERE if is_code else (*_ANYWHERE, *_OUTSIDE_PACKAGES):
        data = pattern.sub(_with_its_secret_masked, data)
    return data


def _with_its_secret_masked(match: re.Match[bytes]) -> bytes:
    start, end = (at - match.start() for at in match.span(match.lastindex or 0))
    return match[0][:start] + b"x" * (end - start) + match[0][end:]
