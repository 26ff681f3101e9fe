// The instructions that a warp runs together.
#include "machine.h"

namespace emu {
uint64_t shuffle(Shuffle mode, uint64_t value, int operand, int width, unsigned mask) {
  if (mask != ~0u) fail("unsupported: a shuffle of part of a warp");
  int lane = self->index % 32, base = lane & -width;
  int from = mode == idx    ? base + (operand & (width - 1))
             : mode == up   ? lane - operand
             : mode == down ? lane + operand
                            : lane ^ operand;
  if (from >= base + width || (mode == up && from < base)) from = lane;
  self->in[0] = {uint32_t(value), uint32_t(value >> 32), uint32_t(from)};
  Words out = collective("shfl", [](Thread* warp) {
    for (int i = 0; i < 32; ++i) warp[i].out = warp[warp[i].in[0].at[2]].in[0];
  });
  return out.at[0] | uint64_t(out.at[1]) << 32;
}

// Lanes 8m..8m+7 name the rows of matrix m. Lane l receives elements 2(l%4) and the next of row l/4.
Words ldmatrix(int count, bool transposed, const char* row) {
  if (self->index % 32 < 8 * count) self->in[0] = load(row, 16);
  return collective("ldmatrix", [=](Thread* warp) {
    for (int m = 0; m < count; ++m)
      for (int lane = 0; lane < 32; ++lane) {
        auto at = [&](int r, int c) { return warp[8 * m + r].in[0].at[c / 2] >> c % 2 * 16 & 0xffff; };
        int r = lane / 4, c = lane % 4 * 2;
        warp[lane].out.at[m] = transposed ? at(c, r) | at(c + 1, r) << 16 : at(r, c) | at(r, c + 1) << 16;
      }
  });
}

// m16n8, row by column, float32 sums. A word holds two 16-bit elements or one TF32; b_words of them span a lane's share
// of k.
Words mma(Format format, int b_words, Words a, Words b, Words c) {
  self->in[0] = a, self->in[1] = b, self->in[2] = c;
  return collective("mma", [=](Thread* warp) {
    int packed = format == tf32 ? 1 : 2;
    float left[16][16], right[8][16];
    for (int lane = 0; lane < 32; ++lane)
      for (int word = 0; word < b_words; ++word)
        for (int e = 0; e < packed; ++e) {
          int k = (4 * word + lane % 4) * packed + e;
          left[lane / 4][k] = element(format, warp[lane].in[0].at[2 * word], e);
          left[lane / 4 + 8][k] = element(format, warp[lane].in[0].at[2 * word + 1], e);
          right[lane / 4][k] = element(format, warp[lane].in[1].at[word], e);
        }
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i) {
        double sum = std::bit_cast<float>(warp[lane].in[2].at[i]);
        for (int k = 0; k < 4 * b_words * packed; ++k)
          sum += double(left[lane / 4 + i / 2 * 8][k]) * right[lane % 4 * 2 + i % 2][k];
        warp[lane].out.at[i] = std::bit_cast<uint32_t>(float(sum));
      }
  });
}

// The inverse of ldmatrix.
void stmatrix(int count, bool transposed, char* row, Words fragments) {
  self->in[0] = fragments;
  Words mine = collective("stmatrix", [=](Thread* warp) {
    for (int m = 0; m < count; ++m)
      for (int r = 0; r < 8; ++r)
        for (int c = 0; c < 8; c += 2) {
          auto at = [&](int r, int c) { return warp[4 * r + c / 2].in[0].at[m] >> c % 2 * 16 & 0xffff; };
          warp[8 * m + r].out.at[c / 2] = transposed ? at(c, r) | at(c + 1, r) << 16 : at(r, c) | at(r, c + 1) << 16;
        }
  });
  if (self->index % 32 < 8 * count) store(row, 16, mine);
  collective("stmatrix", [](Thread*) {});  // no lane goes on before every row is written
}

bool elect(unsigned mask) {
  if (mask != ~0u) fail("unsupported: an election in part of a warp");
  collective("elect.sync", [](Thread*) {});
  return self->index % 32 == 0;
}
}  // namespace emu
