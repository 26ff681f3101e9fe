// Bit operations and the small float formats.
#include "machine.h"

namespace emu {
int bytes_of(Format format) { return format == tf32 ? 4 : format == f16 || format == bf16 ? 2 : 1; }

float element(Format format, uint32_t word, int index) {
  if (format == tf32) return std::bit_cast<float>(word & 0xffffe000);
  if (format == e5m2) return from_float16(word >> 8 * index << 8);
  if (format == e4m3) {
    int code = word >> 8 * index & 0xff, exponent = code >> 3 & 15, mantissa = code & 7;
    float magnitude = exponent ? std::ldexp(8 + mantissa, exponent - 10) : std::ldexp(mantissa, -9);
    return (code & 0x7f) == 0x7f ? NAN : code & 0x80 ? -magnitude : magnitude;
  }
  uint16_t raw = word >> 16 * index;
  return format == f16 ? from_float16(raw) : std::bit_cast<float>(uint32_t(raw) << 16);
}

uint32_t lop3(uint32_t a, uint32_t b, uint32_t c, int table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    int8_t byte = (uint64_t(b) << 32 | a) >> (selector & 7) * 8;
    result |= uint32_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

// Saturating. Its search by halves ends at the nearest code, or in a tie at the even one.
uint8_t to_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  int code = 0;
  for (int step = 64; step; step /= 2) {
    int next = code + step;  // 0x7f is NaN, which compares false
    float middle = (element(e4m3, next - 1, 0) + element(e4m3, next, 0)) / 2;
    if (std::fabs(value) > middle || (std::fabs(value) == middle && next % 2 == 0)) code = next;
  }
  return code | std::signbit(value) << 7;
}

uint16_t to_float16(double value) { return std::bit_cast<uint16_t>(_Float16(value)); }
float from_float16(uint16_t raw) {
  uint32_t sign = uint32_t(raw & 0x8000) << 16, rest = uint32_t(raw & 0x7fff) << 13;
  if (rest >= 0x1f << 23) return std::bit_cast<float>(sign | rest | 0xff << 23);
  return std::bit_cast<float>(sign | rest) * 0x1p112f;  // the difference of the exponents' biases
}
uint16_t to_bfloat16(double value) {
  if (std::isnan(value)) return 0x7fff;
  if (std::isfinite(value) && value != 0) {
    int last_place = std::max(std::ilogb(value), -126) - 7;
    value = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  }
  return std::bit_cast<uint32_t>(float(value)) >> 16;
}
}  // namespace emu
