"""Runs a user's shell script so that no failure in it goes unnoticed.

`sh -e` alone overlooks a command that fails before a pipe, inside `$(...)`, or before an `&&`.
"""

from __future__ import annotations

import shlex

# Under bash, this puts `(exit $?)` before each top-level command, so that a failed `a && b` stops the script too.
# bash itself says where such a command ends: at a line up to which the text parses.
_UNDER_BASH = r"""
script= command= guard=
while IFS= read -r line; do
  command+=$line$'\n'
  if [[ $line != *\\ && -z $("$BASH" -O extglob -n -c "$command" 2>&1) ]]; then
    script+=$guard$command command= guard='(exit $?); '
  fi
done <<<"$1"
options=(-e -o pipefail)
shopt -s inherit_errexit 2>/dev/null && options+=(-O inherit_errexit)
[ "$BASH" -ef /bin/sh ] || options+=(-O xpg_echo)
exec "$BASH" "${options[@]}" -c "$script$guard$command" sh
"""

_CHOOSE_SHELL = """
for bash in /bin/bash /usr/bin/bash; do [ -x $bash ] && exec $bash -c {under_bash} sh {script}; done
echo "envbuild needs bash in the image, to notice every failure in a command" >&2
exit 127
"""


def strict_script(script: str) -> str:
    """Return a program for any /bin/sh that runs a script, and fails as soon as a line or a part of a pipe fails."""
    return _CHOOSE_SHELL.format(under_bash=shlex.quote(_UNDER_BASH), script=shlex.quote(script))
