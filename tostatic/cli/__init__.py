"""The `tostatic` command. It exits with 0, with 1 if the work failed, or with 2 if it was called wrongly."""

from __future__ import annotations

import argparse
import functools
import importlib
import importlib.metadata
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tostatic_runtime.archive.files import replacing
from tostatic_runtime.archive.model import MAIN, Model, Variant
from tostatic_runtime.archive.showing import show_signature
from tostatic_runtime.backends import BACKENDS
from tostatic_runtime.errors import ConversionError, LoadError
from tostatic_runtime.ir.drawing import draw
from tostatic_runtime.tracebacks import calling_line

from ..saving import LoadedLayer, load
from . import running

Options = argparse.Namespace


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(f"tostatic: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _parse(arguments: Sequence[str]) -> Options:
    """Parse the command line. A negative number gets a leading space, or argparse would take it for an option."""
    parser = _parser()
    spaced = [f" {text}" if text[:1] == "-" and running.parse_number(text) is not None else text for text in arguments]
    options, others = parser.parse_known_args(spaced)
    if unknown := [text for text in others if text.startswith("-") or options.command is not _run]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.inputs = [*options.inputs, *others]
    return options


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ConversionError) and error.source == calling_line():
        error.source = None  # it would be a line of the script that started us
    name = "" if isinstance(error, LoadError | ConversionError | ImportError) else f"{type(error).__name__}: "
    return name + " ".join(str(error).split())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tostatic", description="Look into, run and export programs saved by ts.save."
    )
    parser.add_argument("--version", action="version", version=f"tostatic {importlib.metadata.version('tostatic')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Any, *, takes_model: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        added.set_defaults(command=run, backend="native", inputs=[], output=None)
        if takes_model:
            added.add_argument("model", help="a .tsp file")
            modules = {"action": "append", "default": [], "dest": "modules", "metavar": "MODULE"}
            added.add_argument("--import", **modules, help="first import this module, which defines custom ops")  # type: ignore[arg-type]
        return added

    inspect = command("inspect", _inspect)
    inspect.add_argument("--ir", action="store_true", help="also show each program's IR")
    inspect.add_argument("--json", action="store_true", help="as JSON")
    run = command("run", _run)
    run.add_argument("inputs", nargs="*", help="a .npy file or a number for each array argument, in order")
    run.add_argument("-o", "--output", help="a .npz file for the results and written arguments; else they are printed")
    run.add_argument("--backend", choices=BACKENDS, default="native", help="default: %(default)s")
    command("export", _export).add_argument("output", help="the .onnx file to write")
    drawing = command("draw", _draw)
    drawing.add_argument("-o", "--output", help="a .svg, .png, .pdf or .dot file; by default DOT is printed")
    for with_method in (run, drawing):
        with_method.add_argument("--method", default=MAIN, help="which saved method; default: %(default)s")
    command("cache", _cache, takes_model=False).add_argument("action", choices=["info", "clear"])
    return parser


def _load(options: Options) -> LoadedLayer:
    if options.modules:
        sys.path.insert(0, os.getcwd())  # as `python -m` does
    modules = [importlib.import_module(module) for module in options.modules]
    if options.output is not None:
        inputs = [options.model, *options.inputs, *filter(None, (getattr(m, "__file__", None) for m in modules))]
        _refuse_overwriting(options.output, inputs)
        if options.command is _export:
            _refuse_overwriting(f"{os.path.realpath(options.output)}.data", inputs)
    return load(options.model, backend=options.backend)


def _refuse_overwriting(output: str, inputs: Sequence[str]) -> None:
    target = os.path.realpath(output)
    for path in filter(os.path.exists, inputs):
        if os.path.exists(target) and os.path.samefile(path, target):
            raise ValueError(f"writing {output} would overwrite the input {path}: choose another name")


def _variants(model: Model, method: str) -> list[Variant]:
    if method not in model.methods:
        raise LookupError(f"there is no method `{method}`: choose among {', '.join(model.methods)} with --method")
    return [variant for variant in model.methods[method].variants if model.mode in variant.modes]


def _inspect(options: Options) -> None:
    """show the signatures, parameters and op counts"""
    summary = _summary(_load(options)._snapshot(), options.ir)
    print(json.dumps(summary, indent=2) if options.json else "\n".join(_summary_lines(summary)))


def _summary(model: Model, with_ir: bool) -> dict[str, Any]:
    def program(name: str, variant: Variant) -> dict[str, Any]:
        counts = Counter(node.op.name for body in variant.program.bodies for node in body.walk())
        found = {"method": name, "signature": show_signature(name, variant), "ops": dict(counts.most_common())}
        return found | ({"ir": str(variant.program)} if with_ir else {})

    arrays = [
        {"name": entry.names[0], "role": entry.role, "dtype": entry.value.dtype.name, "shape": list(entry.value.shape)}
        for entry in model.state
        if hasattr(entry.value, "dtype")
    ]
    programs = [program(name, variant) for name, method in model.methods.items() for variant in method.variants]
    return {"name": model.name, "training": model.training, "programs": programs, "parameters": arrays}


def _summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    for program in summary["programs"]:
        yield program["signature"]
        yield f"  {sum(program['ops'].values())} ops: " + ", ".join(f"{n} {op}" for op, n in program["ops"].items())
        yield from ["", program["ir"], ""] if "ir" in program else []
    arrays = summary["parameters"]
    counts = [int(np.prod(array["shape"])) for array in arrays]
    size = sum(count * np.dtype(array["dtype"]).itemsize for count, array in zip(counts, arrays, strict=True))
    yield f"\n{len(arrays)} arrays, {sum(counts):,} numbers, {size / 1e6:.1f} MB"
    width = max((len(array["name"]) for array in arrays), default=0)
    for array in arrays:
        yield f"  {array['name']:{width}}  {array['role']:9}  {array['dtype']}{array['shape']}"


def _run(options: Options) -> None:
    """call it on arrays in files; arguments that were saved as constants are filled in"""
    given = list(map(running.read_input, options.inputs))
    loaded = _load(options)
    variants = _variants(loaded._snapshot(), options.method)
    keep_progress = functools.partial(_keep_progress, options.output)
    _give(running.call(loaded._methods[options.method], variants, given, keep_progress), options.output)


def _give(arrays: dict[str, Any], path: str | None) -> None:
    if path is not None:
        return running.write_arrays(arrays, path)
    for name, array in arrays.items():
        print(f"{name}: {array}")


def _keep_progress(output: str | None, arguments: dict[str, Any]) -> None:
    """What a failed run has written goes to a new file, so that it replaces no result and passes for none."""
    if output is None:
        return _give(arguments, None)
    names = (f"{output.removesuffix('.npz')}.failed{f'_{k}' * (k > 1)}.npz" for k in itertools.count(1))
    _give(arguments, path := next(name for name in names if not os.path.lexists(name)))
    print(f"tostatic: the arguments as the run left them are in {path}", file=sys.stderr)


def _export(options: Options) -> None:
    """write it as an ONNX model"""
    from ..onnx import export_onnx

    export_onnx(_load(options), options.output)


def _draw(options: Options) -> None:
    """draw its program with Graphviz"""
    graph = draw(_variants(_load(options)._snapshot(), options.method)[0].program)
    if options.output is None:
        return print(graph.source, end="")
    kind = Path(options.output).suffix.removeprefix(".")
    if kind not in ("svg", "png", "pdf", "dot"):
        raise ValueError(f"{options.output} must end in .svg, .png, .pdf or .dot")
    picture = graph.source.encode() if kind == "dot" else graph.pipe(kind, quiet=True)
    with replacing(options.output) as file:
        file.write(picture)


def _cache(options: Options) -> None:
    """show or empty the cache of machine code"""
    from tostatic_runtime.backends.cpu.jit.object_cache import cache_directory, cached_files

    directory = cache_directory()
    files = cached_files(directory)
    amount = f"{len(files)} files, {sum(size for _, size, _ in files) / 1e6:.1f} MB"
    if options.action == "clear":
        for _, _, path in files:
            path.unlink(missing_ok=True)
    print(f"{directory}: {'removed ' * (options.action == 'clear')}{amount}")
