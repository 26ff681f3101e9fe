// Judges every access to shared and global memory, and models cp.async.
// Kernels are built with g++'s sanitizer instrumentation but without its libraries: the hooks at the end stand in.
#include <sys/mman.h>

#include "machine.h"

namespace emu {
char* shared;
std::vector<Span> tensors;
size_t dynamic_bytes;

namespace {
// Dynamic memory comes first and static memory far behind it, so that an overrun lands in neither.
constexpr size_t kStaticStart = 512 << 10;
constexpr uint32_t kSeveral = 32;

struct Touch {
  uint32_t time : 26, lane : 6;
};
// What threads last did to a byte.
struct Byte {
  Touch write;
  uint32_t readers;  // the block's warps that have read it since; `reads` says when
  uint16_t writer;
  bool in_flight, mbarrier;
};
// What TMA and wgmma last did to sixteen bytes.
struct Piece {
  Event write, reads[6];
  bool generic;  // a thread has touched it since `write`
};
Byte* bytes_shadow;
Piece* pieces_shadow;
Touch* reads;
std::vector<std::pair<void*, size_t>> reserved;

size_t slot_of(uint32_t address) { return (address >> kRankShift) * kWindow + offset_of(address); }
int first_warp(uint32_t address) { return (address >> kRankShift) * (warps / blocks.size()); }
Touch& read_by(int warp, uint32_t address) { return reads[warp * kWindow + offset_of(address)]; }

bool happened_before(Touch touch, int warp) {
  return !touch.time || (warp == self->warp && touch.lane == self->index % 32) || touch.time < self->clock[warp];
}

void check_bounds(uint32_t address, size_t bytes, const char* verb) {
  const char* pointer = shared + address;
  Block& block = blocks[std::min<size_t>(address >> kRankShift, blocks.size() - 1)];
  auto holds = [&](auto& entry) { return entry.second.holds(pointer, bytes); };
  if (!Span{block.memory, block.memory + dynamic_bytes}.holds(pointer, bytes) &&
      std::ranges::none_of(block.statics, holds))
    fail(text("out of bounds: shared %s at byte %td", verb, pointer - block.memory));
}

void check_settled(const Byte& byte, uint32_t address, const char* verb) {
  if (byte.mbarrier)
    fail(text("out of bounds: %s of shared byte %u, which is an mbarrier's", verb, offset_of(address)));
  if (byte.in_flight)
    fail(text("missing wait: %s of shared byte %u while thread %d's cp.async is in flight", verb, offset_of(address),
              threads[byte.writer].index));
}

[[noreturn]] void fail_unordered(const Byte& byte, uint32_t address, const char* verb) {
  fail(text("missing barrier: %s of shared byte %u, written by thread %d", verb, offset_of(address),
            threads[byte.writer].index));
}

inline void check_byte(const Byte& byte, uint32_t address, bool write, const char* verb) {
  if (byte.mbarrier || byte.in_flight) check_settled(byte, address, verb);
  if (!happened_before(byte.write, byte.writer / 32)) fail_unordered(byte, address, verb);
  for (uint32_t rest = write ? byte.readers : 0; rest; rest &= rest - 1)
    if (int local = std::countr_zero(rest), warp = first_warp(address) + local;
        !happened_before(read_by(warp, address), warp))
      fail(text("missing barrier: %s of shared byte %u, read by warp %d", verb, offset_of(address), local));
}

void check_piece(const Piece& piece, uint32_t address, bool write, const Clock& clock, const char* verb) {
  if (!piece.write.before(clock))
    fail(text("missing wait: %s of shared byte %u while a TMA load onto %s is in flight", verb, offset_of(address),
              agent_name(piece.write.agent).c_str()));
  if (write)
    for (Event read : piece.reads)
      if (!read.before(clock))
        fail(text("missing wait: %s of shared byte %u while %s may still read it", verb, offset_of(address),
                  agent_name(read.agent).c_str()));
}

void check(const void* address, size_t bytes, bool write) {
  auto pointer = (const char*)address;
  if (!self) return;
  if (size_t(pointer - stacks) / kStack == self->id) {
    if (self->fenced) check_register(pointer, bytes, write);
  } else if (size_t(pointer - shared) < kMaxBlocks << kRankShift) {
    check_shared(pointer, bytes, write);
  } else if (write || !Span{__ehdr_start, _end}.holds(pointer, bytes)) {
    check_global(pointer, bytes, write);
  }
}

void poison(Span span) {
  size_t bytes = span.end - span.begin, slot = slot_of(span.begin - shared);
  memset((char*)span.begin, 0xff, bytes);  // NaN in every float format
  std::fill_n(bytes_shadow + slot, bytes, Byte{});
  std::fill_n(pieces_shadow + slot / 16, (bytes + 15) / 16, Piece{});
}

void land(std::vector<Copy>& copies, uint32_t lane) {
  for (Copy& copy : copies) {
    memcpy(copy.to, &copy.data, copy.bytes);
    Byte* byte = bytes_shadow + slot_of(copy.to - shared);
    for (int i = 0; i < copy.bytes; ++i) byte[i].in_flight = false, byte[i].write = {now, lane};
  }
  copies.clear();
}
}  // namespace

void* reserve(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) fail("unsupported: the host has too little address space");
  madvise(pages, bytes, MADV_NOHUGEPAGE);
  reserved.push_back({pages, bytes});
  return pages;
}

