// Calls a registered op from Python without Paddle's dispatcher, which copies its whole table of
// custom ops in every call.
#pragma once

#define Py_LIMITED_API 0x03090000  // So that the library serves every supported Python.
#include <Python.h>

#include "binding/tensors.h"

namespace pco {

// `call` is a tuple of the op's name, its inputs and its attributes. Returns the list of outputs,
// or None, having done nothing, if the call needs Paddle: when a gradient is to be recorded, a
// tensor is empty, strided or distributed, or an argument is not of the op's own type.
PyObject* call_directly(PyObject* call, bool is_grad_enabled);

// Runs a Python function, and returns a record of this thread's direct calls within it, or None if
// one was declined. The record keeps their tensors alive.
PyObject* record_calls(PyObject* function);

// Makes those calls again. As in a CUDA graph, each output lands where it did when it was recorded,
// so views of it stay valid.
PyObject* replay_calls(PyObject* record);

// The name of a dygraph tensor's dtype, or None for any other object.
PyObject* dtype_name(PyObject* tensor);

// The other way: returns `function(text, tensors)` of a Python module, or no tensor if that raises.
Tensor call_python(const char* module, const char* function, const char* text, const Tensors&);

}  // namespace pco
