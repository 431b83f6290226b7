// A child process has only the thread that called fork, so it must not wait for the others.
#pragma once

#include <pthread.h>

#include <atomic>

namespace leadout {

// How many forks lie behind this process. Cheaper to ask on every round than getpid.
inline int fork_generation() {
  static int forks = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

// A mutex that is free in a child process, whichever thread held it in the parent.
class ForkSafeMutex {
 public:
  void lock() {
    int locked = fork_generation() + 1;
    while (holder_.exchange(locked, std::memory_order_acquire) == locked) holder_.wait(locked);
  }

  void unlock() {
    holder_.store(0, std::memory_order_release);
    holder_.notify_one();
  }

 private:
  std::atomic<int> holder_{0};  // 0, or one more than the generation of the holder's process
};

}  // namespace leadout
