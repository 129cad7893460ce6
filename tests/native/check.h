// A small test harness. Each test is a function that TEST registers.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>

inline std::map<std::string, std::function<void()>>& all_tests() {
  static std::map<std::string, std::function<void()>> tests;
  return tests;
}

#define TEST(name)                                                               \
  static void name();                                                            \
  static const bool name##_registered = all_tests().emplace(#name, name).second; \
  static void name()

// Aborts, because the other ranks' threads would wait for this one for ever.
#define CHECK(condition)                                                           \
  do {                                                                             \
    if (!(condition)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                                \
    }                                                                              \
  } while (false)
