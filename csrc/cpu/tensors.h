// Reads torch's tensors through DLPack's C exchange interface, which needs no link to torch.
// Reading their Python attributes instead would be a fifth of a call of one step.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace rnnfuse {

// DLPack 1's `DLTensor`.
struct TensorView {
  void* data;
  int32_t device_type, device, dimensions;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  char* address() const { return static_cast<char*>(data) + byte_offset; }

  bool is_contiguous() const {
    int64_t dense = 1;
    for (int d = dimensions - 1; d >= 0; dense *= shape[d--]) {
      if (shape[d] != 1 && strides[d] != dense) return false;
    }
    return true;
  }

  // From its first element to the end of its last.
  int64_t span_bytes() const {
    int64_t last = 0;
    for (int d = 0; d < dimensions; ++d) {
      if (shape[d] == 0) return 0;
      last += (shape[d] - 1) * strides[d];
    }
    return (last + 1) * (type_bits / 8);
  }
};

// The items of a list or tuple.
struct Items {
  explicit Items(PyObject* sequence) {
    if (!PyList_Check(sequence) && !PyTuple_Check(sequence)) {
      throw std::invalid_argument("expected a list or a tuple");
    }
    first = PySequence_Fast_ITEMS(sequence), size = PySequence_Fast_GET_SIZE(sequence);
  }
  PyObject* operator[](Py_ssize_t k) const { return k < size ? first[k] : Py_None; }

  PyObject** first;
  Py_ssize_t size;
};

class TensorReader {
 public:
  // `plain_types` is `torch.Tensor`, then the subclasses that behave just like it. `is_zero` tells
  // a tensor that stands for zeros and has no memory. A `quantised_type` stands for its `strips`.
  TensorReader(pybind11::tuple plain_types, pybind11::object is_zero,
               pybind11::object quantised_type)
      : plain_types_(plain_types),
        quantised_type_(quantised_type),
        is_zero_(is_zero),
        is_negated_(plain_types[0].attr("is_neg")),
        storage_of_(plain_types[0].attr("untyped_storage")) {
    const pybind11::object storage_type = pybind11::module_::import("torch").attr("UntypedStorage");
    storage_bytes_ = storage_type.attr("nbytes"), storage_start_ = storage_type.attr("data_ptr");
    const pybind11::object capsule = plain_types[0].attr("__dlpack_c_exchange_api__");
    auto* table = static_cast<Table*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!table) throw pybind11::error_already_set();
    while (table && table->major_version != 1) table = table->older;
    if (!table || !table->view) throw pybind11::import_error("this torch offers no DLPack 1 views");
    view_ = table->view;
  }

  // Of a tensor that `describe` has passed. `None` has a null address.
  TensorView view(PyObject* tensor) const {
    if (is_quantised(tensor)) return view(pybind11::getattr(tensor, strips_).ptr());
    TensorView view{};
    if (tensor != Py_None && view_(tensor, &view) != 0) throw pybind11::error_already_set();
    return view;
  }

  // `describe` of rnnfuse/layer/tensors.py, which says what it takes and returns.
  pybind11::object describe(PyObject* const* arguments) const {
    const Items tensors(arguments[0]);
    const long time = PyLong_AsLong(arguments[1]);
    std::string key(1, false);
    key.reserve(48 * tensors.size);
    const auto add = [&](const void* from, size_t bytes) {
      key.append(static_cast<const char*>(from), bytes);
    };
    for (Py_ssize_t k = 0; k < tensors.size; ++k) {
      PyObject* tensor = tensors[k];
      key += tensor == Py_None;
      if (tensor == Py_None) continue;
      pybind11::object strips;
      if (is_quantised(tensor)) {
        key += std::string_view(pybind11::bytes(pybind11::getattr(tensor, facts_)));
        strips = pybind11::getattr(tensor, strips_), tensor = strips.ptr();
      }
      TensorView view;
      if (!is_plain(tensor) || view_(tensor, &view) != 0) return declined();
      const pybind11::object storage = ask(storage_of_, tensor);
      if (!storage) return declined();
      const pybind11::object start = ask(storage_start_, storage.ptr());
      if (!start) return declined();
      const bool in_memory = check_storage(tensor, view, storage, PyLong_AsVoidPtr(start.ptr()));
      key[0] |= !in_memory || !view.is_contiguous() || ask(is_negated_, tensor).ptr() != Py_False;
      add(&view.device_type, offsetof(TensorView, shape) - offsetof(TensorView, device_type));
      const long free = k > 0 ? -1 : time == 1 && view.dimensions < 3 ? 0 : time;
      for (int d = 0; d < view.dimensions; ++d) {
        const int64_t size = d == free ? view.shape[d] > 0 : view.shape[d];
        add(&size, sizeof size);
      }
    }
    return pybind11::bytes(key);
  }

 private:
  // DLPack 1's `DLPackExchangeAPI`, as far as it is used here.
  struct Table {
    uint32_t major_version, minor_version;
    Table* older;
    void* unused[3];
    int (*view)(void* tensor, TensorView*);  // not zero, and a Python error, if it fails
  };

  // Null, with a Python error, if the method fails.
  static pybind11::object ask(const pybind11::object& method, PyObject* self) {
    return pybind11::reinterpret_steal<pybind11::object>(
        PyObject_Vectorcall(method.ptr(), &self, 1, nullptr));
  }

  static pybind11::object declined() {
    PyErr_Clear();
    return pybind11::none();
  }

  static pybind11::object interned(const char* name) {
    return pybind11::reinterpret_steal<pybind11::object>(PyUnicode_InternFromString(name));
  }

  bool is_quantised(PyObject* tensor) const {
    return reinterpret_cast<PyObject*>(Py_TYPE(tensor)) == quantised_type_.ptr();
  }

  bool is_plain(PyObject* tensor) const {
    const Items types(plain_types_.ptr());
    for (Py_ssize_t k = 0; k < types.size; ++k) {
      if (reinterpret_cast<PyObject*>(Py_TYPE(tensor)) == types[k]) return true;
    }
    return false;
  }

  // Throws unless its storage holds all of it. False for a tensor of zeros, which needs none.
  bool check_storage(PyObject* tensor, const TensorView& view, const pybind11::object& storage,
                     const void* start) const {
    const int64_t span = view.span_bytes();
    if (span == 0) return true;
    if (!start && ask(is_zero_, tensor).ptr() == Py_True) return false;
    if (!start) throw std::runtime_error("the storage of a tensor has been freed");
    const int64_t needed = view.address() - static_cast<const char*>(start) + span;
    const int64_t held = PyLong_AsLongLong(ask(storage_bytes_, storage.ptr()).ptr());
    if (needed <= held) return true;
    throw std::runtime_error("a tensor needs " + std::to_string(needed) +
                             " bytes of its storage, which has been resized to " +
                             std::to_string(held));
  }

  pybind11::tuple plain_types_;
  pybind11::object quantised_type_, strips_ = interned("strips"), facts_ = interned("facts");
  pybind11::object is_zero_, is_negated_, storage_of_, storage_bytes_, storage_start_;
  decltype(Table::view) view_;
};

}  // namespace rnnfuse
