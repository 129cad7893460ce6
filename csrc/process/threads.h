#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>

namespace ringreduce {

// Starts a thread that takes no signals, so that Ctrl-C interrupts the program's own threads.
template <class Function>
std::thread start_helper_thread(Function function) {
  struct SignalsBlocked {
    SignalsBlocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } inherited_by_the_thread;
  std::thread thread(std::move(function));
  pthread_setname_np(thread.native_handle(), "ringreduce");
  return thread;
}

}  // namespace ringreduce
