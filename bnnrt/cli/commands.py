"""Each command parses its options, calls the Python API and prints the result."""

import importlib.metadata
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bnnrt import api, arrays
from bnnrt.cli import options as o
from bnnrt.cli import show
from bnnrt.converters.convert import Zero
from bnnrt.converters.read import files_of
from bnnrt.converters.write import serialise, write
from bnnrt.errors import BnnrtError, VerificationError
from bnnrt.files import check_output
from bnnrt.models import zoo as networks
from bnnrt.runtimes.tensorrt import DEFAULT_BATCHES, manifest_path

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bnnrt {importlib.metadata.version('bnnrt')}")
        raise typer.Exit


@app.callback()
def _bnnrt(_: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False) -> None:
    """Binarized neural networks on 1-bit tensor cores. Each command does whatever earlier steps are missing."""


@app.command()
def convert(
    model: o.ModelPath,
    output: o.Output,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
    strict: Annotated[bool, Option("--strict", help="Fail if a binary layer stays float.")] = False,
    verify: Annotated[bool, Option(help="Check the result against the source.")] = True,
    as_json: o.Json = False,
) -> None:
    """Rewrite a trained network to portable custom ops, and verify the result."""
    check_output(output, *files_of(model))
    conversion = api.convert(model, **o.conversion(shape, zero, keep_float), strict=strict, verify=verify)
    conversion.save(output)
    checked = conversion.verification
    if as_json:
        show.as_json(conversion.report.to_dict() | {"verification": checked and checked.to_dict()})
        return
    show.report(conversion.report)
    if checked:
        show.verdict(checked)
    show.wrote(output)


@app.command()
def verify(
    source: Annotated[Path, Argument(help="The trained model.")],
    converted: Annotated[Path | None, Argument(help="Converted or compiled. Default: convert the source.")] = None,
    inputs: Annotated[Path | None, Option("--input", help="A .npy or .npz file. Default: generated inputs.")] = None,
    labels: Annotated[Path | None, Option(help="Class numbers, to compare accuracy.")] = None,
    backend: o.BackendName = None,
    precision: o.FloatPrecision = None,
    wgmma: o.Wgmma = True,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
    as_json: o.Json = False,
) -> None:
    """Compare a converted model with its source, layer by layer and then end to end."""
    verification = api.verify(
        source,
        converted,
        inputs=arrays.read_arrays(inputs) if inputs else None,
        labels=arrays.read_labels(labels) if labels else None,
        backend=backend,
        precision=precision,
        wgmma=wgmma,
        **o.conversion(shape, zero, keep_float),
    )
    if as_json:
        show.as_json(verification.to_dict())
    else:
        show.checks(verification)
        show.verdict(verification)
    if not verification.passed:
        raise VerificationError(f"verification failed: {verification.failures[0]}")


@app.command()
def compile(
    model: o.ModelPath,
    output: o.Output,
    arch: o.Archs = None,
    precision: o.FloatPrecision = None,
    merge: o.Merge = True,
    wgmma: o.Wgmma = True,
    tune: o.Tune = False,
    batch: Annotated[list[int] | None, Option(min=1, help="A batch size for --tune. Default: 8 and 512.")] = None,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
) -> None:
    """Add GPU code, for onnxruntime-gpu from any language and for trtexec."""
    if batch and not tune:
        raise BnnrtError("--batch only guides --tune: a compiled model takes any batch")
    check_output(output, *files_of(model))
    compiled = api.compile(
        model,
        arch=o.architectures(arch),
        precision=precision,
        merge=merge,
        wgmma=wgmma,
        tune=(batch or (8, 512)) if tune else (),
        **o.conversion(shape, zero, keep_float),
    )
    write(compiled, output)
    show.wrote(output)


@app.command()
def build(
    model: o.ModelPath,
    output: o.Output,
    batch: Annotated[str | None, Option(metavar="MIN:OPT:MAX", help="Default: 1:32:256.")] = None,
    arch: o.Archs = None,
    precision: o.FloatPrecision = None,
    merge: o.Merge = True,
    wgmma: o.Wgmma = True,
    tune: o.Tune = False,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
) -> None:
    """Build a TensorRT engine with the plugin library inside, and a JSON manifest beside it."""
    batches = None if batch is None else o.batch_range(batch)
    manifest = api.build(
        model,
        output,
        batch=batches,
        arch=o.architectures(arch),
        precision=precision,
        merge=merge,
        wgmma=wgmma,
        tune=(batches or DEFAULT_BATCHES)[1:] if tune else (),
        **o.conversion(shape, zero, keep_float),
    )
    print(f"Built with {manifest['runtime']} {manifest['runtime_version']} for {', '.join(manifest['architectures'])}.")
    show.wrote(output)
    show.wrote(manifest_path(output))


@app.command()
def run(
    model: o.ModelPath,
    inputs: Annotated[Path, Option("--input", help="A .npy or .npz file with any number of rows.")],
    output: o.Output,
    backend: o.BackendName = None,
    precision: o.FloatPrecision = None,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
) -> None:
    """Run a model, and write its outputs by name to a .npz file."""
    check_output(output, inputs, *files_of(model))
    feeds = arrays.read_arrays(inputs)
    loaded = api.load(model, backend, precision=precision, **o.conversion(shape, zero, keep_float))
    if output.suffix == ".npy" and len(loaded.outputs) > 1:
        raise BnnrtError(f"the model has {len(loaded.outputs)} outputs, and a .npy file holds one: write a .npz file")
    results = loaded.run(feeds)
    arrays.write_arrays(results, output)
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in results.items())
    print(f"Ran on the {loaded.backend} backend ({loaded.device}): {shapes}")
    show.wrote(output)


@app.command()
def bench(
    model: o.ModelPath,
    batch: Annotated[int | None, Option(min=1, help="Default: the model's fixed batch, or 1.")] = None,
    backend: o.BackendName = None,
    layers: Annotated[bool, Option("--layers", help="Time each kernel too, beside its floor.")] = False,
    seconds: Annotated[float, Option(min=0, help="How long to measure.")] = 1.0,
    precision: o.FloatPrecision = None,
    merge: o.Merge = True,
    wgmma: o.Wgmma = True,
    tune: o.Tune = False,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
    as_json: o.Json = False,
) -> None:
    """Time a model. A trained model is also timed as it is, for comparison."""
    result = api.bench(
        model,
        backend,
        batch=batch,
        layers=layers,
        seconds=seconds,
        precision=precision,
        merge=merge,
        wgmma=wgmma,
        tune=tune,
        **o.conversion(shape, zero, keep_float),
    )
    if as_json:
        show.as_json(result.to_dict())
    else:
        show.benchmark(result)


@app.command()
def zoo(
    name: Annotated[str, Argument(help=", ".join(networks.NAMES))],
    output: o.Output,
    seed: Annotated[int, Option(min=0, help="Of the weights.")] = 0,
) -> None:
    """Write a benchmark network as plain ONNX with seeded weights."""
    check_output(output)
    write(serialise(networks.network(name, seed)), output)
    show.wrote(output)
