// A warpgroup's matrix product, and the registers that it holds until it is waited for.
#include <sys/mman.h>

#include "machine.h"

namespace emu {
namespace {
// One for each word of the stacks: when the thread last used it, and when a wgmma last took it.
struct Register {
  uint32_t touched, accumulated, multiplied;
};
constexpr size_t kRegistersBytes = kMaxThreads * kStack / 4 * sizeof(Register);
Register* registers;

Register& register_at(const Thread& thread, const void* pointer) {
  size_t offset = (const char*)pointer - stacks;
  if (offset / kStack != thread.id) fail("unsupported: a wgmma operand that is not a local variable");
  return registers[offset / 4];
}

bool in_flight(const Thread& thread, uint32_t time) {
  return !Event{thread.products.latest.agent, time}.before(thread.clock);
}

// Reads rows [first, last) of a matrix with 32 bytes along k, into to[k][row].
void read_operand(float (*to)[256], Format format, uint64_t descriptor, bool transposed, int first, int last,
                  Event event, const Clock& clock) {
  if (descriptor >> 49 & 7) fail("unsupported: a matrix descriptor with a base offset");
  auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3fff) * 16; };
  uint32_t start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
  uint32_t span = mode ? 256 >> mode : 16, per_span = span / 16;
  auto piece = [&](uint32_t offset) {
    uint32_t address = self->block->rank << kRankShift | swizzled(start + offset, span);
    return (const uint32_t*)async_read(address, event, clock, "wgmma read");
  };
  int per_word = 4 / bytes_of(format), per_piece = 4 * per_word;
  for (int row = first; row < last; row += transposed ? 8 : 1)
    for (int k = 0; k < 2 * per_piece; k += transposed ? 1 : per_piece) {
      int group = row / 8;
      const uint32_t* words =
          piece(!transposed ? group * stride + row % 8 * span + k / per_piece * (mode ? 16 : leading)
                : mode      ? group % per_span * 16 + group / per_span * leading + k % 8 * span + k / 8 * stride
                            : group * stride + k % 8 * 16 + k / 8 * leading);
      for (int i = 0; i < per_piece; ++i)
        (transposed ? to[k][row + i] : to[k + i][row]) = element(format, words[i / per_word], i % per_word);
    }
}

void take_registers(Thread& thread, Event event) {
  const Product& product = *thread.product;
  auto take = [&](const void* pointer) -> Register& {
    Register& taken = register_at(thread, pointer);
    if (taken.touched >= thread.fenced) fail("missing wgmma.fence: none since the thread last used these registers");
    return taken;
  };
  for (int i = 0; i < product.n / 2; ++i) take(product.sums[i]).accumulated = event.time;
  for (int i = 0; product.fragments[0] && i < 4; ++i) {
    Register& taken = take(product.fragments[i]);
    if (in_flight(thread, taken.accumulated)) fail("missing wait: wgmma reads A from an accumulator in flight");
    taken.multiplied = event.time;
  }
  thread.products.latest = event;
}

// Hopper adds the products of 8-bit floats in few bits. It aligns them and the accumulator to the largest exponent
// among them, and cuts off all that is more than 13 places below that. The sum is cut to 13 places too.
float short_sum(const Product& shape, float start, const float* a, const float* b) {
  constexpr int kPlaces = 13, kNone = -1000;
  auto exponent = [](float x, int least) { return x ? std::max(int(std::bit_cast<uint32_t>(x) >> 23 & 255) - 127, least) : kNone; };
  int least_a = shape.a_format == e4m3 ? -6 : -14, least_b = shape.b_format == e4m3 ? -6 : -14;
  int largest = exponent(start, -126);
  for (int k = 0; k < 32; ++k) largest = std::max(largest, exponent(a[256 * k], least_a) + exponent(b[256 * k], least_b));
  if (largest < -126) return 0;
  double units = std::ldexp(1.0, kPlaces - largest);
  int sum = start * units;
  for (int k = 0; k < 32; ++k) sum += int(shape.sign * a[256 * k] * b[256 * k] * units);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(float(sum / units)) & ~0u << (23 - kPlaces));
}

