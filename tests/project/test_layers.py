import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
HTTP = ("fastapi", "starlette", "uvicorn")
MODULES = [path for path in (ROOT / "eccomamba_app").rglob("*.py") if not path.match("eccomamba_app/__*")]


def unit(path):
    return path.relative_to(ROOT).parts[1].removesuffix(".py")


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_each_layer_imports_only_from_those_above_it():
    listing = re.search(r"```text\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    depth = {name: n for n, line in enumerate(listing.splitlines()) for name in line.split("  ")[0].split()}
    assert set(depth) == set(map(unit, MODULES))
    for path in MODULES:
        for package, *rest in imports(path):
            if package == "eccomamba_app" and rest[0] != unit(path):
                assert depth[rest[0]] < depth[unit(path)], f"{path} imports {rest[0]}"
            assert package != "monailabel" or path.parent.name == "monai", path
            assert package not in HTTP or unit(path) in ("server", "cli"), path
            assert package != "torch" or depth[unit(path)] > depth["datasets"], path


def test_only_the_command_line_prints_or_exits():
    for path in MODULES:
        calls = {ast.unparse(node.func) for node in nodes(path) if isinstance(node, ast.Call)}
        assert unit(path) == "cli" or not calls & {"print", "sys.exit", "exit"}, path
