import hashlib
import io
import tarfile

import pytest

from envbuild.errors import InputError
from envbuild.lock.downloads.cache import DownloadCache
from envbuild.net.http import Http
from envbuild.suite import cifar
from envbuild.util.progress import Progress


def batch(count):
    """Sorted by class."""
    return b"".join(bytes([number * 10 // count]) + bytes(cifar.RECORD - 1) for number in range(count))


def packed(train=3000):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        for name, content in {"data_batch_1.bin": batch(train), "test_batch.bin": batch(200)}.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


@pytest.fixture
def find(index, monkeypatch):
    monkeypatch.setattr(cifar, "URL", f"{index.url}/files/cifar")
    monkeypatch.delenv(cifar.VARIABLE)
    return lambda certifying=False: cifar.find_dataset(DownloadCache(Http()), Progress(), 2000, certifying)


def test_the_official_archive_is_known_by_its_hash_and_downloaded_once(find, index, monkeypatch):
    index.files["cifar"] = packed()
    assert find(certifying=True).kind == "generated"
    monkeypatch.setattr(cifar, "SHA256", hashlib.sha256(index.files["cifar"]).hexdigest())
    index.requests.clear()
    assert (find(certifying=True).kind, find().kind, index.downloads()) == ("official", "official", ["cifar"])


def test_with_no_download_it_says_so_and_only_a_gpu_run_asks_again(find, index):
    assert "generated images" in find().shortfall
    find()
    assert len(index.requests) == 1
    find(certifying=True)
    assert len(index.requests) == 2


def test_another_archive_is_unofficial_and_sampled_over_all_classes(find, tmp_path, monkeypatch):
    (tmp_path / "cifar-10-binary.tar.gz").write_bytes(packed())
    monkeypatch.setenv(cifar.VARIABLE, str(tmp_path / "cifar-10-binary.tar.gz"))
    dataset = find()
    labels = dataset.records(2000)[0][:: cifar.RECORD]
    assert (dataset.kind, len(labels), set(labels)) == ("unofficial", 2000, set(range(10)))


@pytest.mark.parametrize("content", [None, b"", b"<html>", packed()[:900], packed(train=10)], ids=range(5))
def test_unusable_data_is_bad_input(find, tmp_path, monkeypatch, content):
    if content is not None:
        (tmp_path / "data").write_bytes(content)
    monkeypatch.setenv(cifar.VARIABLE, str(tmp_path / "data"))
    with pytest.raises(InputError, match="as CIFAR-10"):
        find()
