"""`eccomamba labels`."""

import getpass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from eccomamba_app.studies import Datastore

app = typer.Typer(help="The labels that were submitted to the server.", no_args_is_help=True)

Studies = Annotated[
    str | None, typer.Option(metavar="DIR|URL", help="As given to `eccomamba serve`. Default: the samples.")
]


class Layout(StrEnum):
    decathlon = "decathlon"
    nnunet = "nnunet"


@app.command("list")
def list_versions(case: Annotated[str | None, typer.Argument()] = None, studies: Studies = None) -> None:
    """List every version of every label, or of one case's."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None)
    for heading in ("case", "version", "time (UTC)", "sender", "began from", "absent", "unlabelled"):
        table.add_column(heading, overflow="fold")
    for each in _open(studies).history(case):
        start = f"{each.model} {each.began_from}" if each.began_from else ""
        start = f"label version {each.restored_from}" if each.restored_from else start
        facts = (each.case, str(each.number), f"{each.time:%Y-%m-%d %H:%M}", each.sender, start)
        table.add_row(
            *(Text(_printable(cell)) for cell in (*facts, ", ".join(each.absent), ", ".join(each.unlabelled)))
        )
    console = Console()
    Console(width=None if console.is_terminal else 1000).print(
        table if table.rows else "There is no such label."
    )


@app.command()
def restore(case: str, version: int, studies: Studies = None) -> None:
    """Make an earlier version the latest. Later versions are kept too."""
    store = _open(studies)
    restored = store.restore(case, version, getpass.getuser())
    store.mirror(case)
    typer.echo(f"Version {version} is the latest again, as version {restored.number}.")


@app.command()
def export(
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    studies: Studies = None,
    model: Annotated[str | None, typer.Option(help="Needed if there are labels for several models.")] = None,
    layout: Annotated[Layout, typer.Option("--format")] = Layout.decathlon,
    partial: Annotated[
        bool,
        typer.Option("--partial", help="Also cases with unlabelled structures, which become background."),
    ] = False,
) -> None:
    """Write each case's latest label and its scan as a Decathlon or nnU-Net data set."""
    from eccomamba_app.errors import InputError
    from eccomamba_app.registry import Registry
    from eccomamba_app.studies import export as exporting
    from eccomamba_app.studies.labelled import submitted_cases

    cases = submitted_cases(_open(studies), model)
    if len(models := sorted({str(case.model) for case in cases})) > 1:
        raise InputError(f"There are labels for {' and '.join(models)}. Choose one with --model.")
    chosen = [case for case in cases if partial or exporting.is_complete(case)]
    left = f" Left out {len(cases) - len(chosen)} with unlabelled structures; --partial includes them."
    left = left if len(chosen) < len(cases) else ""
    if not chosen:
        raise InputError(f"There is no label to export.{left}")
    exporting.export(chosen, Registry().serving(models[0]).card, out, layout.value)
    typer.echo(f"Wrote {len(chosen)} of {len(cases)} labelled cases to {out}.{left}")


def _open(studies: str | None) -> "Datastore":
    from eccomamba_app.errors import InputError
    from eccomamba_app.studies.location import folder_of
    from eccomamba_app.studies.store import INDEX, STATE, Datastore

    if not ((folder := folder_of(studies)) / STATE / INDEX).is_file():
        raise InputError(
            f"No server has run on {folder}. Give --studies as you gave it to `eccomamba serve`."
        )
    return Datastore(folder)


def _printable(text: str) -> str:
    return "".join(sign if sign.isprintable() else "?" for sign in text)