void reserve_memory() {
  shared = (char*)reserve(kMaxBlocks << kRankShift), stacks = (char*)reserve(kMaxThreads * kStack);
  bytes_shadow = (Byte*)reserve(kMaxBlocks * kWindow * sizeof(Byte));
  pieces_shadow = (Piece*)reserve(kMaxBlocks * kWindow / 16 * sizeof(Piece));
  reads = (Touch*)reserve(kMaxThreads / 32 * kWindow * sizeof(Touch));
}

void free_memory() {
  for (auto [pages, bytes] : std::exchange(reserved, {})) munmap(pages, bytes);
}

void reset_memory(Block& block) {
  block.memory = shared + (block.rank << kRankShift);
  poison({block.memory, block.memory + dynamic_bytes});
}

char* dynamic_shared() { return self->block->memory; }

char* static_shared(int line, size_t bytes) {
  auto& statics = self->block->statics;
  if (!statics.contains(line)) {
    char* begin = self->block->memory + kStaticStart;
    for (auto& [_, span] : statics) begin = std::max(begin, shared + ((span.end - shared + 2047) & ~1023));
    poison(statics[line] = {begin, begin + bytes});
  }
  return (char*)statics[line].begin;
}

void check_aligned(const void* pointer, size_t bytes) {
  if (uintptr_t(pointer) % bytes)
    fail(text("misaligned: %zu-byte access at an address that is %zu over", bytes, uintptr_t(pointer) % bytes));
}

void check_global(const char* pointer, size_t bytes, bool write) {
  if (std::ranges::any_of(tensors, [&](Span span) { return span.holds(pointer, bytes); })) return;
  auto distance = [&](Span span) { return std::min(std::abs(pointer - span.begin), std::abs(pointer - span.end)); };
  auto nearest = std::ranges::min_element(tensors, {}, distance);
  fail(text("out of bounds: global %s at byte %td of tensor %td, which spans %td", write ? "write" : "read",
            pointer - nearest->begin, nearest - tensors.begin(), nearest->end - nearest->begin));
}

void check_shared(const char* pointer, size_t bytes, bool write) {
  const char* verb = write ? "write" : "read";
  uint32_t start = pointer - shared, lane = self->index % 32, bit = 1u << self->index / 32;
  check_bounds(start, bytes, verb);
  if (start >> kRankShift != self->block->rank) fail(text("unsupported: %s of another block's shared memory", verb));
  for (uint32_t address = start & ~15; address < start + bytes; address += 16) {
    Piece& piece = pieces_shadow[slot_of(address) / 16];
    check_piece(piece, std::max(address, start), write, self->clock, verb);
    piece.generic = true;
  }
  Byte* byte = bytes_shadow + slot_of(start);
  Touch* read = &read_by(self->warp, start);
  for (size_t i = 0; i < bytes; ++i) {
    check_byte(byte[i], start + i, write, verb);
    if (write) {
      byte[i] = {{now, lane}, 0, uint16_t(self->id)};
    } else {
      read[i] = {now, byte[i].readers & bit && !happened_before(read[i], self->warp) ? kSeveral : lane};
      byte[i].readers |= bit;
    }
  }
}

void mark_mbarrier(uint32_t address, bool live) {
  check_aligned(shared + address, 8), check_bounds(address, 8, "mbarrier");
  Byte* byte = bytes_shadow + slot_of(address);
  if (!byte->mbarrier) check_shared(shared + address, 8, true);
  for (int i = 0; i < 8; ++i) byte[i].mbarrier = live;
}

