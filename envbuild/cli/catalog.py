"""`envbuild catalog`: show the facts, and learn new releases."""

from __future__ import annotations

from typing import Annotated

import typer

from envbuild import api
from envbuild.cli import options as shared
from envbuild.cli.options import flag
from envbuild.cli.output import finish, say, table
from envbuild.cli.progress import terminal_session

app = typer.Typer(rich_markup_mode=None, help="Show the solver's facts and rules, or learn new releases.")


@app.callback(invoke_without_command=True)
def _overview(context: typer.Context, json: shared.Json = False) -> None:
    if context.invoked_subcommand is None:
        show(None, json)


@app.command()
def show(
    topic: Annotated[str | None, typer.Argument(help="A framework, cuda, cudnn or gpus. Default: an overview.")] = None,
    json: shared.Json = False,
) -> None:
    """List what the catalog knows. --json adds the source of each fact."""
    finish(api.catalog_show(topic), json, _show_rows)


@app.command()
def rules(json: shared.Json = False) -> None:
    """List the rules, by the names that --ignore-rule takes."""
    finish(api.catalog_rules(), json, _show_rules)


@app.command()
def update(
    dry_run: Annotated[bool, flag("--dry-run", "Show the changes and write nothing.")] = False,
    shipped: Annotated[bool, flag("--shipped", "For maintainers: write envbuild's own file, not an overlay.")] = False,
    json: shared.Json = False,
) -> None:
    """Learn new releases from the package index's metadata, without downloading wheels."""
    with terminal_session() as session:
        result = api.catalog_update(dry_run=dry_run, shipped=shipped, session=session)
    finish(result, json, _show_update)


def _show_rows(result: api.CatalogRows) -> None:
    columns = [column for column in result.rows[0] if column != "sources"]
    lines = []
    for row in result.rows:
        lines.append([str(row[column] or "-") for column in columns])
    table(columns, lines)


def _show_rules(result: api.CatalogRules) -> None:
    label_width = max(len(rule.name) for rule in result.rules) + 2
    for rule in result.rules:
        say(rule.summary, rule.name.ljust(label_width))


def _show_update(result: api.CatalogUpdate) -> None:
    for line in result.changes:
        sign, _, change = line.partition(" ")
        say(change, f"{sign} ")
    if result.file:
        print(f"Wrote {result.file}")
    else:
        print("Nothing was written." if result.changes else "The catalog is up to date.")
