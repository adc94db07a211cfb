"""Print docs/api.md, from the docstrings of the public names. `make docs` runs this script."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import click

import kvgate
from kvgate.properties.ops.attention.hazards import HAZARDS

HEAD = """\
# API reference

<!-- `make docs` generates this page. Edit the docstrings, and not this page. -->
<!-- fmt:off -->

The names on this page keep working from one release to the next. The rest of the package may
change. [Backends, capabilities and batches](backend.md) explains the main types, with examples.
The C interface is [`kvgate.h`](ports.md#c-and-cuda-c), at version 1.

`import kvgate` loads neither torch nor Triton."""

# The public methods of each class. Its other methods are for kvgate's own use.
METHODS = {
    "Backend": [
        *["update_cache", "forward", "unsupported"],
        *["rope_and_update_cache", "copy_pages", "merge_states", "fused_step", "plan"],
        *["indexer_logits", "indexer_topk", "compress", "merge_ranks"],
    ],
    "Capabilities": ["reasons_against", "refuse_undeclared"],
    "Case": ["but"],
    "Peer": ["find", "call"],
}
INTERNAL_FIELDS = {"guard_pages", "slow_to_load"}  # Only kvgate's own adapters set these.
# The public names of the modules that have no `__all__`.
NAMES = {
    "kvgate.kernels.attention": ["paged_attention"],
    "kvgate.kernels.cache_write": ["write_cache"],
    "kvgate.kernels.plan": ["plan_attention"],
    "kvgate.kernels.rope_write": ["rope_and_write_cache"],
    "kvgate.kernels.page_copy": ["copy_pages"],
    "kvgate.kernels.merge_states": ["merge_states"],
    "kvgate.kernels.sparse.attention": ["sparse_attention"],
    "kvgate.kernels.sparse.write": ["write_packed"],
    "kvgate.kernels.sparse.indexer": ["indexer_logits", "top_k"],
    "kvgate.kernels.sparse.compress": ["compress"],
    "kvgate.kernels.sparse.ranks": ["merge_ranks"],
    "kvgate.interpreter": ["enable"],
    "kvgate.adapters.peer": ["Peer"],
    "kvgate.adapters.loading": ["load"],
    "kvgate.cli": ["main"],
}
ORACLE = [
    *["attention", "cache", "fp8", "layouts", "masks", "merge", "rope"],
    *["packed", "selection", "parallel", "compress"],
]
WIDTH = 100


def page() -> Iterator[str]:
    """Yield the blocks of the page, which blank lines separate."""
    yield HEAD
    yield from module("kvgate", [name for name in kvgate.__all__ if name != "strategies"])
    yield from module("kvgate.strategies", kvgate.strategies.__all__)
    for name, members in NAMES.items():
        yield from module(name, members)
    yield from oracle()
    yield from hazards()


def module(name: str, members: list[str]) -> Iterator[str]:
    imported = importlib.import_module(name)
    yield f"## `{name}`"
    yield summary(imported)
    for member in members:
        value = getattr(imported, member)
        yield f"### `{member}`"
        if inspect.isclass(value):
            yield from a_class(value)
        elif isinstance(value, click.Command):
            yield prose(value.callback)
        else:
            yield from a_function(value)


def a_class(cls: type) -> Iterator[str]:
    yield prose(cls)
    bases = [base for base in reversed(cls.__mro__) if declares_fields(base)]
    if declared := "\n\n".join(filter(None, (fields(base, cls) for base in bases))):
        yield code(declared)
    for name in METHODS.get(cls.__name__, []):
        yield f"#### `{cls.__name__}.{name}`"
        yield from a_function(getattr(cls, name))


def a_function(function: Any) -> Iterator[str]:
    yield code(signature(function))
    yield prose(function)


def declares_fields(cls: type) -> bool:
    return cls.__module__.startswith("kvgate") and bool(inspect.get_annotations(cls))


def fields(base: type, cls: type) -> str:
    """Return the source of the public fields that `cls` gets from `base`, with their comments."""
    subclasses = cls.__mro__[: cls.__mro__.index(base)]
    hidden = INTERNAL_FIELDS.union(*map(inspect.get_annotations, subclasses))
    source = textwrap.dedent(inspect.getsource(base))
    lines, kept, previous_end = source.splitlines(), [], 0
    for node in ast.parse(source).body[0].body:
        if is_listed(node, hidden):
            above = lines[previous_end : node.lineno - 1]
            kept += [line for line in above if line.strip()[:1] in ("", "#")]
            kept += lines[node.lineno - 1 : node.end_lineno]
        previous_end = node.end_lineno
    return textwrap.dedent("\n".join(kept)).strip()


def is_listed(node: ast.stmt, hidden: set[str]) -> bool:
    match node:
        case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
            return not (name.startswith("_") or name.isupper() or name in hidden)
    return False


def signature(function: Any) -> str:
    """Return the signature as the source spells it, which no library's version can change."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    arguments = ast.unparse(node.args).replace("=", " = ")
    if len(one_line := f"{node.name}({arguments}){returns}") <= WIDTH:
        return one_line
    # A space inside an argument is no place to break the line.
    glued = arguments.replace(" ", "\0").replace(",\0", ", ")
    wrapped = textwrap.indent(textwrap.fill(glued, WIDTH - 4), "    ").replace("\0", " ")
    return f"{node.name}(\n{wrapped}\n){returns}"


def oracle() -> Iterator[str]:
    yield "## `kvgate.reference`"
    yield summary(importlib.import_module("kvgate.reference"))
    rows = []
    for name in ORACLE:
        described = summary(importlib.import_module(f"kvgate.reference.{name}"))
        rows.append([f"[`{name}`](../reference/{name}.py)", described])
    yield table(["Module", "What it holds"], rows)


def hazards() -> Iterator[str]:
    yield "## Hazards and their assumptions"
    yield "These are the names that `Case.hazards` and `Capabilities.assumes` take."
    rows = [
        [f"`{name}`", hazard.means, ", ".join(f"`{each}`" for each in hazard.waived_by)]
        for name, hazard in HAZARDS.items()
    ]
    yield table(["Hazard", "It means that", "Assumptions that turn it off"], rows)


def docstring(value: Any) -> str:
    if not (text := inspect.getdoc(value)):
        raise ValueError(f"{value!r} is public, so it needs a docstring")
    return text


def prose(value: Any) -> str:
    """Return the docstring as Markdown. A line such as "key, value: ..." becomes a list item."""
    return re.sub(r"^([a-z_]\w*(?:, \w+)*): ", r"- `\1`: ", docstring(value), flags=re.MULTILINE)


def summary(value: Any) -> str:
    """Return the first paragraph of the docstring, on one line."""
    return " ".join(docstring(value).split("\n\n")[0].split())


def code(text: str) -> str:
    return f"```python\n{text}\n```"


def table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


if __name__ == "__main__":
    print("\n\n".join(page()))
