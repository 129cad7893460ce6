#include "python/shortcut.h"

#include <structmember.h>

#include "python/bound_engine.h"

namespace nb = nanobind;

namespace ringreduce {
namespace {

struct Shortcut {
  PyObject ob_base;
  vectorcallfunc call;
  PyObject *dict, *function, *process_set;
  Kind kind;
  int mode;
};

struct Names {
  PyObject* op = PyUnicode_InternFromString("op");
  PyObject* group = PyUnicode_InternFromString("_group");
  PyObject* engine = PyUnicode_InternFromString("engine");
};

// Returns null, having done nothing, unless the call is a plain one.
nb::object try_plain(const Shortcut& self, PyObject* const* args, size_t count,
                     PyObject* keywords) {
  static const Names names;
  const bool has_op = keywords && reduces(self.kind) && PyTuple_GET_SIZE(keywords) == 1 &&
                      PyTuple_GET_ITEM(keywords, 0) == names.op;
  const bool has_root = self.kind == Kind::kBroadcast;
  if (count != 1u + has_root || (keywords && !has_op)) return {};
  const nb::object group = nb::getattr(self.process_set, names.group);
  if (group.is_none()) return {};
  const nb::object held = nb::getattr(group, names.engine);
  static const nb::handle kEngineType = nb::type<BoundEngine>();
  if (!held.type().is(kEngineType)) return {};
  BoundEngine& engine = *nb::inst_ptr<BoundEngine>(held);

  static const nb::handle kAverage = nb::int_(static_cast<int>(Op::kAverage)).release();
  const nb::handle argument = has_op || has_root ? args[1] : kAverage;
  const std::optional<Request> request = engine.request_of(self.kind, self.mode, argument, {});
  if (!request) return {};
  std::vector<size_t> splits;
  if (self.kind == Kind::kAlltoall) {
    const size_t size = engine.engine().size(), rows = rows_in(args[0]);
    if (rows == 0 || rows % size != 0) return {};
    splits.assign(size, rows / size);
  }
  nb::object result =
      engine.submit(*request, std::move(splits), args[0], self.mode, nb::none(), group);
  if (result.is_none()) return {};
  static const nb::handle kTicketType = nb::type<Ticket>();
  if (result.type().is(kTicketType)) result = group.attr("finish")(result);
  return self.kind == Kind::kAlltoall ? result[0] : result;
}

PyObject* call(PyObject* callable, PyObject* const* args, size_t flags, PyObject* keywords) {
  const Shortcut& self = *reinterpret_cast<Shortcut*>(callable);
  try {
    nb::object result = try_plain(self, args, PyVectorcall_NARGS(flags), keywords);
    if (result.is_valid()) return result.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {  // The engine refuses a call that is past a limit.
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
  return PyObject_Vectorcall(self.function, args, flags, keywords);
}

// With this, it is pickled and copied by name, as a function is.
PyObject* reduce(PyObject* self, PyObject*) { return PyObject_GetAttrString(self, "__qualname__"); }

PyObject* describe(PyObject* self) {
  return PyObject_Repr(reinterpret_cast<Shortcut*>(self)->function);
}

PyObject* bind(PyObject* self, PyObject* instance, PyObject*) {
  return instance ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyTypeObject* shortcut_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Shortcut, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Shortcut, dict), READONLY, nullptr},
      {}};
  static PyGetSetDef attributes[] = {
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
  static PyMethodDef methods[] = {{"__reduce__", reduce, METH_NOARGS, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_repr, reinterpret_cast<void*>(describe)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                                {Py_tp_members, members},
                                {Py_tp_getset, attributes},
                                {Py_tp_methods, methods},
                                {}};
  constexpr auto kFlags =
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION;
  static PyType_Spec spec{"ringreduce._native.Shortcut", sizeof(Shortcut), 0, kFlags, slots};
  static PyObject* const type = PyType_FromSpec(&spec);
  return reinterpret_cast<PyTypeObject*>(type);
}

}  // namespace

// The few that there are last as long as the process, so what they hold is never released.
nb::object make_shortcut(nb::handle function, nb::handle process_set, int kind, int mode) {
  const nb::object made = nb::steal(PyType_GenericAlloc(shortcut_type(), 0));
  if (!made.is_valid()) throw nb::python_error();
  Shortcut& self = *reinterpret_cast<Shortcut*>(made.ptr());
  self.call = call;
  self.function = function.inc_ref().ptr();
  self.process_set = process_set.inc_ref().ptr();
  self.kind = static_cast<Kind>(kind);
  self.mode = mode;
  return made;
}

}  // namespace ringreduce
