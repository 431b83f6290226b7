// Checks of what Python hands over. They run before the kernels, which check nothing.
#pragma once

#include <stdexcept>
#include <vector>

#include "shared/layout.h"

namespace leadout {

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

// Fills a vector of `width` values up to whole blocks with zeros.
inline void pad(std::vector<float>& vector, int width, bool optional) {
  if (optional && vector.empty()) return;
  require(int(vector.size()) == width, "a vector has the wrong length");
  vector.resize(blocks_in(width) * kBlock);
}

inline const float* or_null(const std::vector<float>& vector) {
  return vector.empty() ? nullptr : vector.data();
}

}  // namespace leadout
