#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>

#include "float_mode.h"

namespace leadout {

using std::chrono::microseconds;

// Long enough to bridge the Python between two passes.
constexpr microseconds kWorkerSpin{500};
// Longer than a task. Past it the task's thread has lost its core, and may have ours.
constexpr microseconds kCallerSpin{150};

class ThreadPool::Signal {
 public:
  template <class Ready>
  void wait(microseconds spin, Ready ready) {
    auto deadline = std::chrono::steady_clock::now() + spin;
    do {
      for (int i = 0; i < 64; ++i) {
        if (ready()) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
      }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    {
      std::lock_guard lock(mutex_);
    }
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

ThreadPool::ThreadPool(int threads)
    : ranges_(threads),
      started_(new Signal),
      finished_(new Signal),
      workers_(new std::vector<std::thread>),
      generation_(fork_generation()) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_->emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (fork_generation() == generation_) {
    stop();
    return;
  }
  // A forked child has none of the workers, and would wait for them forever.
  static_cast<void>(workers_.release());
  static_cast<void>(started_.release());
}

void ThreadPool::stop() {
  stopping_ = true;
  ++round_;
  started_->notify();
  for (std::thread& worker : *workers_) worker.join();
}

void ThreadPool::dispatch(int tasks, const void* closure, Call call) {
  std::lock_guard lock(one_caller_);
  // A forked child works alone: a worker that it lacks may have been holding a signal's lock.
  if (tasks <= 1 || size() == 1 || fork_generation() != generation_) {
    if (tasks > 0) call(closure, 0, tasks, 0);
    return;
  }
  closure_ = closure, call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); ++thread) {
    uint64_t next = uint64_t(tasks) * thread / size(),
             end = uint64_t(tasks) * (thread + 1) / size();
    ranges_[thread].bounds.store(end << 32 | next, std::memory_order_release);
  }
  ++round_;
  started_->notify();
  work(0);
  finished_->wait(kCallerSpin, [&] { return unfinished_ == 0; });
}

// Returns how many of the owner's tasks this thread did.
int ThreadPool::work_on(int owner, int thread) {
  std::atomic<uint64_t>& bounds = ranges_[owner].bounds;
  int done = 0;
  for (uint64_t seen = bounds.load();;) {
    int next = int(uint32_t(seen)), end = int(seen >> 32);
    if (next >= end) return done;
    int count = std::max((end - next) / 4, 1), first = owner == thread ? next : end - count;
    uint64_t rest = owner == thread ? seen + count : seen - (uint64_t(count) << 32);
    if (!bounds.compare_exchange_weak(seen, rest)) continue;
    // The call is read only after a claim, which proves that its round is still open.
    call_(closure_, first, first + count, thread);
    done += count, seen = bounds.load();
  }
}

void ThreadPool::work(int thread) {
  // If every thread looked at every range, 64 threads would move 4,000 cache lines in each round.
  // So a worker looks 1, 2, 4, 8... places on. The caller looks everywhere, so no task is left.
  int done = 0;
  for (int step = 0; step < size(); step += thread && step ? step : 1)
    done += work_on((thread + step) % size(), thread);
  if (done && (unfinished_ -= done) == 0) finished_->notify();
}

void ThreadPool::serve(int thread) {
  StandardFloatMode mode;
  for (uint32_t seen = 0;;) {
    started_->wait(kWorkerSpin, [&] { return round_ != seen; });
    seen = round_;
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace leadout
