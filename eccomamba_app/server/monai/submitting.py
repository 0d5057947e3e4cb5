"""A label from Slicer, read as its sender meant it."""

from pathlib import Path

from eccomamba_app import io
from eccomamba_app.errors import InputError
from eccomamba_app.image.masks import NamedMask
from eccomamba_app.inference import choice
from eccomamba_app.io.named import submitted_values
from eccomamba_app.labelling.service import Service
from eccomamba_app.labelling.submissions import Receipt
from eccomamba_app.measure.overlap import dice
from eccomamba_app.server.monai import options, overlaps
from eccomamba_app.server.monai.clients import Clients, Origin
from eccomamba_app.server.monai.tools import NAMES_ADVICE
from eccomamba_app.studies import Scan


def submit(clients: Clients, name: str, file: Path, asked: options.Submit, origin: Origin) -> Receipt:
    service, user, workspace = clients.service, asked.user, clients.service.workspace
    canonical = service.library.structures.canonical

    def read(scan: Scan) -> tuple[NamedMask, NamedMask]:
        """The label, and the scene as the server knows it."""
        with workspace.turn(user, scan) as stored:
            scene = workspace.mask_of(stored, scan)
        if asked.label_info is not None or io.suffix(file) == ".seg.nrrd":
            names = submitted_values([segment.name for segment in asked.label_info or ()])
        else:  # a script's label, with the model's own ids
            model = asked.model if asked.model in service.models.names else service.models.fitting(scan.image)
            names = dict(enumerate(service.models.card(str(model)).names, start=1))
        mask = io.read_named(file, scan.image, names, NAMES_ADVICE, lambda name: scene.where(canonical(name)))
        return mask.renamed(canonical), scene

    def fits(scan: Scan) -> bool | None:
        try:
            mask, scene = read(scan)
        except InputError:
            return False
        return mask.descends_from(scene) if scene.filled else None

    extension = origin.temporary_files or any(segment.idx for segment in asked.label_info or ())
    scan = clients.named(user, name, extension, fits).scan
    with clients.overlaps.editing(user, scan) as quirks:
        mask, scene = read(scan)
        if io.suffix(file) != ".seg.nrrd" or not io.read_segments(file):  # those show their overlaps
            mask = overlaps.resolved(quirks, mask, scene, ())
        _check_import(service, scan, mask, scene)
        return service.submissions.submit(user, scan, mask, asked.model)


def _check_import(service: Service, scan: Scan, mask: NamedMask, scene: NamedMask) -> None:
    """Import Label gives a file's values the names of the server's list, which is that of all models."""
    structures = service.library.structures
    places = {name: structures.names.index(name) for name in mask.filled if name in structures.names}

    def misnamed(names: tuple[str, ...]) -> dict[str, str]:
        return {name: names[at] for name, at in places.items() if at < len(names) and names[at] != name}

    def check(meant: dict[str, str], reference: NamedMask) -> None:
        if any(
            dice(mask.where(given), reference.where(right))
            > 0.5
            > dice(mask.where(given), reference.where(given))
            for given, right in meant.items()
        ):
            renames = ", ".join(f"'{given}' to '{right}'" for given, right in meant.items())
            raise InputError(
                "These segments seem to come from Import Label, which gave them the names of another model's "
                f"structures. Nothing was stored. Rename {renames}, and submit again."
            )

    versions = [each for each in service.studies.history.versions(scan.case) if each.content == scan.content]
    for version in {each.names: each for each in versions}.values():
        if meant := misnamed(tuple(map(structures.canonical, version.names))):
            check(meant, structures.read(version))
    for card in service.models.cards() if not mask.descends_from(scene) else ():
        if (meant := misnamed(structures.of(card))) and not choice.problem_with(scan.image, card):
            check(meant, service.proposals.of_model(card.name, scan, "background").mask)
