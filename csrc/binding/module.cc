// The library is also the Python module `paddle_custom_ops._lib`, with these functions.
#include "binding/direct_call.h"
#include "binding/register.h"
#include "formats/schemes.h"

namespace {

using namespace pco;

PyObject* call(PyObject*, PyObject* arguments) {
  PyObject* call;
  int is_grad_enabled;
  if (!PyArg_ParseTuple(arguments, "O!p", &PyTuple_Type, &call, &is_grad_enabled)) return nullptr;
  return call_directly(call, is_grad_enabled);
}

PyObject* deferred_error(PyObject*, PyObject*) {
  return PyUnicode_FromString(take_deferred_error().c_str());
}

// Appends a new object to a list, which then owns it.
void append(PyObject* list, PyObject* item) {
  PyList_Append(list, item);
  Py_XDECREF(item);
}

PyObject* schemes(PyObject*, PyObject*) {
  using namespace formats;
  PyObject* rows = PyList_New(0);
  for (const Scheme& scheme : kSchemes) {
    PyObject* fields = PyList_New(0);
    for (const Field field : scheme.fields) {
      const char* dtype = scheme.is_float32(field) ? "float32" : "uint8";
      const char* per[] = {"element", "group", "part"};
      append(fields, Py_BuildValue("sss", kFields[field].name, dtype,
                                   per[static_cast<int>(kFields[field].per)]));
    }
    append(rows, Py_BuildValue("siiN", scheme.name, scheme.bits(), scheme.group_size, fields));
  }
  return rows;
}

PyMethodDef functions[] = {
    {"call_directly", call, METH_VARARGS, "(call, is_grad_enabled) -> outputs or None"},
    {"dtype_name", [](PyObject*, PyObject* x) { return dtype_name(x); }, METH_O, "-> str or None"},
    {"take_deferred_error", deferred_error, METH_NOARGS, "() -> message, or an empty string"},
    {"schemes", schemes, METH_NOARGS, "() -> [(name, bits, group size, [(field, dtype, per)])]"},
    {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_lib", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__lib() { return PyModule_Create(&definition); }
