// Other libraries may leave a thread flushing subnormals to zero, which would change our bits.
#pragma once

#include <cstdint>

namespace leadout {

class StandardFloatMode {
 public:
  StandardFloatMode() : saved_(get()) { set(kStandard); }
  ~StandardFloatMode() { set(saved_); }
  StandardFloatMode(const StandardFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kStandard = 0x1f80;
  static uint64_t get() { return __builtin_ia32_stmxcsr(); }
  static void set(uint64_t mode) { __builtin_ia32_ldmxcsr(uint32_t(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kStandard = 0;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kStandard = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif
  uint64_t saved_;
};

}  // namespace leadout
