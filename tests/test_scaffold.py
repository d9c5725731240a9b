"""A new project's CI installs the opforge that wrote it, never the name on PyPI."""

import json
import shlex
import subprocess

import pytest
import yaml
from packaging.requirements import Requirement

from opforge import origin, scaffold
from opforge.spec.diagnostics import UserError
from support.projects import ROOT

GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc", "requested_revision": "main"}}
WHEEL = {"archive_info": {"hashes": {"sha256": "123"}}}


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    """The URL that a new project's CI has, given the installer's record."""

    def url_in_ci(record):
        info = tmp_path / "site/opforge-0.1.0.dist-info"
        info.mkdir(parents=True)
        if record:
            (info / "direct_url.json").write_text(json.dumps(record))
        monkeypatch.setattr("sys.path", [str(info.parent)])
        scaffold.write(tmp_path / "new")
        ci = yaml.safe_load((tmp_path / "new/.github/workflows/ci.yml").read_text())
        commands = [step.get("run", "") for step in ci["jobs"]["test"]["steps"]]
        [install] = [c for c in commands if c.startswith("pip") and "opforge" in c]
        requirement = Requirement(shlex.split(install)[2])
        assert requirement.name == "opforge"
        return requirement.url

    scaffold.write(tmp_path / "first")  # Its imports need the real path.
    return url_in_ci


@pytest.mark.parametrize(
    ("record", "url"),
    [
        (
            {"url": "https://example.org/o.git", **GIT},
            "git+https://example.org/o.git@abc",
        ),
        (
            {"url": "https://me:s3cret@example.org/o", **GIT},
            "git+https://example.org/o@abc",
        ),
        (
            {"url": "https://s3cret@example.org/o", **GIT},
            "git+https://example.org/o@abc",
        ),
        (
            {"url": "ssh://git@example.org/o", "subdirectory": "a b", **GIT},
            "git+ssh://git@example.org/o@abc#subdirectory=a%20b",
        ),
        (
            {"url": "https://example.org/o.whl?token=s3cret", **WHEEL},
            "https://example.org/o.whl#sha256=123",
        ),
        ({"url": "file:///it's%20$mine", "dir_info": {}}, "file:///it%27s%20%24mine"),
    ],
)
def test_the_installers_record_gives_the_url(installed_from, tmp_path, record, url):
    assert installed_from(record) == url
    assert f"'opforge @ {url}'" in (tmp_path / "new/README.md").read_text()


@pytest.mark.parametrize(
    ("remote", "url"),
    [
        (
            "https://me:s3cret@example.org/o.git",
            "git+https://example.org/o.git@{commit}",
        ),
        ("git@example.org:me/o.git", "git+ssh://git@example.org/me/o.git@{commit}"),
        ("/another/folder", "{clone}"),
        (None, "{clone}"),
    ],
)
def test_a_clone_stands_for_its_commit_at_its_remote(
    installed_from, tmp_path, remote, url
):
    clone = tmp_path / "a clone"
    clone.mkdir()

    def git(*words):
        author = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
        return subprocess.check_output(["git", *author, *words], cwd=clone, text=True)

    git("init", "-q")
    git("commit", "--allow-empty", "--no-gpg-sign", "-m", "Start")
    if remote:
        git("remote", "add", "origin", remote)
    wanted = url.format(commit=git("rev-parse", "HEAD").strip(), clone=clone.as_uri())
    assert installed_from({"url": clone.as_uri(), "dir_info": {}}) == wanted


def test_a_checkout_that_is_not_installed_stands_for_itself(
    installed_from, monkeypatch
):
    monkeypatch.setattr(origin, "_upstream", lambda checkout: None)
    assert installed_from(None) == ROOT.as_uri()


def test_with_no_record_the_ci_asks_for_the_url(installed_from, monkeypatch, tmp_path):
    monkeypatch.setattr(origin, "_SOURCES", tmp_path)
    assert installed_from(None) == "${OPFORGE_URL:?}"


def test_a_file_in_a_folders_place_stops_it_before_anything_is_written(tmp_path):
    (tmp_path / ".github").write_text("mine")
    with pytest.raises(UserError, match=r"already has a file \.github"):
        scaffold.write(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".github"]
