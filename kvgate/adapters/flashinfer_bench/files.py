"""Read and validate a solution and its definition, without running anything in them."""

import glob
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

import msgspec

from kvgate.core import jsonfile
from kvgate.core.errors import CannotRun, unknown
from kvgate.properties.ops.attention.capabilities import Capabilities

MEBIBYTES = 8
_SHARED = ("kv_indptr", "kv_indices", "sm_scale")
_OPTIONAL = ("qo_indptr", "kv_last_page_len")
_INPUTS = {
    "gqa_paged": ("q", "k_cache", "v_cache"),
    "mla_paged": ("q_nope", "q_pe", "ckv_cache", "kpe_cache"),
}


class Axis(msgspec.Struct):
    type: Literal["const", "var"]
    value: int | None = None


class TensorSpec(msgspec.Struct):
    dtype: str
    shape: list[str] | None = None


class Definition(msgspec.Struct):
    name: str
    op_type: Literal["gqa_paged", "mla_paged"]
    axes: dict[str, Axis]
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    reference: str
    constraints: list[str] = []

    def __post_init__(self) -> None:
        needed = (*_INPUTS[self.op_type], *_SHARED)
        if surplus := self.inputs.keys() - {*needed, *_OPTIONAL}:
            raise ValueError(unknown("input", min(surplus), (*needed, *_OPTIONAL)))
        if missing := {*needed} - self.inputs.keys():
            raise ValueError(f"the input {min(missing)} is missing")
        if [*self.outputs] not in (["output"], ["output", "lse"]):
            given = ", ".join(self.outputs)
            raise ValueError(f"the outputs must be output and lse, in that order, not {given}")
        dtypes = {self.inputs[name].dtype for name in _INPUTS[self.op_type]}
        if dtypes != {self.outputs["output"].dtype}:
            raise ValueError("the query, the caches and the output must have one dtype")
        if self.size("page_size") > 1 and "kv_last_page_len" not in self.inputs:
            raise ValueError("pages of more than one token need the input kv_last_page_len")
        self._check_axes()
        self.capabilities()

    def _check_axes(self) -> None:
        """Refuse an axis that no tensor has, such as a window's size, since it would be ignored."""
        specs = (self.inputs | self.outputs).values()
        used = {axis for spec in specs for axis in spec.shape or ()}
        if undefined := used - self.axes.keys():
            raise ValueError(unknown("axis", min(undefined), self.axes))
        if unused := self.axes.keys() - used:
            raise ValueError(f"no input or output has the axis {min(unused)}, so it has no effect")

    def constant_axes(self) -> list[str]:
        return [name for name, axis in self.axes.items() if axis.type == "const"]

    def size(self, axis: str) -> int:
        value = self.axes[axis].value if axis in self.constant_axes() else None
        if value is None or value < 1:
            raise ValueError(f"the axis {axis} must be a positive constant")
        return value

    def capabilities(self) -> Capabilities:
        """Return the one shape and dtype that the definition describes, with dense tensors."""
        latent, heads = self.op_type == "mla_paged", self.size("num_qo_heads")
        kv_heads = 1 if latent else self.size("num_kv_heads")
        if heads % kv_heads:
            raise ValueError(f"{heads} query heads cannot share {kv_heads} KV heads")
        sizes: dict[str, Any]
        if latent:
            rank, rotary = self.size("head_dim_ckv"), self.size("head_dim_kpe")
            sizes = {"requires": {"mla"}, "latent_sizes": [(rank + rotary, rank)]}
        else:
            sizes = {"head_sizes": [self.size("head_dim")]}
        return Capabilities(
            dtypes=[self.outputs["output"].dtype],
            page_sizes=[self.size("page_size")],
            kv_heads=[kv_heads],
            gqa_ratios=[heads // kv_heads],
            max_query_len=None if "qo_indptr" in self.inputs else 1,
            features=self.outputs.keys() & {"lse"},
            assumes={"dense_strides", "exact_page_list"},
            **sizes,
        )


class Source(msgspec.Struct):
    path: str
    content: str

    def __post_init__(self) -> None:
        path = PurePosixPath(self.path)
        if path.is_absolute() or ".." in path.parts or not path.name or "\0" in self.path:
            raise ValueError(f"the source {self.path!r} must be a file inside the solution")


class Build(msgspec.Struct):
    language: str
    entry_point: str
    destination_passing_style: bool = True


class Solution(msgspec.Struct):
    name: str
    definition: str
    spec: Build
    sources: list[Source]

    def __post_init__(self) -> None:
        file, _, function = self.spec.entry_point.partition("::")
        if not function or file not in [source.path for source in self.sources]:
            raise ValueError(f"entry_point {self.spec.entry_point!r} is not SOURCE::FUNCTION")


class Files(NamedTuple):
    solution: Solution
    definition: Definition
    definition_path: Path


def reference_of(definition: Definition) -> Solution:
    """Return a definition's own reference, as one of its solutions."""
    build = Build("python", "main.py::run", destination_passing_style=False)
    sources = [Source("main.py", definition.reference)]
    return Solution(f"{definition.name}_reference", definition.name, build, sources)


def load(path: Path) -> Files:
    """Read a solution and its definition. A definition's file gives its reference as a solution."""
    found = jsonfile.load(path, _solution_or_definition, MEBIBYTES)
    if isinstance(found, Definition):
        return Files(reference_of(found), found, path)
    where = _definition_file(path, found.definition)
    definition = jsonfile.load(where, lambda x: msgspec.convert(x, Definition), MEBIBYTES)
    if definition.name != found.definition:
        raise CannotRun(f"{where} defines {definition.name!r}, not {found.definition!r}")
    return Files(found, definition, where)


def _solution_or_definition(fields: Any) -> Solution | Definition:
    if not isinstance(fields, dict) or not fields.keys() & {"sources", "op_type"}:
        raise ValueError(
            "as a target, a JSON file must be a solution or a definition of FlashInfer-Bench"
        )
    if "sources" in fields:
        return msgspec.convert(fields, Solution)
    return msgspec.convert(fields, Definition)


def _definition_file(solution: Path, name: str) -> Path:
    """Find a definition beside the solution, or in the nearest `definitions` folder above it."""
    pattern, solution = glob.escape(f"{PurePosixPath(name).name}.json"), solution.absolute()
    places = [(solution.parent, pattern)]
    places += [(folder / "definitions", f"**/{pattern}") for folder in solution.parents]
    for folder, wanted in places:
        if found := set(folder.glob(wanted)) - {solution}:
            return min(found)
    raise CannotRun(
        f"the definition {name!r} is not beside {solution.name}, "
        "nor in a `definitions` folder above it"
    )
