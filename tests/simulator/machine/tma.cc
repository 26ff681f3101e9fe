// Tensor maps, and bulk copies between global and shared memory.
#include "machine.h"

namespace emu {
namespace {
constexpr uint32_t kEncoded = 0x70616d74;
enum { kFloat16 = 6, kFloat32, kFloat64, kBfloat16, kFlushedFloat32, kTf32 };
constexpr uint8_t kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4};  // by CUtensorMapDataType

struct TensorMap {
  uint32_t magic;
  uint8_t type, rank, element, span;
  char* base;
  int64_t sizes[5], strides[5];
  uint16_t box[5];
};
static_assert(sizeof(TensorMap) <= 128);

// Sixteen bytes of shared memory, of which the first `bytes` correspond to global memory.
struct Part {
  uint32_t address;
  char* global;
  int bytes;
};

const TensorMap& decode(const void* pointer) {
  check_aligned(pointer, 64);
  if (size_t((const char*)pointer - stacks) / kStack != self->id) check_global((const char*)pointer, 128, false);
  auto& map = *(const TensorMap*)pointer;
  if (map.magic != kEncoded) fail("bad tensor map: it was never encoded");
  return map;
}

std::vector<Part> parts_of(uint32_t address, const Box& box, bool write) {
  const TensorMap& map = decode(box.map);
  int width = map.box[0] * map.element, rows = 1;
  if (box.rank != map.rank) fail(text("bad tensor map: a %dd copy through a map of rank %d", box.rank, map.rank));
  if (map.span > 16 && width != map.span) fail("unsupported: a box that is narrower than its swizzle");
  if (address % 128) fail(text("misaligned: a TMA box at shared byte %u", offset_of(address)));
  int64_t left = int64_t(box.corner[0]) * map.element, right = map.sizes[0] * map.element;
  if (left % 16) fail(text("misaligned: a TMA box that starts %ld bytes into its row", left));
  if (write && *std::min_element(box.corner, box.corner + box.rank) < 0)
    fail("out of bounds: a TMA store at a negative coordinate");
  for (int axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  std::vector<Part> parts;
  for (int row = 0; row < rows; ++row) {
    char* start = map.base;
    bool inside = true;
    for (int axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      int64_t index = int64_t(box.corner[axis]) + rest % map.box[axis];
      inside &= 0 <= index && index < map.sizes[axis];
      start += index * map.strides[axis];
    }
    for (int64_t at = left; at < left + width; at += 16, address += 16) {
      int bytes = inside && at >= 0 ? std::clamp<int64_t>(right - at, 0, 16) : 0;
      if (bytes) check_global(start + at, bytes, write);
      else if (!write) check_global(map.base, 1, false);  // the hardware reads there, and throws the bytes away
      parts.push_back({swizzled(address, map.span), start + at, bytes});
    }
  }
  return parts;
}

std::vector<Part> parts_of(uint32_t address, char* global, uint32_t bytes, bool write) {
  if (bytes % 16) fail(text("misaligned: a bulk copy of %u bytes", bytes));
  check_aligned(shared + address, 16), check_aligned(global, 16);
  if (bytes) check_global(global, bytes, write);
  std::vector<Part> parts;
  for (uint32_t at = 0; at < bytes; at += 16) parts.push_back({address + at, global + at, 16});
  return parts;
}

// To the nearest, and a tie to the even one.
void round_to_tf32(uint32_t& bits) {
  if (std::isnan(std::bit_cast<float>(bits))) bits = 0x7fffe000;
  else bits = bits + 0xfff + (bits >> 13 & 1) & 0xffffe000;
}

void load_parts(uint32_t to, const std::vector<Part>& parts, uint32_t mbarrier, int ranks, bool to_tf32 = false) {
  if (ranks < 0 && to >> kRankShift != mbarrier >> kRankShift)
    fail("bad barrier: a TMA load and its mbarrier are in different blocks");
  if (!ranks) fail("bad barrier: a multicast to no block");
  for (uint32_t rest = ranks < 0 ? 1u << (to >> kRankShift) : ranks; rest; rest &= rest - 1) {
    uint32_t rank = std::countr_zero(rest);
    Event event = begin_load(map_to_rank(mbarrier, rank));
    for (const Part& part : parts) {
      char* target = async_write(map_to_rank(part.address, rank), event);
      memset(target, 0, 16), memcpy(target, part.global, part.bytes);
      for (int i = 0; to_tf32 && i < 4; ++i) round_to_tf32(((uint32_t*)target)[i]);
    }
    complete_bytes(map_to_rank(mbarrier, rank), 16 * parts.size());
  }
}

void add_into(char* to, const char* from, int bytes, int type) {
  if (type != kFloat32 && type != kFloat16 && type != kBfloat16) fail("unsupported: a bulk sum of this type");
  for (int i = 0; type == kFloat32 && i < bytes / 4; ++i) ((float*)to)[i] += ((const float*)from)[i];
  for (int i = 0; type != kFloat32 && i < bytes / 2; ++i) {
    Format format = type == kFloat16 ? f16 : bf16;
    double sum = double(element(format, ((uint16_t*)to)[i], 0)) + element(format, ((const uint16_t*)from)[i], 0);
    ((uint16_t*)to)[i] = format == f16 ? to_float16(sum) : to_bfloat16(sum);
  }
}

void store_parts(const std::vector<Part>& parts, bool add, int type) {
  Event& event = self->stores.latest;
  event = {event.time ? event.agent : new_agent(text("thread %d's bulk store", self->index)), tick()};
  for (const Part& part : parts) {
    const char* source = async_read(part.address, event, self->clock, "TMA read");
    if (add)
      add_into(part.global, source, part.bytes, type);
    else
      memcpy(part.global, source, part.bytes);
  }
}
}  // namespace

// The conditions are those that cuda.h states for cuTensorMapEncodeTiled.
int encode_tensor_map(void* to, int type, uint32_t rank, void* base, const uint64_t* sizes, const uint64_t* strides,
                      const uint32_t* box, const uint32_t* steps, int interleave, int swizzle, int promotion,
                      int fill) {
  auto bad = [](const std::string& why) { return refuse("bad tensor map: " + why); };
  if (uintptr_t(to) % 64) return bad("it is not aligned to 64 bytes");
  if (rank < 1 || rank > 5) return bad(text("rank %u", rank));
  if (uintptr_t(base) % 16) return bad("the tensor is not aligned to 16 bytes");
  if (unsigned(swizzle) > 3 || unsigned(promotion) > 3) return bad("no such swizzle or L2 promotion on sm_90");
  if (unsigned(type) > kTf32 || type == kFlushedFloat32 || interleave || fill)
    return refuse("unsupported: a tensor map with this type, interleaving or NaN fill");
  TensorMap map{kEncoded, uint8_t(type), uint8_t(rank), kElementBytes[type], uint8_t(16 << swizzle), (char*)base};
  for (uint32_t axis = 0; axis < rank; ++axis) {
    uint64_t stride = axis ? strides[axis - 1] : 0;
    if (!sizes[axis] || sizes[axis] > 1ul << 32) return bad(text("axis %u has size %lu", axis, sizes[axis]));
    if (stride % 16 || stride >> 40) return bad(text("axis %u has a stride of %lu bytes", axis, stride));
    if (!box[axis] || box[axis] > 256) return bad(text("the box spans %u along axis %u", box[axis], axis));
    if (!steps[axis] || steps[axis] > 8) return bad(text("axis %u has an element stride of %u", axis, steps[axis]));
    if (axis && steps[axis] > 1) return refuse("unsupported: a tensor map that skips elements");
    map.sizes[axis] = sizes[axis], map.strides[axis] = stride, map.box[axis] = box[axis];
  }
  uint32_t width = box[0] * map.element;
  if (width % 16) return bad(text("the box is %u bytes wide, not a multiple of 16", width));
  if (swizzle && width > map.span) return bad(text("the box is %u bytes wide, but the swizzle %d", width, map.span));
  memcpy(to, &map, sizeof map);
  return 0;
}

void prefetch_tensor_map(const void* map) { decode(map); }

void tensor_load(uint32_t to, Box box, uint32_t mbarrier, int ranks) {
  load_parts(to, parts_of(to, box, false), mbarrier, ranks, decode(box.map).type == kTf32);
}

void tensor_store(Box box, uint32_t from, bool add) {
  store_parts(parts_of(from, box, true), add, decode(box.map).type);
}

void bulk_load(uint32_t to, char* from, uint32_t bytes, uint32_t mbarrier, int ranks) {
  load_parts(to, parts_of(to, from, bytes, false), mbarrier, ranks);
}

void bulk_store(char* to, uint32_t from, uint32_t bytes, bool add) {
  store_parts(parts_of(from, to, bytes, true), add, kFloat32);
}

void bulk_commit() { self->stores.commit(); }
void bulk_wait(size_t pending) { self->stores.wait(pending, self->clock); }
}  // namespace emu
