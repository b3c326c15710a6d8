"""Each command parses its options, calls the Python API and prints the result."""

import importlib.metadata
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bnnrt import api
from bnnrt.cli import arrays, show
from bnnrt.cli import options as o
from bnnrt.converters.convert import Zero
from bnnrt.converters.graph.write import serialise, write
from bnnrt.converters.prepare.read import files_of, read
from bnnrt.converters.recognise.winograd import Rule
from bnnrt.core.errors import BnnrtError, VerificationError
from bnnrt.core.files import check_output
from bnnrt.core.library import library_path
from bnnrt.models import zoo as networks
from bnnrt.runtimes.engine_builder import DEFAULT_BATCHES, BuildOptions
from bnnrt.runtimes.manifest import PluginLibrary, check_model_output, is_engine, manifest_path
from bnnrt.runtimes.triton import TritonBackend
from bnnrt.tools import diagnosis, inspection

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bnnrt {importlib.metadata.version('bnnrt')}")
        raise typer.Exit


@app.callback()
def _bnnrt(_: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False) -> None:
    """Binarized neural networks on 1-bit tensor cores. Each command does whatever earlier stages are missing."""


@app.command()
def convert(
    model: o.ModelPath,
    output: o.Output,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
    winograd: o.Winograd = Rule.AUTO,
    strict: Annotated[bool, Option("--strict", help="Fail if a binary layer stays float.")] = False,
    verify: Annotated[bool, Option(help="Check the result against the source.")] = True,
    as_json: o.Json = False,
) -> None:
    """Rewrite a trained network to portable custom ops, and verify the result."""
    check_model_output(output, *files_of(source := read(model)))
    conversion = api.convert(source, **o.conversion(shape, zero, keep_float, winograd), strict=strict, verify=verify)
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
    converted: Annotated[Path | None, Argument(help="A model or an engine. Default: convert the source.")] = None,
    inputs: Annotated[Path | None, Option("--input", help="A .npy or .npz file. Default: generated inputs.")] = None,
    labels: Annotated[Path | None, Option(help="Class numbers, to compare accuracy.")] = None,
    backend: o.BackendName = None,
    precision: o.FloatPrecision = None,
    wgmma: o.Wgmma = True,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
    winograd: o.Winograd = Rule.AUTO,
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
        **o.conversion(shape, zero, keep_float, winograd),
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
    winograd: o.Winograd = Rule.AUTO,
    explain: Annotated[bool, Option("--explain", help="Print each launch, and what it fused and why.")] = False,
) -> None:
    """Add GPU code, for onnxruntime-gpu from any language and for trtexec."""
    if batch and not tune:
        raise BnnrtError("--batch only guides --tune: a compiled model takes any batch")
    check_model_output(output, *files_of(source := read(model)))
    compiled = api.compile(
        source,
        arch=arch or (),
        precision=precision,
        merge=merge,
        wgmma=wgmma,
        tune=(batch or (8, 512)) if tune else (),
        explain=print if explain else None,
        **o.conversion(shape, zero, keep_float, winograd),
    )
    write(compiled, output)
    show.float_layers(compiled)
    show.wrote(output)


@app.command()
def build(
    model: o.ModelPath,
    output: o.Output,
    batch: Annotated[
        list[str] | None,
        Option(
            metavar="MIN:OPT:MAX", help="Repeat it for several profiles. By input: a=1:8:64,b=1. Default: 1:32:256."
        ),
    ] = None,
    workspace: Annotated[int | None, Option(metavar="MIB", min=0, help="The most scratch memory for a layer.")] = None,
    timing_cache: Annotated[Path | None, Option(help="Read, if it exists, and written.")] = None,
    optimization_level: Annotated[int | None, Option(help="From 0 to 5, for TensorRT's own layers.")] = None,
    version_compatible: Annotated[bool, Option("--version-compatible", help="Also for later TensorRTs.")] = False,
    plugin_library: Annotated[PluginLibrary, Option(help="Triton needs it separate.")] = PluginLibrary.EMBEDDED,
    arch: o.Archs = None,
    precision: o.FloatPrecision = None,
    merge: o.Merge = True,
    wgmma: o.Wgmma = True,
    tune: o.Tune = False,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
    winograd: o.Winograd = Rule.AUTO,
    verify: Annotated[bool, Option(help="Run the engine on a few rows first, where the GPU is present.")] = True,
) -> None:
    """Build a TensorRT engine and a JSON manifest beside it."""
    profiles = list(map(o.profile, batch or ()))
    manifest = api.build(
        model,
        output,
        batch=profiles,
        workspace=None if workspace is None else workspace << 20,
        timing_cache=timing_cache,
        optimization_level=optimization_level,
        version_compatible=version_compatible,
        plugin_library=plugin_library,
        arch=arch or (),
        precision=precision,
        merge=merge,
        wgmma=wgmma,
        tune=[size for sizes in BuildOptions(profiles).ranges or [DEFAULT_BATCHES] for size in sizes[1:] if tune],
        verify=verify,
        **o.conversion(shape, zero, keep_float, winograd),
    )
    print(f"Built with {manifest.runtime} {manifest.runtime_version} for {', '.join(manifest.architectures)}.")
    if manifest.trial:
        print(manifest.trial.describe())
    if plugin_library is PluginLibrary.SEPARATE:
        print(f"Load {library_path()} before the engine.")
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
    winograd: o.Winograd = Rule.AUTO,
) -> None:
    """Run a model, and write its outputs by name to a .npz file."""
    source = None if is_engine(model) else read(model)
    check_output(output, inputs, *(files_of(source) if source else [model, manifest_path(model)]))
    if output.suffix not in (".npz", ".npy", ""):
        raise BnnrtError(f"the outputs are NumPy arrays, so the name {output} must end in .npz or .npy")
    feeds = arrays.read_arrays(inputs)
    loaded = api.load(source or model, backend, precision=precision, **o.conversion(shape, zero, keep_float, winograd))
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
    batch: Annotated[int | None, Option(min=1, help="Default: the least that the model takes.")] = None,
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
    winograd: o.Winograd = Rule.AUTO,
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
        **o.conversion(shape, zero, keep_float, winograd),
    )
    if as_json:
        show.as_json(result.to_dict())
    else:
        show.benchmark(result)


