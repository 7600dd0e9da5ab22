"""The entry point of both `python -m smoke` and `python /path/to/smoke`."""

import os
import sys


def import_own_folder() -> None:
    """Make this folder importable as `smoke`, with neither it nor its parent on the module path."""
    import importlib.util

    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    spec = importlib.util.spec_from_file_location("smoke", os.path.join(folder, "__init__.py"))
    assert spec is not None
    sys.modules["smoke"] = importlib.util.module_from_spec(spec)


if __name__ == "__main__":
    if not __package__:
        import_own_folder()
    from smoke.cli import main

    sys.exit(main(sys.argv[1:]))
