// Runs the tests whose names start with the argument, or all of them.
#include "check.h"

int main(int argc, char** argv) {
  const std::string prefix = argc > 1 ? argv[1] : "";
  int ran = 0;
  for (const auto& [name, test] : all_tests()) {
    if (name.rfind(prefix, 0) != 0) continue;
    std::printf("%s\n", name.c_str());
    std::fflush(stdout);
    test();
    ++ran;
  }
  return ran > 0 ? 0 : 1;
}
