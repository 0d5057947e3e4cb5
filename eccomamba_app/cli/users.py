"""`eccomamba users`."""

import socket
from typing import Annotated

import typer

app = typer.Typer(help="Who may use a server that listens on a network.", no_args_is_help=True)


@app.command()
def add(
    name: str,
    server: Annotated[
        str | None,
        typer.Option(help="The server's address as users reach it. Default: http://THIS-HOST:8000."),
    ] = None,
) -> None:
    """Add a user, and print their personal address."""
    from eccomamba_app.server import users

    typer.echo((server or f"http://{socket.gethostname()}:8000").rstrip("/") + users.add(name))
    typer.echo(f"Give this to {name} alone: it is their password, and cannot be shown again.", err=True)


@app.command("list")
def list_users() -> None:
    """List the users."""
    from eccomamba_app.server import users

    lines = [f"{user.name}\tadded {user.added:%Y-%m-%d}" for user in users.all_users()]
    typer.echo("\n".join(lines) or "There are no users. Add one with `eccomamba users add NAME`.")


@app.command()
def remove(name: str) -> None:
    """Revoke a user's address at once. Their labels stay."""
    from eccomamba_app.server import users

    users.remove(name)
    typer.echo(f"Removed {name}.")
