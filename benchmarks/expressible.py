"""Print the page that says which of the engines' backends and cache dtypes kvgate can state.

The names are read from each engine's own registry, in the folder SOURCE. One that has no label in
expressible.toml counts as not expressible.
"""

import ast
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from kvgate.properties.ops.attention.features import DECLARABLE

_LABELS = Path(__file__).with_suffix(".toml")
_PLACEHOLDERS = ("TORCH_SDPA", "NO_ATTENTION", "CUSTOM")  # of vLLM, with no class of their own
_HEAD = """\
# What kvgate can state

A backend is expressible if a case can state the attention that its kernels compute, so that an
adapter can gate them. [vLLM](vllm.md), [SGLang](sglang.md) and [other kernels](targets.md) say
which are targets already.

`python -m benchmarks.expressible .venv/peers > docs/expressible.md` makes this page. The names come
from the registries of vLLM 0.35.0 and SGLang 1.0.1, and the answers are model-labelled from their
source."""


def _nodes(path: Path) -> Iterator[Any]:
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def _strings(path: Path, variable: str) -> list[str]:
    assignments = (node for node in _nodes(path) if isinstance(node, ast.Assign))
    (value,) = (node.value for node in assignments if ast.unparse(node.targets[0]) == variable)
    return [node.value for node in ast.walk(value) if isinstance(node, ast.Constant)]


def registered(source: Path) -> dict[str, dict[str, list[str]]]:
    classes = _nodes(source / "vllm/v1/attention/backends/registry.py")
    (enum,) = (node for node in classes if getattr(node, "name", "") == "AttentionBackendEnum")
    members = [ast.unparse(node.targets[0]) for node in enum.body if isinstance(node, ast.Assign)]
    calls = _nodes(source / "sglang/srt/layers/attention/attention_registry.py")
    return {
        "vllm": {
            "backends": [name for name in members if name not in _PLACEHOLDERS],
            "dtypes": _strings(source / "vllm/config/cache.py", "CacheDType"),
        },
        "sglang": {
            "backends": [
                node.args[0].value
                for node in calls
                if isinstance(node, ast.Call)
                and ast.unparse(node.func) == "register_attention_backend"
            ],
            "dtypes": _strings(
                source / "sglang/srt/arg_groups/choices.py", "BUILT_IN_KV_CACHE_DTYPES"
            ),
        },
    }


def _section(title: str, names: list[str], groups: list[dict[str, Any]]) -> str:
    labelled = {name for group in groups for name in group["names"]}
    unlabelled = {"names": sorted({*names} - labelled), "why_not": "It has not been read yet."}
    rows, count = [], 0
    for group in (*groups, unlabelled):
        if present := [name for name in group["names"] if name in names]:
            if unknown := {*group.get("needs", ())} - {*DECLARABLE}:
                raise click.ClickException(f"kvgate has no feature {', '.join(sorted(unknown))}")
            if "why_not" in group:
                answer = f"**No.** {group['why_not']}"
            else:
                count += len(present)
                needs = f", with {_listed(group['needs'])}" if group["needs"] else ""
                answer = f"Yes{needs}. {group.get('note', '')}".strip()
            rows.append(f"| {_listed(present)} | {answer} |")
    return "\n".join(
        [f"## {title}: {count} of {len(names)}", "", "| Names | Expressible |", "|---|---|", *rows]
    )


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page(source: Path) -> str:
    labels, names = tomllib.loads(_LABELS.read_text(encoding="utf-8")), registered(source)
    sections = (
        _section(f"{engine}'s {words}", names[engine.lower()][kind], labels[engine.lower()][kind])
        for engine in ("vLLM", "SGLang")
        for kind, words in (("backends", "backends"), ("dtypes", "cache dtypes"))
    )
    return "\n\n".join([_HEAD, *sections]) + "\n"


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(source: Path) -> None:
    click.echo(page(source), nl=False)


if __name__ == "__main__":
    main()
