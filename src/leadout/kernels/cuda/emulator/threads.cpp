#include "threads.h"

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "guarded.h"

namespace emulator {

Running running;

namespace {

// swapcontext makes a system call for each switch, and the compiler's own jumps do not.
using Jump = void* [5];

struct Copy {
  void* to;
  const void* from;
  int commit;  // the number of commits before it
};

struct Fiber {
  Jump resume;
  Meeting meeting;
  bool has_waited;
  int commits;
  size_t landed;
  std::vector<Copy> copies;
  alignas(64) char stack[48 << 10];
};

std::vector<std::unique_ptr<Fiber>> fibers;
Fiber* self;
Jump scheduler;
const Kernel* kernel;
const void* arguments;
size_t shared_bytes;
std::minstd_rand order;
unsigned lane_step, lanes_left;  // of the warp that is running
sigjmp_buf failed;
const char* broken_rule;
thread_local bool is_launching;

[[gnu::noinline]] void jump(Jump& to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void switch_to(Jump& from, Jump& to) {
  if (!__builtin_setjmp(from)) jump(to);
}

Fiber& become(unsigned thread) { return *(self = fibers[running.thread.x = thread].get()); }

void fiber_main() {
  switch_to(self->resume, scheduler);
  for (;;) {
    kernel->run(arguments);
    if (!self->has_waited) fail("a thread ended without waiting for the previous kernel");
    meet(Meeting::End);
  }
}

[[gnu::noinline]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = self->stack, context.uc_stack.ss_size = sizeof self->stack;
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// The fragments are laid out as in the PTX manual's mma.m16n8k32.
void multiply_fragments() {
  int8_t left[16][32], right[8][32];
  for (int lane = 0; lane < 32; ++lane) {
    const uint32_t* words = running.offered[lane];
    int g = lane / 4, k = lane % 4 * 4;
    for (int i = 0; i < 4; ++i) std::memcpy(&left[g + i % 2 * 8][k + i / 2 * 16], words + i, 4);
    for (int i = 0; i < 2; ++i) std::memcpy(&right[g][k + i * 16], words + 4 + i, 4);
  }
  int16_t a[16][32], b[8][32];  // compilers vectorize products of these
  for (int i = 0; i < 16; ++i) std::copy_n(left[i], 32, a[i]);
  for (int i = 0; i < 8; ++i) std::copy_n(right[i], 32, b[i]);
  for (int lane = 0; lane < 32; ++lane) {
    for (int cell = 0; cell < 4; ++cell) {
      const int16_t *row = a[lane / 4 + cell / 2 * 8], *column = b[lane % 4 * 2 + cell % 2];
      int dot = 0;
#pragma GCC unroll 1
      for (int k = 0; k < 32; ++k) dot += row[k] * column[k];
      running.received[lane][cell] = uint32_t(dot);
    }
  }
}

void answer(Meeting meeting) {
  if (meeting == Meeting::Multiply) return multiply_fragments();
  uint32_t sum = 0;
  int most = INT32_MIN;
  for (const auto& words : running.offered) sum += words[0], most = std::max(most, int(words[0]));
  for (int lane = 0; lane < 32; ++lane)
    running.received[lane][0] = meeting == Meeting::Sum ? sum
                                : meeting == Meeting::Max
                                    ? uint32_t(most)
                                    : running.offered[running.offered[lane][1] % 32][0];
}

// Runs a warp until it ends or reaches its block's barrier.
Meeting run_warp(unsigned first) {
  for (;;) {
    unsigned choice = unsigned(order());
    lane_step = choice / 32 % 32 | 1, lanes_left = 31;
    switch_to(scheduler, become(first + choice % 32).resume);
    Meeting meeting = self->meeting;
    if (meeting == Meeting::Block || meeting == Meeting::End) return meeting;
    if (meeting != Meeting::Warp) answer(meeting);
  }
}

void run_block() {
  static std::vector<unsigned> warps;
  std::memset(running.shared, 0xff, shared_bytes);
  warps.clear();
  for (unsigned thread = 0; thread < running.threads.x; ++thread) {
    Fiber& fiber = *fibers[thread];
    fiber.has_waited = false, fiber.commits = 0, fiber.landed = 0, fiber.copies.clear();
    if (thread % 32 == 0) warps.push_back(thread);
  }
  while (!warps.empty()) {
    std::shuffle(warps.begin(), warps.end(), order);
    std::erase_if(warps, [](unsigned first) { return run_warp(first) == Meeting::End; });
  }
}

void run_grid() {
  Index grid = running.blocks;
  size_t count = size_t(grid.x) * grid.y * grid.z, step = order() % count;
  while (std::gcd(step, count) != 1) ++step;
  for (size_t done = 0, at = order() % count; done < count; ++done, at = (at + step) % count) {
    running.block = {unsigned(at % grid.x), unsigned(at / grid.x % grid.y),
                     unsigned(at / grid.x / grid.y)};
    run_block();
  }
}

// While it lives, a kernel's fault fails its launch. The misalignment checks trap.
class FaultHandlers {
 public:
  FaultHandlers() {
    struct sigaction action = {};
    action.sa_handler = [](int number) {
      if (!is_launching) return void(signal(number, SIG_DFL));
      fail(number == SIGSEGV ? "an access lies outside its allocation" : "an access is misaligned");
    };
    action.sa_flags = SA_NODEFER, is_launching = true;
    for (int i = 0; i < 3; ++i) sigaction(kSignals[i], &action, earlier_ + i);
  }
  ~FaultHandlers() {
    is_launching = false;
    for (int i = 0; i < 3; ++i) sigaction(kSignals[i], earlier_ + i, nullptr);
  }

 private:
  static constexpr int kSignals[] = {SIGSEGV, SIGILL, SIGTRAP};
  struct sigaction earlier_[3];
};

}  // namespace

// Each lane hands on to the next, and the last one to the scheduler.
void meet(Meeting meeting) {
  static Meeting of_first;
  Fiber& own = *self;
  if (lanes_left == 31) of_first = meeting;
  if ((own.meeting = meeting) != of_first) fail("a warp's lanes met at different instructions");
  if (lanes_left == 0) return switch_to(own.resume, scheduler);
  --lanes_left;
  unsigned thread = running.thread.x;
  switch_to(own.resume, become(thread / 32 * 32 + (thread + lane_step) % 32).resume);
}

void start_copy(void* to, const void* from) {
  if (size_t(static_cast<uint8_t*>(to) - running.shared) >= shared_bytes)
    fail("a copy lands outside shared memory");
  if ((uintptr_t(to) | uintptr_t(from)) % 16) fail("a copy is misaligned");
  std::memset(to, 0xff, 16);
  self->copies.push_back({to, from, self->commits});
}

void commit_copies() { ++self->commits; }

void land_copies(int pending) {
  auto& copies = self->copies;
  for (size_t& i = self->landed; i < copies.size() && copies[i].commit < self->commits - pending;
       ++i)
    std::memcpy(copies[i].to, copies[i].from, 16);
}

void note_wait() { self->has_waited = true; }

void fail(const char* rule) { broken_rule = rule, siglongjmp(failed, 1); }

const char* launch(const Kernel& launched, Index blocks, unsigned threads, size_t shared,
                   const void* given) {
  static std::map<size_t, Guarded> shared_by_size;
  const Guarded& memory = shared_by_size.try_emplace(shared, shared).first->second;
  kernel = &launched, arguments = given, shared_bytes = shared;
  running.blocks = blocks, running.threads = {threads, 1, 1}, running.shared = memory.data();
  while (fibers.size() < threads) self = fibers.emplace_back(new Fiber).get(), start_fiber();
  FaultHandlers handlers;
  if (sigsetjmp(failed, 0)) return fibers.clear(), broken_rule;
  run_grid();
  return nullptr;
}

}  // namespace emulator
