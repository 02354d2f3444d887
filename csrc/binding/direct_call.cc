#include "binding/direct_call.h"

#include <cstring>
#include <memory>
#include <unordered_map>
#include <utility>

#include "paddle/phi/core/dense_tensor.h"

// Paddle exports these. Its header for them would bring in all of pybind11.
namespace paddle::pybind {
bool PyCheckTensor(PyObject*);
Tensor& CastPyArg2Tensor(PyObject*, Py_ssize_t position);
PyObject* ToPyObject(const Tensor&, bool none_if_uninitialized);
void EnableTensorOperantsToPhiMode();
void ThrowExceptionToPython(std::exception_ptr);
}  // namespace paddle::pybind

namespace pco {
namespace {

using namespace paddle::pybind;
using Context = paddle::CustomOpKernelContext;
using Info = paddle::OpMetaInfoHelper;

// Each `read` converts a Python object of exactly the right type, and says whether it could.
bool read(PyObject* object, bool& value) {
  value = object == Py_True;
  return PyBool_Check(object);
}

bool read(PyObject* object, int64_t& value) {
  int overflow = 1;
  if (PyLong_CheckExact(object)) value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return !overflow;
}

bool read(PyObject* object, int& value) {
  int64_t wide;
  return read(object, wide) && (value = wide) == wide;
}

bool read(PyObject* object, float& value) {
  return PyFloat_CheckExact(object) && (value = PyFloat_AsDouble(object), true);
}

bool read(PyObject* object, std::string& value) {
  PyObject* bytes = PyUnicode_CheckExact(object) ? PyUnicode_AsUTF8String(object) : nullptr;
  if (!bytes) return PyErr_Clear(), false;
  value.assign(PyBytes_AsString(bytes), PyBytes_Size(bytes));
  Py_DECREF(bytes);
  return true;
}

template <typename T>
bool read(PyObject* object, std::vector<T>& values) {
  if (!PyList_CheckExact(object)) return false;
  values.resize(PyList_Size(object));
  for (size_t i = 0; i < values.size(); ++i) {
    if (!read(PyList_GetItem(object, i), values[i])) return false;
  }
  return true;
}

template <typename T>
bool add_attribute(PyObject* object, Context& context) {
  T value;
  return read(object, value) && (context.EmplaceBackAttr(std::move(value)), true);
}

// Reading the flag also gives a new tensor the autograd state that Paddle expects it to have.
bool stops_gradient(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("stop_gradient");
  PyObject* flag = PyObject_GetAttr(tensor, name);
  if (!flag) return PyErr_Clear(), false;
  Py_DECREF(flag);
  return flag == Py_True;
}

// Null unless the object is a dense, row-major tensor with elements, and needs no gradient.
const Tensor* plain_input(PyObject* object, bool is_grad_enabled) {
  if (!PyCheckTensor(object) || (is_grad_enabled && !stops_gradient(object))) return nullptr;
  const Tensor& tensor = CastPyArg2Tensor(object, 0);
  const Glance dense(tensor);
  if (!dense || dense.meta->strides.size() != dense.meta->dims.size()) return nullptr;
  int64_t stride = 1;
  for (int axis = dense.meta->dims.size() - 1; axis >= 0; stride *= dense.meta->dims[axis--]) {
    if (dense.meta->strides[axis] != stride) return nullptr;
  }
  return &tensor;
}

// The records of a long list's tensors are scattered, and waiting for them is much of its cost.
constexpr int kAhead = 8;
void prefetch(PyObject* object) {
  if (!PyCheckTensor(object)) return;
  const auto* record = reinterpret_cast<const char*>(CastPyArg2Tensor(object, 0).impl().get());
  for (size_t at = 0; record && at < sizeof(phi::DenseTensor); at += 64)
    __builtin_prefetch(record + at);
}

// What `PD_BUILD_OP` has registered, in the form that a call needs.
class Signature {
 public:
  explicit Signature(const paddle::OpMetaInfo& info) : info_(info) {
    static const std::unordered_map<std::string, AddAttribute> kByType = {
        {"bool", add_attribute<bool>},
        {"float", add_attribute<float>},
        {"int64_t", add_attribute<int64_t>},
        {"std::string", add_attribute<std::string>},
        {"std::vector<std::string>", add_attribute<std::vector<std::string>>},
        {"std::vector<int>", add_attribute<std::vector<int>>},
        {"std::vector<int64_t>", add_attribute<std::vector<int64_t>>},
        {"std::vector<float>", add_attribute<std::vector<float>>}};
    for (const std::string& input : Info::GetInputs(info)) {
      inputs_.push_back({input.find(paddle::kTensorVectorSuffix) != input.npos,
                         input.find(paddle::kOptionalSuffix) != input.npos});
    }
    for (const std::string& attribute : Info::GetAttrs(info)) {
      attributes_.push_back(kByType.at(attribute.substr(attribute.find(": ") + 2)));
    }
  }