void multiply(Thread* group) {
  const Product& shape = *group->product;
  Event event = group->products.latest;
  if (!event.time) event.agent = new_agent(text("the wgmma of warpgroup %d", group->index / 128));
  event.time = tick();
  // Each warp reads its own rows of A and all of B.
  Clock clocks[4];
  for (int i = 0; i < 128; ++i) {
    const Product& each = *group[i].product;
    if (each.n != shape.n || each.a != shape.a || each.b != shape.b || each.accumulate != shape.accumulate)
      fail(text("divergence: threads %d and %d give wgmma different descriptors or scale-d", group->index,
                group[i].index));
    take_registers(group[i], event);
    clocks[i / 32].join(group[i].clock);
  }
  Clock common = clocks[0];
  for (Clock& clock : clocks)
    for (size_t i = 0; i < common.times.size(); ++i) common.times[i] = std::min(common[i], clock[i]);

  static float a[32][256], b[32][256];
  int per_word = 4 / bytes_of(shape.a_format), depth = 8 * per_word;
  read_operand(b, shape.b_format, shape.b, shape.b_transposed, 0, shape.n, event, common);
  for (int warp = 0; !shape.fragments[0] && warp < 4; ++warp)
    read_operand(a, shape.a_format, shape.a, shape.a_transposed, 16 * warp, 16 * warp + 16, event, clocks[warp]);
  for (int i = 0; shape.fragments[0] && i < 128; ++i)
    for (int word = 0; word < 4; ++word)
      for (int e = 0; e < per_word; ++e)
        a[(word / 2 * 4 + i % 4) * per_word + e][i / 32 * 16 + i % 32 / 4 + word % 2 * 8] =
            element(shape.a_format, *(const uint32_t*)group[i].product->fragments[word], e);

  for (int row = 0; row < 64; ++row) {
    float sums[256] = {};
    for (int k = 0; k < depth; ++k)
      for (int j = 0; j < shape.n; ++j) sums[j] += shape.sign * a[k][row] * b[k][j];
    Thread* quad = group + row / 16 * 32 + row % 8 * 4;
    for (int j = 0; j < shape.n; ++j) {
      float& sum = *(float*)quad[j / 2 % 4].product->sums[j / 8 * 4 + row / 8 % 2 * 2 + j % 2];
      float start = shape.accumulate ? sum : 0;
      sum = shape.accumulate ? sum + sums[j] : sums[j];
      if (per_word == 4 && std::isfinite(sum)) sum = short_sum(shape, start, &a[0][row], &b[0][j]);
    }
  }
}
}  // namespace

void reserve_registers() { registers = (Register*)reserve(kRegistersBytes); }

void reset_registers() {
  if (std::ranges::any_of(threads, &Thread::fenced)) madvise(registers, kRegistersBytes, MADV_DONTNEED);
}

void check_register(const char* pointer, size_t bytes, bool write) {
  for (size_t i = 0; i < bytes; i += 4) {
    Register& used = registers[(pointer + i - stacks) / 4];
    if (in_flight(*self, used.accumulated))
      fail(text("missing wait: %s of an accumulator while its wgmma is in flight", write ? "write" : "read"));
    if (write && in_flight(*self, used.multiplied))
      fail("missing wait: write of a register that a wgmma in flight reads A from");
    used.touched = now;
  }
}

void wgmma(const Product& product) {
  if (product.n % 8 || product.n > 256) fail(text("unsupported: wgmma has no n of %d", product.n));
  self->product = &product;
  collective<128>("wgmma.mma_async", multiply);
}

void wgmma_fence() { self->fenced = tick(); }
void wgmma_commit() { self->products.commit(); }
void wgmma_wait(size_t pending) { self->products.wait(pending, self->clock); }
}  // namespace emu
