"""Headers against those of `tarfile`. Other bytes would give every image another digest."""

import tarfile

from hypothesis import example, given, settings
from hypothesis import strategies as st

from envbuild.util.tar_header import tar_header

names = st.builds(str.__mul__, st.text("ab/ é🙂\udcff", min_size=1, max_size=4), st.integers(1, 140))


@settings(max_examples=200)
@given(
    path=names,
    kind=st.sampled_from([tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE]),
    size=st.integers(0, 2**40),
    mode=st.sampled_from([0o644, 0o100755, 0o1777]),
    owner=st.sampled_from([0, 1000, 2**21 - 1, 2**21, 2**32 - 2]),
    link=st.just("") | names,
)
@example("a" * 100, tarfile.REGTYPE, 8**11 - 1, 0o644, 0, "b" * 100)
@example("a" * 100, tarfile.DIRTYPE, 8**11, 0o644, 0, "b" * 101)
@example("a" * 511, tarfile.SYMTYPE, 0, 0o644, 0, "b" * 512)
def test_a_header_is_the_one_that_tarfile_writes(path, kind, size, mode, owner, link):
    info = tarfile.TarInfo(path)
    info.type, info.size, info.mode, info.linkname, info.mtime = kind, size, mode, link, 315619200
    info.uid = info.gid = owner
    expected = info.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
    assert tar_header(path, kind, size, mode, owner, 315619200, link) == expected
