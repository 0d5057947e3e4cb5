"""`eccomamba evaluate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from eccomamba_app.cli.shared import Device, print_table
from eccomamba_app.errors import InputError

_HEADINGS = {"dice": "Dice", "hd95": "HD95 (mm)"}
_PICTURE_HEADINGS = {
    "dice": "Dice",
    "hd95": "HD95 (pixels)",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "accuracy": "Accuracy",
}


def evaluate(
    data: Annotated[Path, typer.Argument(help="A labelled data set, or a server's studies folder.")],
    model: Annotated[str, typer.Option(help="The model to score.")],
    version: Annotated[str | None, typer.Option(help="The default is the served version.")] = None,
    split: Annotated[
        Literal["train", "validation", "test", "all"] | None,
        typer.Option(
            help="The default is test where the data set has one, or else all but known training cases."
        ),
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write every score to this file too.")] = None,
    device: Device = None,
) -> None:
    """Dice and HD95, for each structure and case."""
    from pydantic import TypeAdapter
    from rich.console import Console
    from rich.progress import track

    from eccomamba_app.datasets import open_dataset, splits
    from eccomamba_app.inference import evaluation
    from eccomamba_app.inference.segmenter import Segmenter
    from eccomamba_app.storage import write_atomically

    cases = splits.recall(model, open_dataset(data).cases)
    if split is None and any(case.split == "test" for case in cases):
        split = "test"
    chosen = [case for case in cases if (split in ("all", case.split) if split else case.split != "train")]
    if not chosen:
        raise InputError(
            f"{data} has no {split or 'held-out'} cases. List some in split.json, or use --split all."
        )
    segmenter = Segmenter.load(model, device, version)
    console = Console(stderr=True)
    scored = track(chosen, "Scoring", console=console, transient=True, disable=not console.is_terminal)
    result = evaluation.evaluate(segmenter, scored)

    headings = _PICTURE_HEADINGS if segmenter.card.modality == "photo" else _HEADINGS
    present = [score for score in result.scores if score.in_reference]
    rows = [[score.case, score.structure, *(getattr(score, key) for key in headings)] for score in present]
    print_table(["Case", "Structure", *headings.values()], rows)
    # Only training on this machine leaves a record, so the others may have been trained on too.
    which = split or (
        "all" if len(chosen) == len(cases) else f"without {len(cases) - len(chosen)} training cases"
    )
    typer.echo(f"\n{model} {segmenter.version} on {len(chosen)} cases ({which})")
    means = [result.by_structure(key) for key in headings]
    rows = [[name, *(mean.get(name) for mean in means)] for name in means[0]]
    print_table(["Structure", *headings.values()], [*rows, ["mean", *map(result.mean, headings)]])
    missed = [score for score in present if not score.predicted]
    for title, scores in (
        ("Predicted but not in the reference", result.invented),
        ("Missed, so no HD95", missed),
    ):
        if scores:
            typer.echo(f"{title}: " + ", ".join(f"{score.structure} in {score.case}" for score in scores))
    if json:
        write_atomically(json, TypeAdapter(list[evaluation.Score]).dump_json(result.scores, indent=1))