const char* async_read(uint32_t address, Event event, const Clock& clock, const char* verb) {
  check_bounds(address, 16, verb);
  Piece& piece = pieces_shadow[slot_of(address) / 16];
  check_piece(piece, address, false, clock, verb);
  for (int i = 0; piece.generic && i < 16; ++i) {
    Byte& byte = bytes_shadow[slot_of(address) + i];
    if (byte.mbarrier || byte.in_flight) check_settled(byte, address + i, verb);
    int warp = byte.writer / 32;
    if (!byte.write.time || byte.write.time < clock[warps + warp]) continue;
    if (byte.write.time >= clock[warp] && warp != self->warp) fail_unordered(byte, address + i, verb);
    fail(text("missing fence.proxy.async: %s of shared byte %u, written by thread %d", verb, offset_of(address) + i,
              threads[byte.writer].index));
  }
  Event* slot = std::ranges::find(piece.reads, event.agent, &Event::agent);
  if (slot == std::end(piece.reads)) slot = std::ranges::find_if(piece.reads, [&](Event e) { return e.before(clock); });
  if (slot == std::end(piece.reads)) fail("unsupported: more than six asynchronous readers of one place");
  *slot = event;
  return shared + address;
}

char* async_write(uint32_t address, Event event) {
  check_bounds(address, 16, "TMA write");
  Piece& piece = pieces_shadow[slot_of(address) / 16];
  check_piece(piece, address, true, self->clock, "TMA write");
  for (int i = 0; piece.generic && i < 16; ++i)
    check_byte(std::exchange(bytes_shadow[slot_of(address) + i], {}), address + i, true, "TMA write");
  piece = {event};
  return shared + address;
}

void check_atomic(void* pointer, size_t bytes) {
  check_aligned(pointer, bytes);
  if (size_t((char*)pointer - shared) < kMaxBlocks << kRankShift) fail("unsupported: an atomic in shared memory");
  check_global((char*)pointer, bytes, true);
}

Words load(const char* from, int bytes) {
  Words value{};
  check_aligned(from, bytes), check(from, bytes, false);
  memcpy(&value, from, bytes);
  return value;
}

void store(char* to, int bytes, Words value) {
  check_aligned(to, bytes), check(to, bytes, true);
  memcpy(to, &value, bytes);
}

// The target counts as written from the issue until the wait that covers it, which is when the data lands.
void cp_async(char* to, const char* from, int bytes, int source_bytes) {
  Copy copy{to, bytes, {}};
  if (source_bytes < 0 || source_bytes > bytes)
    fail(text("out of bounds: cp.async of %d source bytes into %d", source_bytes, bytes));
  if (source_bytes)
    check_aligned(from, bytes), check_global(from, source_bytes, false), memcpy(&copy.data, from, source_bytes);
  check_aligned(to, bytes), check_shared(to, bytes, true);
  for (int i = 0; i < bytes; ++i) bytes_shadow[slot_of(to - shared) + i].in_flight = true;
  self->uncommitted.push_back(copy);
}

void commit_group() { self->groups.push_back(std::exchange(self->uncommitted, {})); }

void wait_group(size_t pending) {
  for (auto& groups = self->groups; groups.size() > pending; groups.pop_front()) land(groups.front(), self->index % 32);
}

// For an mbarrier to announce: until then not even this thread may read them.
void land_copies() {
  for (auto& group : self->groups) land(group, kSeveral);
  land(self->uncommitted, kSeveral);
}

extern "C" {
#define HOOKS(n)                                                 \
  void __asan_load##n##_noabort(void* p) { check(p, n, false); } \
  void __asan_store##n##_noabort(void* p) { check(p, n, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __asan_loadN_noabort(void* p, size_t n) { check(p, n, false); }
void __asan_storeN_noabort(void* p, size_t n) { check(p, n, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init() {}
void __asan_after_dynamic_init() {}

#define UNDEFINED(name, what)    \
  void __ubsan_handle_##name() { \
    if (self) fail(what);        \
  }
UNDEFINED(type_mismatch_v1, "misaligned: a load or store")
UNDEFINED(out_of_bounds, "out of bounds: an index into a register array")
UNDEFINED(add_overflow, "overflow: signed addition")
UNDEFINED(sub_overflow, "overflow: signed subtraction")
UNDEFINED(mul_overflow, "overflow: signed multiplication")
UNDEFINED(negate_overflow, "overflow: signed negation")
UNDEFINED(divrem_overflow, "overflow: integer division")
}
}  // namespace emu
