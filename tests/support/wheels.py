"""Small, valid wheels."""

import base64
import hashlib
import io
import zipfile
from unittest import mock


def wheel(name, version, files=None, requires=(), tag="py3-none-any", entry_points=None, stored=(), zip64=False):
    """Return a wheel's file name and bytes. A file whose folder is `bin` is executable."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
    extras = {line.rpartition("extra == ")[2].strip("'\"") for line in requires if "extra == " in line}
    metadata += [f"Provides-Extra: {extra}" for extra in sorted(extras)]
    files = {
        **(files or {}),
        f"{stem}.dist-info/METADATA": "\n".join(["Metadata-Version: 2.1", *metadata, ""]),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **({f"{stem}.dist-info/entry_points.txt": entry_points} if entry_points else {}),
    }
    files = {path: content.encode() if isinstance(content, str) else content for path, content in files.items()}
    quoted = {path: f'"{path}"' if "," in path else path for path in files}
    record = [f"{quoted[path]},sha256={record_hash(content)},{len(content)}\n" for path, content in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    out = io.BytesIO()
    limit = 0 if zip64 else zipfile.ZIP64_LIMIT  # with none, the directory takes zip64's form too
    with mock.patch.object(zipfile, "ZIP64_LIMIT", limit), zipfile.ZipFile(out, "w") as archive:
        for path, content in files.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = (0o100755 if "/bin/" in path else 0o100644) << 16
            member.compress_type = zipfile.ZIP_STORED if path in stored else zipfile.ZIP_DEFLATED
            with archive.open(member, "w", force_zip64=zip64) as stream:
                stream.write(content)
    return f"{stem}-{tag}.whl", out.getvalue()


def record_hash(content):
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
