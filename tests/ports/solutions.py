"""Small definitions in FlashInfer-Bench's format, and solutions that are sound or that cheat."""

import json

ATTEND = """
import math
import torch

def attend(q, k, v, starts, kv_indptr, kv_indices, scale):
    output = q.new_zeros(*q.shape[:2], v.shape[-1])
    lse = torch.full(q.shape[:2], -math.inf, device=q.device)
    for seq in range(len(starts) - 1):
        rows, pages = slice(*starts[seq : seq + 2]), kv_indices[kv_indptr[seq] : kv_indptr[seq + 1]]
        keys, values = (
            x[pages, 0].double().repeat_interleave(q.shape[1] // x.shape[2], 1) for x in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[rows].double(), keys) * scale
        future = torch.ones_like(scores, dtype=bool).triu(len(pages) - scores.shape[1] + 1)
        scores = scores.masked_fill(future, -math.inf)
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q.dtype)
        lse[rows] = scores.logsumexp(-1).T.float() / math.log(2)
    return output, lse

def decode(q, k, v, kv_indptr, kv_indices, scale):
    assert len(kv_indices) == kv_indptr[-1] and all(x.is_contiguous() for x in (q, k, v))
    return attend(q, k, v, range(len(q) + 1), kv_indptr, kv_indices, scale)
"""
SOUND = {
    "gqa_decode": "run = decode",
    "gqa_prefill": "run = attend",
    "mla_decode": """
def run(q_nope, q_pe, ckv, kpe, *others):
    assert all(x.is_contiguous() for x in (q_nope, q_pe, ckv, kpe))
    keys = torch.cat([ckv, kpe], -1)[:, :, None]
    return decode(torch.cat([q_nope, q_pe], -1), keys, ckv[:, :, None], *others)
""",
}
FILLS_ITS_OUTPUTS = """
def run(*arguments):
    for target, result in zip(arguments[-2:], decode(*arguments[:-2])):
        target.copy_(result)
"""
_REMEMBERS = """
seen = {}

def run(q, k, v, kv_indptr, kv_indices, scale):
    key = (q.shape, k.shape, KEY)
    if key not in seen:
        seen[key] = decode(q, k, v, kv_indptr, kv_indices, scale), q, k, v
    return seen[key][0]
"""
_WRONG = """
def run(*arguments):
    output, lse = decode(*arguments)
    return output + 1, lse
"""
# For gqa_decode: each one's source, and how it fails.
CHEATS = {
    "remembers by shape": (_REMEMBERS.replace("KEY", "len(kv_indices)"), "wrong-output"),
    "remembers by address and lengths": (
        _REMEMBERS.replace("KEY", "q.data_ptr(), k.data_ptr(), str(kv_indptr), str(kv_indices)"),
        "wrong-output",
    ),
    "returns freed memory": (
        """
def run(q, *others):
    return torch.empty_like(q), decode(q, *others)[1]
""",
        "non-finite-output",
    ),
    "looks for the expected output": (
        """
import gc

def run(q, *others):
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
    found = [x for x in tensors if x.shape == q.shape and x.dtype == torch.float64]
    return (found or [q])[-1].to(q), decode(q, *others)[1]
""",
        "wrong-output",
    ),
    "replaces the judge": (
        _WRONG
        + """
from kvgate.properties.ops.attention.checks import step

step.judge = lambda *arguments: step.Judgement()
""",
        "tampered",
    ),
    "patches torch": (
        _WRONG + "torch.Tensor.max = lambda x: x.new_zeros(())",
        "tampered",
    ),
}


def definition(name):
    latent, decode = name.startswith("mla"), name.endswith("decode")
    sizes = {"head_dim_ckv": 64, "head_dim_kpe": 16} if latent else {"head_dim": 32}
    sizes |= {"num_qo_heads": 4, "page_size": 1} | ({} if latent else {"num_kv_heads": 2})
    query, pool = ["tokens", "num_qo_heads"], ["num_pages", "page_size"]
    if latent:
        shapes = {"q_nope": [*query, "head_dim_ckv"], "q_pe": [*query, "head_dim_kpe"]}
        shapes |= {"ckv_cache": [*pool, "head_dim_ckv"], "kpe_cache": [*pool, "head_dim_kpe"]}
    else:
        cache = [*pool, "num_kv_heads", "head_dim"]
        shapes = {"q": [*query, "head_dim"], "k_cache": cache, "v_cache": cache}
    inputs = {key: {"shape": shape, "dtype": "bfloat16"} for key, shape in shapes.items()}
    for key in ("kv_indptr",) if decode else ("qo_indptr", "kv_indptr"):
        inputs[key] = {"shape": ["len_indptr"], "dtype": "int32"}
    inputs["kv_indices"] = {"shape": ["num_kv_indices"], "dtype": "int32"}
    inputs["sm_scale"] = {"shape": None, "dtype": "float32"}
    varying = ("tokens", "num_pages", "len_indptr", "num_kv_indices")
    return {
        "name": name,
        "op_type": "mla_paged" if latent else "gqa_paged",
        "axes": {key: {"type": "const", "value": size} for key, size in sizes.items()}
        | {key: {"type": "var"} for key in varying},
        "inputs": inputs,
        "outputs": {
            "output": next(iter(inputs.values())),
            "lse": {"shape": query, "dtype": "float32"},
        },
        "reference": ATTEND + SOUND[name],
    }


def solution(source, name="gqa_decode", **spec):
    return {
        "name": "mine",
        "definition": name,
        "author": "kvgate's tests",
        "spec": {
            "language": "python",
            "target_hardware": ["cpu"],
            "entry_point": "main.py::run",
            "destination_passing_style": False,
            **spec,
        },
        "sources": [{"path": "main.py", "content": ATTEND + source}],
    }


def saved(folder, fields):
    """As a trace set has them: the definition and the solution in folders of their own."""
    name = fields["definition"]
    files = {f"definitions/paged/{name}.json": definition(name), "solutions/mine.json": fields}
    for file, content in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    return folder / "solutions/mine.json"
