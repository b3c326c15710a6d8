"""The native library's parsers on seeded mutations of real programs and attributes, under ASan and UBSan."""

import os
import random
import subprocess
import zlib
from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core import nodes
from bnnrt.core.library import CPU_KERNELS, cpu_kernels
from bnnrt.plugins.specialiser.assemble import assemble_alone
from bnnrt.plugins.specialiser.target import Precision, Target
from support import ROOT
from support.general_runs import RUNS, any_size
from support.gpu_harness import general, inputs_of
from support.layer_cases import CASES
from support.random_layers import attention, random_layer, upsampling, varying

EDGES = [0, 1, 2, 3, 5, -1, 7, 31, 32, 33, 255, 65535, 65536, 2**24, 2**24 + 1, 2**30, 2**31 - 1, -(2**31)]
ADDED = ["border", "coding", "gate", "norm", "picks", "scores", "shuffle"]


def mutated(fields, rng, edges):
    fields = list(fields)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(len(fields) + 1)
        near = [field + rng.choice([-2, -1, 1, 2]) for field in fields[at : at + 1]]
        fields[at : at + rng.choice([1] * 8 + [0, 999])] = rng.choice([near, near, [rng.choice(edges)], []])
    return fields


def programs(rng):
    for name in ("conv-overlapping-pool", "uint8"):  # of versions 1 and 2
        yield from mutations_of(assemble_alone(CASES[name], Target(89), Precision.EXACT)[0], rng)
    for name in ("residual-max-padded", "attention-0"):
        at_size, precision = RUNS[name]
        assembly = general(any_size(name), Target(89), precision, at_size(12, 20), specialise=True)
        program = assembly.link({Target(89): dict.fromkeys(assembly.sources(Target(89)), b"cubin")})
        yield from mutations_of(program, rng, [(2, *port.shape) for port in inputs_of(at_size(12, 20)).values()])


def mutations_of(program, rng, shapes=()):
    """Where sizes vary, the inputs' shapes follow the program, and every third case mutates those instead."""
    short = tuple(code._replace(cubins=tuple(cubin[:5] for cubin in code.cubins)) for code in program.targets)
    words = replace(program, targets=short).encode().tolist()
    for index in range(4_000 if shapes else 10_000):
        reshaped = bool(shapes) and index % 3 == 1
        given = [mutated(shape, rng, [*EDGES, 2**40, 2**62]) if reshaped else shape for shape in shapes]
        own = np.array(mutated(words, rng, EDGES) if index and not reshaped else words).astype(np.int32)
        if len(own) > 2 and index % 10 != 9:  # most get past the checksum
            own.view(np.uint32)[2] = zlib.crc32(own[3:])
        yield "program " + " ".join(f"{len(part)} {' '.join(map(str, part))}" for part in (own.tolist(), *given))


def layers(rng):
    drawn = [random_layer(seed, modern=seed >= 250) for seed in range(450)]
    drawn += [draw(seed) for draw in (upsampling, attention) for seed in range(60)]
    for layer, count in [
        *((own, 100) for own in CASES.values()),
        *((own, 4) for own in drawn),
        *((own, 30) for own in drawn[450:]),
    ]:
        for index in range(count):
            written = varying(layer) if index % 4 == 3 else layer
            fields = {own.name: own.value for own in nodes.attributes(written) if own.name != "form"}
            fields["sizes"] = [size for port in layer.operands for size in port.extent]
            for name in rng.sample(sorted(fields), rng.choice([1, 1, 2])) if index else ():
                fields[name] = mutated(fields[name], rng, [*EDGES, 2**40, 2**62, -(2**62)])
            if index % 10 == 9:  # one that the layer may not have had
                fields[rng.choice(ADDED)] = [rng.choice(EDGES[:7]) for _ in range(rng.choice([1, 2, 5, 6]))]
            yield " ".join(
                [layer.op, *(f"{name} {len(own)} {' '.join(map(str, own))}" for name, own in fields.items())]
            )


@pytest.mark.slow
def test_every_case_is_taken_or_refused_and_none_is_undefined(tmp_path):
    native = ROOT / "plugins/native"
    sources = [native / "executor/program.cpp", native / "executor/sizes.cpp", *native.glob("cpu/**/*.cpp")]
    flags = ["-std=c++17", "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{native}"]
    subprocess.run(
        ["c++", *flags, ROOT / "tests/support/native/replay_parsers.cpp", *sources, "-o", tmp_path / "replay"],
        check=True,
    )
    sets = CPU_KERNELS[CPU_KERNELS.index(cpu_kernels()) :]
    for seed, (generate, kernels) in enumerate([(programs, ""), *((layers, own) for own in sets)]):
        cases, variables = list(generate(random.Random(seed))), os.environ | {"BNNRT_CPU": kernels}
        done = subprocess.run(
            tmp_path / "replay", input="\n".join(cases), capture_output=True, text=True, env=variables
        )
        verdicts = done.stdout.splitlines()
        assert (done.returncode, len(verdicts)) == (0, len(cases)), (
            f"{cases[len(verdicts) % len(cases)]}\n{done.stderr}"
        )
        assert verdicts[0] == "taken"
        assert 0.05 < verdicts.count("taken") / len(cases) < 0.8
