"""Signs certificates and checks their signatures through cosign, with a key and no outside service."""

from __future__ import annotations

import base64
import functools
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from envbuild.errors import InputError, MachineError
from envbuild.release.certificate import PREDICATE_TYPE, RefusedError

_LONGEST_MESSAGE = 400  # characters of what cosign says
_PRIVATE_KEY_HINT = "--key takes the private key, and COSIGN_PASSWORD its password"
_NOT_SIGNED_WITH_KEY = re.compile("no matching attestations|none of the attestations matched|no valid bundles")


def signature_tag(digest: str) -> str:
    """Return the tag under which cosign keeps the signed statements about the image with this digest."""
    return digest.replace(":", "-") + ".att"


class Cosign:
    """The cosign program, with one key."""

    def __init__(self, key: str) -> None:
        """Check that cosign is installed. The key is a file, or any address that cosign takes, such as env://NAME."""
        if "://" not in key and not Path(key).is_file():
            raise InputError(f"there is no key {key}", hint="`cosign generate-key-pair` makes one")
        if not shutil.which("cosign"):
            raise MachineError("--key needs cosign, which is not installed", hint="install it, as from conda-forge")
        self.key = key

    def check_private_key(self) -> None:
        """Raise InputError unless the key can sign."""
        process = subprocess.run(["cosign", "public-key", f"--key={self.key}"], capture_output=True, text=True)
        if process.returncode:
            raise InputError(
                "cosign can't sign with this key",
                process.stderr.partition("\n")[0][:_LONGEST_MESSAGE],
                _PRIVATE_KEY_HINT,
            )

    def sign(self, reference: str, predicate: dict[str, Any]) -> None:
        """Sign a certificate's body and attach it to an image. Nothing goes to a transparency log."""
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(predicate, file)
            file.flush()
            process = self._run("attest", reference, f"--predicate={file.name}", "--tlog-upload=false", "--yes")
        if process.returncode:
            raise _error_from("sign", process.stderr, _PRIVATE_KEY_HINT)

    def statements(self, reference: str) -> list[bytes]:
        """Return the certificates of an image that this key has signed. Raise RefusedError if there are none."""
        process = self._run("verify-attestation", reference, "--insecure-ignore-tlog")
        if process.returncode and _NOT_SIGNED_WITH_KEY.search(process.stderr):
            raise RefusedError("its certificate is not signed with this key")
        if process.returncode:
            raise _error_from("check the signature", process.stderr, "--key takes the public key here")
        return [base64.b64decode(json.loads(line)["payload"]) for line in process.stdout.splitlines() if line.strip()]

    def _run(self, verb: str, reference: str, *options: str) -> subprocess.CompletedProcess[str]:
        command = [
            "cosign",
            verb,
            f"--key={self.key}",
            f"--type={PREDICATE_TYPE}",
            *options,
            *_compatibility_flags(verb),
            reference,
        ]
        return subprocess.run(command, capture_output=True, text=True, errors="replace")


@functools.cache
def _compatibility_flags(verb: str) -> list[str]:
    """Return the flags that make cosign 3 behave as cosign 2 does, leaving out any that this cosign lacks."""
    help_text = subprocess.run(["cosign", verb, "--help"], capture_output=True, text=True).stdout
    return [f"{flag}=false" for flag in ("--new-bundle-format", "--use-signing-config") if flag in help_text]


def _error_from(action: str, stderr: str, key_hint: str) -> InputError | MachineError:
    """Turn what a failed cosign printed into an error: an InputError if the key is at fault."""
    why = next((line for line in stderr.splitlines() if line.startswith("Error:")), stderr)[:_LONGEST_MESSAGE]
    if re.search(r"(reading|loading)[\w ]* key|decrypt|PEM", why):
        return InputError(f"cosign can't {action} with this key", why, key_hint)
    return MachineError(f"cosign can't {action}", why)
