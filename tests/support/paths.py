"""Where the repository and the tests' own data are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
FORMAT_1 = DATA / "format-1"
