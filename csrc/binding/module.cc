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

PyObject* schemes(PyObject*, PyObject*) {
  using namespace formats;
  const char* const per[] = {"element", "group", "part"};
  PyObject* rows = PyTuple_New(std::size(kSchemes));
  for (const Scheme& scheme : kSchemes) {
    PyObject* fields = PyTuple_New(scheme.fields.size());
    int i = 0;
    for (const Field field : scheme.fields) {
      const auto [name, unit] = kFields[field];
      const char* dtype = !scheme.has_floats(field) ? "uint8"
                          : scheme.is_integer()     ? "float"
                                                    : "float32";
      PyTuple_SetItem(fields, i++, Py_BuildValue("sss", name, dtype, per[static_cast<int>(unit)]));
    }
    PyObject* row = Py_BuildValue("siiNN", scheme.name, scheme.bits(), scheme.group_size, fields,
                                  PyBool_FromLong(scheme.is_integer()));
    PyTuple_SetItem(rows, &scheme - kSchemes, row);
  }
  return rows;
}

// See `_columns` in integrations/paddlenlp/_experts.py. Python itself would be too slow.
PyObject* columns(PyObject*, PyObject* layers) {
  const auto name = PyUnicode_InternFromString;
  static PyObject *const kDict = name("__dict__"), *const kForward = name("forward");
  static PyObject* const kHooks[] = {name("_forward_pre_hooks"), name("_forward_post_hooks")};
  static PyObject* const kTables[] = {name("_sub_layers"), name("_parameters"), name("_buffers")};
  const Py_ssize_t count = PyList_Size(layers);
  std::vector<PyObject*> tables[3];  // Borrowed from the layers.
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* layer = PyList_GetItem(layers, i);
    if (Py_TYPE(layer) != Py_TYPE(PyList_GetItem(layers, 0))) return Py_BuildValue("");
    PyObject* members = PyObject_GetAttr(layer, kDict);
    if (!members) return nullptr;
    Py_DECREF(members);
    bool fits = !PyDict_GetItemWithError(members, kForward);
    for (PyObject* key : kHooks) {
      PyObject* hooks = PyDict_GetItemWithError(members, key);
      fits = fits && hooks && PyDict_Check(hooks) && PyDict_Size(hooks) == 0;
    }
    for (int t = 0; t < 3; ++t) {
      PyObject* table = tables[t].emplace_back(PyDict_GetItemWithError(members, kTables[t]));
      fits =
          fits && table && PyDict_Check(table) && PyDict_Size(table) == PyDict_Size(tables[t][0]);
    }
    if (!fits) return Py_BuildValue("");
  }
  PyObject *found = PyDict_New(), *key, *first;
  for (const std::vector<PyObject*>& own : tables) {
    for (Py_ssize_t at = 0; count > 0 && PyDict_Next(own[0], &at, &key, &first);) {
      PyObject* column = PyList_New(count);
      bool is_whole = true;
      for (Py_ssize_t i = 0; i < count && is_whole; ++i) {
        PyObject* value = PyDict_GetItemWithError(own[i], key);
        is_whole = value && (value == Py_None) == (first == Py_None);
        if (is_whole) Py_INCREF(value), PyList_SetItem(column, i, value);
      }
      if (is_whole && first != Py_None) PyDict_SetItem(found, key, column);
      Py_DECREF(column);
      if (!is_whole) return Py_DecRef(found), Py_BuildValue("");
    }
  }
  return found;
}

PyMethodDef functions[] = {
    {"call_directly", call, METH_VARARGS, "(call, is_grad_enabled) -> outputs or None"},
    {"record_calls", [](PyObject*, PyObject* f) { return record_calls(f); }, METH_O,
     "(function) -> record or None"},
    {"replay_calls", [](PyObject*, PyObject* r) { return replay_calls(r); }, METH_O, "(record)"},
    {"dtype_name", [](PyObject*, PyObject* x) { return dtype_name(x); }, METH_O, "-> str or None"},
    {"take_deferred_error", deferred_error, METH_NOARGS, "() -> message, or an empty string"},
    {"columns", columns, METH_O, "(layers) -> {name: [member of each layer]} or None"},
    {"schemes", schemes, METH_NOARGS,
     "() -> [(name, bits, group size, [(field, dtype, per)], is integer)]"},
    {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_lib", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__lib() { return PyModule_Create(&definition); }
