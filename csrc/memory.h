// Zeroed memory straight from the system, in huge pages where it gives them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace leadout {

class Buffer {
 public:
  explicit Buffer(size_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  uint8_t *mapping_, *data_;
  size_t mapped_, size_;
};

// Memory that the steps of a pass use one after another. It grows, and is never cleared.
class Scratch {
 public:
  float* floats(size_t count) {
    if (!buffer_ || buffer_->size() < count * sizeof(float))
      buffer_ = std::make_unique<Buffer>((count + count / 4) * sizeof(float));
    return reinterpret_cast<float*>(buffer_->data());
  }

 private:
  std::unique_ptr<Buffer> buffer_;
};

// Packs allocations side by side, so that small matrices get huge pages too.
class Arena {
 public:
  // An arena for one small matrix does not pack, and so reserves no more than it needs.
  explicit Arena(bool packs = true) : packs_(packs) {}
  std::shared_ptr<uint8_t> allocate(size_t bytes);

 private:
  std::shared_ptr<Buffer> current_;
  size_t used_ = 0;
  bool packs_;
};

}  // namespace leadout
