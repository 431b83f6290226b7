// Logarithms and sines in double precision from IEEE operations alone: libm differs by platform.
#pragma once

#include <cstdint>

namespace leadout {

// For positive, normal x.
inline double natural_log(double x) {
  uint64_t bits = __builtin_bit_cast(uint64_t, x);
  int twos = int(bits >> 52) - 1023;
  double rest =
      __builtin_bit_cast(double, (bits & ((uint64_t{1} << 52) - 1)) | uint64_t{1023} << 52);
  if (rest > 1.4142135623730951) rest /= 2, ++twos;
  double s = (rest - 1) / (rest + 1), series = 0;  // log(rest) = 2 atanh(s)
  for (int odd = 21; odd >= 1; odd -= 2) series = series * (s * s) + 1.0 / odd;
  return twos * 0.6931471805599453 + 2 * s * series;
}

inline void cosine_and_sine(double angle, float& cosine, float& sine) {
  double quarters = (angle * 0.6366197723675814 + 0x1.8p52) - 0x1.8p52;
  double rest = (angle - quarters * 1.5707963267341256) - quarters * 6.077100506506192e-11;
  double c = 1, s = 1;
  for (int n = 12; n >= 2; n -= 2) {
    c = 1 - c * (rest * rest) * (1.0 / (n * (n - 1)));
    s = 1 - s * (rest * rest) * (1.0 / (n * (n + 1)));
  }
  s *= rest;
  const double around[] = {c, -s, -c, s};
  int quarter = int(int64_t(quarters) & 3);
  cosine = float(around[quarter]), sine = float(around[(quarter + 3) & 3]);
}

}  // namespace leadout
