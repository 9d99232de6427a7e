import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import mmrnet

PACKAGE = Path(mmrnet.__file__).parent
LAYERS = [
    "execution",
    "tables",
    "stats",
    "report",
    "dicom",
    "model",
    "inference",
    "training",
    "ct",
    "pacs",
    "workflows",
    "review",
    "cli",
]


def test_imports_point_one_way():
    assert {file.parent.name for file in PACKAGE.glob("*/*.py")} == set(LAYERS)
    for file in [*PACKAGE.glob("*/**/*.py"), *PACKAGE.glob("[!_]*.py")]:
        own = LAYERS.index(file.relative_to(PACKAGE).parts[0]) if file.parent != PACKAGE else -1
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
                package, layer, *_ = [*name.split("."), ""]
                assert package != "wsi_bridge", file
                assert package != "mmrnet" or layer not in LAYERS[own + 1 :], f"{file}: {name}"


def test_reading_dicom_needs_no_other_part_of_its_package():
    for file in PACKAGE.glob("dicom/reading/*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mmrnet.dicom"):
                assert node.module.startswith("mmrnet.dicom.reading"), f"{file}: {node.module}"


def test_the_first_layers_and_the_command_load_no_torch():
    light = "; ".join(f"from mmrnet.{layer} import *" for layer in [*LAYERS[:5], "cli"])
    code = f"{light}; import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def imports_at_run_time(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports_at_run_time(child)


def test_no_modules_import_each_other_even_inside_functions():
    root = PACKAGE.parent
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for file in [*PACKAGE.rglob("*.py"), *(root / "wsi_bridge").rglob("*.py")]
    }
    graph = {
        module: {
            name if name in files else name.rpartition(".")[0]
            for name in imports_at_run_time(ast.parse(file.read_bytes()))
        }
        for module, file in files.items()
    }
    assert "mmrnet.codes" in graph["mmrnet.errors"]
    TopologicalSorter(graph).prepare()  # Its CycleError names the modules of a circle.
