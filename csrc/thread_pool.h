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
// from the far end of the others'. A thread claims a quarter of what a range has left, so claims
// are few and the last ones are small. The caller works too, and waits only for tasks that were
// claimed: a thread that the system has put aside holds up one claim at most.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(ranges_.size()); }

  // Calls work(first, last, thread) for ranges that cover [0, tasks). `work` must not throw.
  template <class Work>
  void run_ranges(int tasks, const Work& work) {
    dispatch(tasks, &work, [](const void* closure, int first, int last, int thread) {
      (*static_cast<const Work*>(closure))(first, last, thread);
    });
  }

  // Calls work(task, thread) for every task in [0, tasks).
  template <class Work>
  void run(int tasks, const Work& work) {
    run_ranges(tasks, [&](int first, int last, int thread) {
      for (int task = first; task < last; ++task) work(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int, int);
  struct alignas(128) Range {
    std::atomic<uint64_t> bounds{0};  // next in the low half, end in the high half
  };
  class Signal;

  void dispatch(int tasks, const void* closure, Call call);
  int work_on(int owner, int thread);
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
