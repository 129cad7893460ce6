// The shortest way from Python to the engine.
#pragma once

#include <nanobind/nanobind.h>

namespace ringreduce {

// Returns a callable that makes the plainest calls of a blocking collective by itself: those on one
// array, with at most an op or a root, among the ranks of `process_set`. All others go to
// `function`. A Python frame with its keyword arguments is a fifth of a small call's time.
nanobind::object make_shortcut(nanobind::handle function, nanobind::handle process_set, int kind,
                               int mode);

}  // namespace ringreduce
