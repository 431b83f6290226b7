// Threads that share out numbered tasks.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "fork_safe.h"

namespace leadout {

// Each thread starts on a range of its own, so that it reads memory in one stream, and then takes
// from the far end of the others'. The caller works too, and waits only for tasks that were
// claimed: a thread that the system has put aside holds up one task at most.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(ranges_.size()); }

  // Calls work(task, thread) for every task in [0, tasks). `work` must not throw.
  template <class Work>
  void run(int tasks, const Work& work) {
    dispatch(tasks, &work, [](const void* closure, int task, int thread) {
      (*static_cast<const Work*>(closure))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // next in the low half, end in the high half
  };
  class Signal;

  void dispatch(int tasks, const void* closure, Call call);
  int claim(int owner, bool from_front);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Range> ranges_;
  alignas(128) std::atomic<uint32_t> round_{0};
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) ForkSafeMutex one_caller_;
  std::unique_ptr<Signal> started_, finished_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  int generation_;
};

}  // namespace leadout
