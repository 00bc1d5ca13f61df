import ast
from pathlib import Path

import haltline

ROOT = Path(haltline.__file__).parent
# A package imports only from its own level and those before it.
LEVELS = [
    {"errors", "schema", "logs", "progress", "__init__", "__version__"},
    {"monitor", "probes"},
    {"bundle"},
    {"engine", "data"},
    {"papers", "rules"},
    {"calibrate"},
    {"server", "report", "check"},
    {"cli", "__main__"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_one_way_and_only_three_packages_know_vllm():
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    for path in ROOT.rglob("*.py"):
        package = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for first, second, *_ in (name for name in imports(path) if len(name) > 1):
            if first == "haltline":
                assert level[second] <= level[package], (path, second)
            assert first != "vllm" or package in ("engine", "server", "check"), path
