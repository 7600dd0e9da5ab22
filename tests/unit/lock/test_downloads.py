import hashlib
import random

import pytest

from envbuild.errors import MachineError
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.net.conda import mirror_in_condarc
from envbuild.net.http import Http

CONTENT = random.Random(0).randbytes(300_000)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def fetch(index):
    index.files["file"] = CONTENT
    return lambda: DownloadCache(Http()).fetch(f"{index.url}/files/file", SHA256)


def test_a_file_is_downloaded_once(fetch, index):
    assert fetch().read_bytes() == fetch().read_bytes() == CONTENT
    assert index.downloads() == ["file"]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", ["truncate", "corrupt", 429, 503])
def test_a_passing_fault_is_retried(fetch, index, fault, ranges):
    index.faults["file"], index.ranges = [fault, fault], ranges
    assert fetch().read_bytes() == CONTENT
    assert len(index.requests) == 3


def test_a_cut_download_goes_on_where_it_stopped(fetch, index):
    index.faults["file"] = ["truncate"]
    fetch()
    assert [span for _, span in index.requests] == [None, "bytes=150000-"]


@pytest.mark.parametrize(("fault", "words"), [("corrupt", "not the expected"), (500, "tried 5"), (404, "404")])
def test_a_lasting_fault_is_named_and_leaves_no_file(fetch, index, fault, words):
    index.faults["file"] = [fault] * 9
    with pytest.raises(MachineError, match=words):
        fetch()
    assert not DownloadCache(Http()).path(SHA256).exists()


def test_a_damaged_cache_entry_is_fetched_again(fetch):
    fetch().write_bytes(b"rot")
    assert fetch().read_bytes() == CONTENT


def test_a_login_goes_to_its_own_host_alone(index):
    with type(index)() as other:
        for each in (index, other):
            each.login, each.files["file"] = "me:secret", b"x"
        http = Http()
        http.remember_login(index.url, ("me", "secret"))
        assert http.get(f"{index.url}/files/file").content == b"x"
        with pytest.raises(MachineError, match="refused"):
            http.get(f"{other.url}/files/file")


@pytest.mark.parametrize(
    ("settings", "mirror"),
    [
        ("channel_alias: https://m.example/c/", "https://m.example/c/conda-forge"),
        ("channels: [defaults, 'https://m.example/conda-forge']", "https://m.example/conda-forge"),
        ("custom_channels: {conda-forge: 'https://m.example'}", "https://m.example/conda-forge"),
        ("channels: [conda-forge]", None),
        ("{{", None),
    ],
)
def test_the_users_conda_mirror_is_found(settings, mirror):
    assert mirror_in_condarc(settings) == mirror
