// Releases the GIL for a scope.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace ringreduce {

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Before 3.14, an exiting interpreter ends a daemon thread here by unwinding its stack,
      // which would free Python objects without the GIL.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace ringreduce
