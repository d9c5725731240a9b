"""Where this opforge came from, as a URL that pip installs the same one from.

The name `opforge` on PyPI is another project's, so a requirement must have a URL.
"""

from __future__ import annotations

import json
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

_SOURCES = Path(__file__).resolve().parents[2]


def url() -> str | None:
    """It holds no credentials, and nothing that a shell or YAML reads within quotes."""
    record = _direct_url()
    if not record:
        return None
    found, options = _public(record["url"]), []
    if "dir_info" in record:
        found = _upstream(Path(unquote(urlsplit(found).path))) or found
    elif vcs := record.get("vcs_info"):
        found = f"{vcs['vcs']}+{found}@{vcs['commit_id']}"
    elif digest := record.get("archive_info", {}).get("hashes", {}).get("sha256"):
        options.append(f"sha256={digest}")
    if "subdirectory" in record:
        options.append(f"subdirectory={record['subdirectory']}")
    found += f"#{'&'.join(options)}" if options else ""
    return quote(found, safe="/:@+%#&=[]")


def _direct_url() -> dict[str, Any]:
    """What the installer has recorded (PEP 610), or else the checkout that runs."""
    for installed in metadata.distributions(name="opforge"):
        if text := installed.read_text("direct_url.json"):
            return dict(json.loads(text))
    is_checkout = (_SOURCES / "codegen/opforge").is_dir()
    return {"url": _SOURCES.as_uri(), "dir_info": {}} if is_checkout else {}


def _upstream(checkout: Path) -> str | None:
    """The commit of a clone, at its remote, which other machines can reach."""
    if not (checkout / ".git").exists():
        return None
    try:
        remote = _git(checkout, "config", "remote.origin.url")
        commit = _git(checkout, "rev-parse", "HEAD")
    except (OSError, subprocess.CalledProcessError):
        return None
    # git's short form, as in `git@github.com:owner/repository.git`.
    remote = re.sub(r"^([^/:]+):(?!//)/?", r"ssh://\1/", remote)
    is_remote = re.match("(https?|ssh|git)://", remote)
    return f"git+{_public(remote)}@{commit}" if is_remote else None


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "-C", str(folder), *arguments]
    return subprocess.check_output(
        command, stderr=subprocess.DEVNULL, text=True
    ).strip()


def _public(address: str) -> str:
    """Without the user, password and query, any of which may be a token."""
    parts = urlsplit(address)
    login, _, host = parts.netloc.rpartition("@")
    # ssh needs its user, whose name is no secret.
    user = f"{login.partition(':')[0]}@" if login and parts.scheme == "ssh" else ""
    return f"{parts.scheme}://{user}{host}{parts.path}"
