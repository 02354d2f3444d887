"""Turns each entry of the package's table of samples into a plain function of tensors.

It writes the function's source to a file: `to_static` reads a function's source, and SOT would
break its graph in code that walks the table.
"""

import atexit
import functools
import importlib.util
import inspect
import operator
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np

import paddle_custom_ops as pco
from paddle_custom_ops._samples import SAMPLES, Sample

FOLDER = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, FOLDER)


class Call(NamedTuple):
    function: Callable  # It returns a list of tensors.
    arrays: list  # Its arguments.
    differentiable: tuple  # The positions of those that the first result has a gradient in.


def signature_of(sample):
    return inspect.signature(operator.attrgetter(sample.function)(pco))


class _Source:
    def __init__(self, validate):
        self.validate, self.arrays, self.names, self.lines = validate, {}, {}, []
        self.makes_an_object = False

    def name_of(self, hint, value):
        """The expression for an argument. An array or a sample that occurs twice gets one name."""
        if isinstance(value, list):
            return f"[{', '.join(self.name_of(hint, item) for item in value)}]"
        if not isinstance(value, (np.ndarray, Sample)):
            return repr(value)
        if id(value) not in self.names:
            name = self.names[id(value)] = f"{hint}{len(self.names)}"
            if isinstance(value, Sample):
                self.add_call(name, value)
            else:
                self.arrays[name] = value
        return self.names[id(value)]

    def add_call(self, name, sample):
        signature = signature_of(sample)
        arguments = {key: self.name_of(key, value) for key, value in sample.arguments.items()}
        if "validate" in signature.parameters:
            arguments["validate"] = self.validate
        self.makes_an_object |= signature.return_annotation not in ("Tensor", "Any")
        # These may take one.
        self.makes_an_object |= sample.function in ("moe.grouped_matmul", "linear_cross_entropy")
        first = next(iter(signature.parameters))
        in_place = sample.function.endswith("_")
        if sample.function == "append_kv_":  # It updates two tensors, and returns a third.
            in_place = False
            for cache in "kv":
                self.lines.append(f"{name}_{cache} = {arguments[cache]}.clone()")
                arguments[cache] = f"{name}_{cache}"
        if in_place:  # Update a copy, and then read that rather than what the op returns.
            if not isinstance(sample.arguments[first], Sample):
                self.lines.append(f"updated = {arguments[first]}.clone()")
            arguments[first] = "updated"
        listed = ", ".join(f"{key}={value}" for key, value in arguments.items())
        self.lines.append(f"{name} = pco.{sample.function}({listed})")
        if in_place:
            self.lines.append(f"{name} = updated.clone()")


def _outputs(name, sample):
    kind = signature_of(sample).return_annotation
    if sample.arguments.keys() & {"return_logprobs", "residual"}:
        return [f"{name}[0]", f"{name}[1]"]
    if sample.function == "append_kv_":
        return [name, f"{name}_k.clone()", f"{name}_v.clone()"]
    if kind == "Routing":
        return [f"{name}.{field}" for field in pco.moe.Routing._fields]
    return [f"{name}.codes", f"pco.get_scales({name})"] if kind == "QuantizedTensor" else [name]


@functools.cache
def call_of(name, validate=True):
    sample, source = SAMPLES[name], _Source(validate)
    outputs = _outputs(source.name_of("result", sample), sample)
    body = "\n    ".join([*source.lines, f"return [{', '.join(outputs)}]"])
    path = FOLDER / f"sample{len(list(FOLDER.iterdir()))}.py"
    path.write_text(
        f"import paddle_custom_ops as pco\ndef call({', '.join(source.arrays)}):\n    {body}\n"
    )
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.call.makes_an_object = source.makes_an_object
    arrays = list(source.arrays.values())
    positions = {id(array): i for i, array in enumerate(arrays)}
    return Call(module.call, arrays, tuple(positions[id(a)] for a in sample.differentiable))
