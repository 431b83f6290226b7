#include "thread_pool.h"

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
    for (int task = 0; task < tasks; ++task) call(closure, task, 0);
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

int ThreadPool::claim(int owner, bool from_front) {
  std::atomic<uint64_t>& bounds = ranges_[owner].bounds;
  uint64_t seen = bounds.load();
  for (;;) {
    uint32_t next = uint32_t(seen), end = uint32_t(seen >> 32);
    if (next >= end) return -1;
    if (bounds.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (uint64_t{1} << 32)))
      return int(from_front ? next : end - 1);
  }
}

void ThreadPool::work(int thread) {
  int done = 0;
  // The call is read only after a claim, which proves that its round is still open.
  for (int step = 0; step < size(); ++step)
    for (int task; (task = claim((thread + step) % size(), step == 0)) >= 0; ++done)
      call_(closure_, task, thread);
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
