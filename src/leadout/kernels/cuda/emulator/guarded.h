// Memory that starts as NaN, and ends at a page which faults.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <new>

namespace emulator {

class Guarded {
 public:
  explicit Guarded(size_t bytes) : bytes_(bytes) {
    size_t page = size_t(getpagesize()), aligned = (bytes + 15) / 16 * 16;
    size_t usable = (aligned + page - 1) / page * page;
    mapped_ = usable + 2 * page;
    mapping_ =
        static_cast<uint8_t*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
    if (mapping_ == MAP_FAILED || mprotect(mapping_ + page, usable, PROT_READ | PROT_WRITE))
      throw std::bad_alloc();
    std::memset(mapping_ + page, 0xff, usable);
    data_ = mapping_ + page + usable - aligned;
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(mapping_, mapped_); }

  uint8_t* data() const { return data_; }
  size_t size() const { return bytes_; }

  // Whether nothing was written just before the start, where no page can guard it.
  bool is_intact() const {
    for (uint8_t* at = mapping_ + getpagesize(); at < data_; ++at)
      if (*at != 0xff) return false;
    return true;
  }

 private:
  uint8_t *mapping_, *data_;
  size_t bytes_, mapped_;
};

}  // namespace emulator
