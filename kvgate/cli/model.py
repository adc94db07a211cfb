"""`kvgate model`."""

from typing import cast

import click

from kvgate.cli import options, running
from kvgate.models.inference import Inference
from kvgate.ports import model as models
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.spec import casefile
from kvgate.reports.live import LiveProgress
from kvgate.runner.result import Result


@click.command()
@click.argument("target")
@click.argument("name")
@click.option("--dtype", default="float16", help="The dtype of attention's inputs.")
@click.option("--kv-dtype", default="auto", help="The cache's dtype. Its scales are 1.")
@click.option("--page-size", type=click.IntRange(1, 2**16), default=16, help="Tokens in a page.")
@click.option("--tokens", type=click.IntRange(1, 400), default=8, help="Tokens to generate.")
@click.option(
    "--context",
    type=click.IntRange(16, 2**15),
    help="The length of a long request that is batched with the prompt. "
    "Default: 2,100 (600 in an encoder), or enough to pass a window of up to 4,096.",
)
@click.option("--prompt", help="The text to continue. Default: one that nearly fills a page.")
@click.option(
    "--audio",
    type=click.Path(exists=True, dir_okay=False),
    help="A 16-bit WAV file, for a speech model. Default: a tone.",
)
@options.arch
@options.common
def model(
    target: str,
    name: str,
    dtype: str,
    kv_dtype: str,
    page_size: int,
    tokens: int,
    context: int | None,
    prompt: str | None,
    audio: str | None,
    **given: object,
) -> None:
    """Run the Hugging Face model NAME with TARGET as its attention, and judge every call."""
    run = running.Options.of(given | {"workers": 1})

    def ran(progress: LiveProgress) -> Result:
        fields = f"dtype={dtype}", f"kv_dtype={kv_dtype}", f"page_size={page_size}"
        chosen, serving = run.target(target), cast(Case, casefile.from_assignments(fields))
        with run.pool() as pool:
            capture = str(run.out.absolute() / "model-step.safetensors")
            inference = Inference(name, serving, prompt, audio, tokens, capture, context)
            result = models.run(pool, chosen, inference, run.settings(), progress)
            return run.finished(pool, chosen, result)

    running.report(ran, target, run.out)