  // Null if there is no such op. The GIL guards the cache.
  static const Signature* of(const std::string& name) {
    static std::unordered_map<std::string, Signature> known;
    if (const auto found = known.find(name); found != known.end()) return &found->second;
    const auto& all = paddle::OpMetaInfoMap::Instance().GetMap();
    const auto found = all.find(name);
    return found == all.end() ? nullptr : &known.emplace(name, found->second[0]).first->second;
  }

  // Whether the arguments allow a direct call.
  bool fill(Context& context, PyObject* call, bool is_grad_enabled) const {
    if (size_t(PyTuple_Size(call)) != 1 + inputs_.size() + attributes_.size()) return false;
    Py_ssize_t next = 1;
    for (const Input input : inputs_) {
      PyObject* object = PyTuple_GetItem(call, next++);
      if (object == Py_None && input.is_optional) {
        context.EmplaceBackInput(Tensor());
      } else if (!input.is_list) {
        const Tensor* given = plain_input(object, is_grad_enabled);
        if (!given) return false;
        context.EmplaceBackInput(Tensor(given->impl()));  // Without its name and history.
      } else {
        if (!PyList_CheckExact(object) || PyList_Size(object) == 0) return false;
        const Py_ssize_t size = PyList_Size(object);
        Tensors& all = *context.AllMutableInput();
        all.reserve(all.size() + size + inputs_.size());
        context.EmplaceBackInputs(Tensors(size));  // Copying blank tensors costs less.
        for (Py_ssize_t i = 0; i < size; ++i) {
          if (i + kAhead < size) prefetch(PyList_GetItem(object, i + kAhead));
          const Tensor* given = plain_input(PyList_GetItem(object, i), is_grad_enabled);
          if (!given) return false;
          all[all.size() - size + i].set_impl(given->impl());
        }
      }
    }
    for (const AddAttribute add : attributes_) {
      if (!add(PyTuple_GetItem(call, next++), context)) return false;
    }
    return true;
  }

  // The steps of Paddle's own call, less those for gradients.
  void run(Context& context) const {
    const auto &inputs = Info::GetInputs(info_), &outputs = Info::GetOutputs(info_);
    const auto& in_place = Info::GetInplaceMap(info_);
    if (context.AllMutableOutput()->empty()) {  // A replay uses its context again.
      context.ConstructInplaceIndex(inputs, outputs, in_place);
      for (size_t i = 0; i < outputs.size(); ++i) context.EmplaceBackOutput(blank_tensor());
      context.UpdatePlainOutputs(inputs, outputs, in_place);
    }
    Info::GetKernelFn(info_)(&context);
    context.AssignInplaceOutputs();
    for (const auto& [input, output] : context.GetInplaceIndexMap()) {
      context.MutableInputAt(context.InputRangeAt(input).first).bump_inplace_version();
    }
  }

 private:
  using AddAttribute = bool (*)(PyObject*, Context&);
  struct Input {
    bool is_list, is_optional;
  };

