// The ways from here into Python, which holds every rule and every message.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

// Declared here, so that a build needs no Python headers and serves every version of Python.
extern "C" {
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_GetFrame();
void* PyFrame_GetBack(void*);
void* PyFrame_GetCode(void*);
int PyFrame_GetLineNumber(void*);
void Py_IncRef(void*);
void Py_DecRef(void*);
}

using namespace c10;
using at::Tensor;

// Calls a function of callbacks.py. It goes through the dispatcher, which takes the GIL and carries
// a Python exception back to the caller. Never call it with `mutex` held.
inline Stack ask(const std::string& function, Stack arguments) {
  auto op = Dispatcher::singleton().findSchemaOrThrow(("rankwise::" + function).c_str(), "");
  op.callBoxedForDispatchKey(DispatchKey::CPU, arguments);
  return arguments;
}

// A line of Python. The code object is kept alive by `is_users_code`.
struct Place {
  int64_t code = 0, line = 0;
  bool operator==(const Place&) const = default;
};

// Where an operator was called: the innermost line, and the innermost of the user's.
struct Site {
  Place inner, users;
  bool operator==(const Site&) const = default;
};

inline bool (*is_users_code)(void* code);

inline Site current_site() {
  static auto& is_users = *new ska::flat_hash_map<void*, bool>();  // guarded by the GIL
  Site site;
  if (!PyGILState_GetThisThreadState()) return site;
  int gil = PyGILState_Ensure();
  void* frame = PyEval_GetFrame();
  Py_IncRef(frame);
  while (frame) {
    void* code = PyFrame_GetCode(frame);
    if (!is_users.count(code)) is_users.emplace(code, is_users_code(code));
    bool found = is_users[code];
    if (found || !site.inner.code) {
      Place place{reinterpret_cast<int64_t>(code), PyFrame_GetLineNumber(frame)};
      if (!site.inner.code) site.inner = place;
      if (found) site.users = place;
    }
    void* caller = found ? nullptr : PyFrame_GetBack(frame);
    Py_DecRef(code);
    Py_DecRef(frame);
    frame = caller;
  }
  PyGILState_Release(gil);
  return site;
}