@app.command()
def deploy(
    model: o.ModelPath,
    triton: Annotated[Path, Option(metavar="DIR", help="The model repository to create or add to.")],
    backend: Annotated[TritonBackend | None, Option(help="Default: tensorrt for an engine, else onnxruntime.")] = None,
    name: Annotated[str | None, Option(help="In the server. Default: the file's.")] = None,
    version: Annotated[int, Option("--model-version", help="Earlier versions are kept.")] = 1,
    max_batch: Annotated[
        int | None, Option(help="Rows that the batcher may join. Default: 256, or the engine's.")
    ] = None,
    queue_delay: Annotated[int, Option(metavar="MICROSECONDS", help="How long it waits for more.")] = 100,
    instances: Annotated[int, Option(help="On each GPU.")] = 1,
    gpus: Annotated[str | None, Option(metavar="0,1", help="Default: all.")] = None,
    cpu: Annotated[bool, Option("--cpu", help="Serve the converted model on the CPU.")] = False,
    mount: Annotated[Path | None, Option(help="Where the server will see the repository, if elsewhere.")] = None,
    arch: o.Archs = None,
    precision: o.FloatPrecision = None,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
    winograd: o.Winograd = Rule.AUTO,
) -> None:
    """Write a Triton model repository, and print the command that serves it."""
    deployment = api.deploy(
        model,
        triton,
        backend,
        name=name,
        version=version,
        max_batch=max_batch,
        queue_delay_us=queue_delay,
        instances=instances,
        gpus=o.gpus(gpus),
        cpu=cpu,
        mount=mount,
        arch=arch or (),
        precision=precision,
        **o.conversion(shape, zero, keep_float, winograd),
    )
    print(f"Wrote {deployment.folder}. Start the server with:\n{deployment.shell_command}")


@app.command()
def export(
    model: o.ModelPath,
    output: o.Output,
    _: Annotated[bool, Option("--standard", help="In standard ops alone. It is the only form.")] = True,
    shape: o.Shapes = None,
    zero: o.ZeroRule = Zero.KEEP,
    keep_float: o.KeepFloat = None,
    winograd: o.Winograd = Rule.AUTO,
) -> None:
    """Write the converted model as plain ONNX, for a host that cannot load bnnrt's library."""
    source = None if is_engine(model) else read(model)
    check_model_output(output, *(files_of(source) if source else [model]))
    write(api.export(source or model, **o.conversion(shape, zero, keep_float, winograd)), output)
    show.wrote(output)


@app.command()
def inspect(
    file: Annotated[Path, Argument(help="A model at any stage, or an engine.")], as_json: o.Json = False
) -> None:
    """Tell what a model or an engine holds, and what it needs."""
    (show.as_json if as_json else show.facts)(inspection.inspect(file))


@app.command()
def doctor(as_json: o.Json = False) -> None:
    """Tell what this machine has, and the command that gets what it lacks."""
    findings = diagnosis.doctor()
    if as_json:
        show.as_json({"findings": list(map(asdict, findings))})
    else:
        show.findings(findings)


@app.command()
def zoo(
    name: Annotated[str, Argument(help=", ".join(networks.NAMES))],
    output: o.Output,
    seed: Annotated[int, Option(min=0, help="Of the weights, if they are not trained.")] = 0,
    varying: Annotated[bool, Option("--varying", help="Let its height and width, or its length, vary.")] = False,
) -> None:
    """Write a benchmark network as plain ONNX. fashion-react is trained, and the others have seeded weights."""
    check_model_output(output)
    write(serialise(networks.network(name, seed, varying)), output)
    show.wrote(output)