  const paddle::OpMetaInfo info_;
  std::vector<Input> inputs_;
  std::vector<AddAttribute> attributes_;
};

// Lets other Python threads run for a scope.
class ReleasedGil {
 public:
  ~ReleasedGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

PyObject* as_list(const Tensors& tensors) {
  PyObject* list = PyList_New(tensors.size());
  for (size_t i = 0; list && i < tensors.size(); ++i) {
    PyObject* tensor = ToPyObject(tensors[i], false);
    stops_gradient(tensor);
    PyList_SetItem(list, i, tensor);
  }
  return list;
}

struct Record {
  struct Call {
    const Signature* op;
    Context context;
    Tensors outputs;
  };
  std::vector<Call> calls;
  bool is_whole = true;
};

constexpr char kRecordName[] = "recorded calls";
thread_local Record* open_record = nullptr;

Record* record_in(PyObject* capsule) {
  return static_cast<Record*>(PyCapsule_GetPointer(capsule, kRecordName));
}

// Only for the CPU. An op's scratch is allocated anew, because its size may depend on the data.
void replay(Record::Call& call) {
  Context& context = call.context;
  call.op->run(context);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const Tensor& output = context.AllMutableOutput()->at(i);
    const Glance from(output), to(call.outputs[i]);
    if (from.data != to.data) std::memcpy(const_cast<char*>(to.data), from.data, bytes_of(output));
  }
}

}  // namespace

PyObject* record_calls(PyObject* function) {
  auto record = std::make_unique<Record>();
  Record* const outer = std::exchange(open_record, record.get());
  if (outer) outer->is_whole = false;
  PyObject* result = PyObject_CallObject(function, nullptr);
  open_record = outer;
  if (!result) return nullptr;
  Py_DECREF(result);
  if (!record->is_whole) return Py_BuildValue("");
  return PyCapsule_New(record.release(), kRecordName, [](PyObject* own) { delete record_in(own); });
}

PyObject* replay_calls(PyObject* capsule) try {
  Record* record = record_in(capsule);
  if (!record) return nullptr;
  EnableTensorOperantsToPhiMode();
  {
    const ReleasedGil released;
    for (Record::Call& call : record->calls) replay(call);
  }
  return Py_BuildValue("");
} catch (const std::exception&) {
  ThrowExceptionToPython(std::current_exception());
  return nullptr;
}

PyObject* dtype_name(PyObject* object) try {
  if (!PyCheckTensor(object) || !CastPyArg2Tensor(object, 0).defined()) return Py_BuildValue("");
  return PyUnicode_FromString(phi::DataTypeToString(CastPyArg2Tensor(object, 0).dtype()).c_str());
} catch (const std::exception&) {  // Paddle has no name for some dtypes.
  return Py_BuildValue("");
}

Tensor call_python(const char* module, const char* function, const char* text,
                   const Tensors& tensors) {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* owner = PyImport_ImportModule(module);
  PyObject* returned =
      owner ? PyObject_CallMethod(owner, function, "sN", text, as_list(tensors)) : nullptr;
  const Tensor result = returned ? CastPyArg2Tensor(returned, 0) : Tensor();
  PyErr_Clear();
  Py_XDECREF(returned);
  Py_XDECREF(owner);
  PyGILState_Release(state);
  return result;
}

PyObject* call_directly(PyObject* call, bool is_grad_enabled) try {
  std::string name;
  const bool has_name = PyTuple_Size(call) > 0 && read(PyTuple_GetItem(call, 0), name);
  const Signature* op = has_name ? Signature::of(name) : nullptr;
  Context context;
  const bool is_direct = op && op->fill(context, call, is_grad_enabled);
  if (open_record) {
    open_record->is_whole &= is_direct && context.InputAt(0).is_cpu();
    open_record->calls.push_back({op, context});
  }
  if (!is_direct) return Py_BuildValue("");
  EnableTensorOperantsToPhiMode();
  {
    const ReleasedGil released;
    op->run(context);
  }
  if (open_record) open_record->calls.back().outputs = *context.AllMutableOutput();
  return as_list(*context.AllMutableOutput());
} catch (const std::exception&) {
  ThrowExceptionToPython(std::current_exception());
  return nullptr;
}

}  // namespace pco
