// What the parts of the emulated machine share. It runs one cluster at a time, each thread a fiber.
//
// Asynchronous work is done at once, and judged by vector clocks: whatever touches its operands must be ordered after
// the wait that covers it, by some chain of barriers. So a fault shows however the warps happen to be interleaved.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "runtime.h"

extern "C" [[gnu::visibility("hidden")]] char __ehdr_start[], _end[];  // this library's own image: threadIdx, constants

namespace emu {
constexpr int kMaxBlocks = 8, kMaxThreads = 4096;  // of a cluster
constexpr int kRankShift = 24;                     // a shared address holds its block's rank from this bit on
constexpr size_t kStack = 256 << 10, kWindow = 1 << 20;

struct Span {
  const char *begin, *end;
  bool holds(const char* pointer, size_t bytes) const { return begin <= pointer && pointer + bytes <= end; }
};

// Its owner is ordered after all that agent i did before clock[i]. The agents are the cluster's warps, then the same
// warps as the async proxy sees them, then mbarriers and queues of wgmma or of bulk stores as they come into use.
struct Clock {
  std::vector<uint32_t> times;
  uint32_t operator[](size_t agent) const { return agent < times.size() ? times[agent] : 0; }
  void set(size_t agent, uint32_t time) {
    if (agent >= times.size()) times.resize(agent + 1);
    times[agent] = time;
  }
  void join(const Clock& other) {
    if (times.size() < other.times.size()) times.resize(other.times.size());
    for (size_t i = 0; i < other.times.size(); ++i) times[i] = std::max(times[i], other.times[i]);
  }
};
struct Event {
  uint32_t agent, time;  // time 0: there was none
  bool before(const Clock& clock) const { return !time || time < clock[agent]; }
};

// Asynchronous operations that end in order, and are waited for in groups.
struct Queue {
  Event latest;
  std::deque<uint32_t> groups;  // when each one's last operation was issued
  void commit() { groups.push_back(latest.time); }
  void wait(size_t pending, Clock& clock) {
    for (; groups.size() > pending; groups.pop_front())
      if (groups.front()) clock.set(latest.agent, std::max(clock[latest.agent], groups.front() + 1));
  }
};

struct Barrier {
  uint32_t phase;
  int arrived, expected, site;
  Clock gathering, completed;
};
struct Mbarrier : Barrier {
  int bytes;  // expected, less those that have landed
  uint32_t agent;
  Event initialized, loaded;
  int initializer;
};
struct Block {
  dim3 index;
  int rank, running;
  char* memory;
  std::map<int, Span> statics;
  Barrier barriers[16];
  std::map<uint32_t, Mbarrier> mbarriers;
  std::map<uint32_t, uint32_t> visits;  // when each warp of another block last arrived on an mbarrier here
  uint32_t spare_registers;
};

struct Copy {
  char* to;
  int bytes;
  Words data;
};
struct Thread {
  enum { fresh, started, done } state;
  const uint32_t* watched;  // it sleeps while (*watched & mask) == value
  uint32_t mask, value;
  void* resume[5];
  Block* block;
  int id, index, warp;  // in the cluster, in the block, in the cluster
  dim3 place;
  Clock clock;
  uint32_t site;  // of the collective that it waits at, or 0
  Words in[3], out;
  const Product* product;
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> groups;
  Queue products, stores;
  uint32_t fenced;  // when it last ran wgmma.fence
  uint32_t cluster_phase;
  int registers;
};

// ---- scheduler.cc
extern std::vector<Thread> threads;
extern std::vector<Block> blocks;
extern Thread* self;  // null on the host
extern Barrier cluster_barrier;
extern uint32_t now;
extern int warps;
extern bool deadlocked;
extern char* stacks;
[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);
[[noreturn]] void fail(const std::string& message);
int refuse(const std::string& message);  // a host call's error
uint32_t tick();
uint32_t new_agent(const std::string& name);
const std::string& agent_name(uint32_t agent);
void yield();

void sleep_while(const uint32_t& watched, uint32_t mask, uint32_t value, auto describe) {
  if ((watched & mask) != value) return;
  self->watched = &watched, self->mask = mask, self->value = value;
  yield();
  if (deadlocked) fail(describe());
  self->watched = nullptr;
}

// Waits for the whole warp or warpgroup. The last thread to arrive then does the work of all.
template <int Size = 32> Words collective(const char* name, auto work) {
  if (self->index / Size * Size + Size > threads.size() / blocks.size())
    fail(text("divergence: %s in an incomplete warpgroup", name));
  Thread* first = self - self->index % Size;
  uint32_t site = self->site = uintptr_t(name) | 1u << 31;
  if (first[Size - 1].site == site && std::all_of(first, first + Size, [&](Thread& t) { return t.site == site; })) {
    work(first);
    for (int i = 0; i < Size; ++i) first[i].site = 0;
    yield();  // so that lanes always go on in order
  }
  sleep_while(self->site, ~0u, site, [&] { return text("%s, for the rest of its %d threads", name, Size); });
  return self->out;
}

// ---- barriers.cc
void release(Clock& into);
void leave_barriers();
void complete_bytes(uint32_t mbarrier, uint32_t bytes);
Event begin_load(uint32_t mbarrier);
void check_exit(Block& block);

// ---- memory.cc
extern std::vector<Span> tensors;
extern size_t dynamic_bytes;
// Zeroed pages, of which only those touched cost anything.
void* reserve(size_t bytes);
void reserve_memory();
void free_memory();
void reset_memory(Block& block);
void check_aligned(const void* pointer, size_t bytes);
void check_global(const char* pointer, size_t bytes, bool write);
void check_shared(const char* pointer, size_t bytes, bool write);
void mark_mbarrier(uint32_t address, bool live);
void land_copies();
// Sixteen bytes through the async proxy, issued by whoever has `clock`.
const char* async_read(uint32_t address, Event event, const Clock& clock, const char* reader);
char* async_write(uint32_t address, Event event);

// ---- wgmma.cc
void reserve_registers();
void reset_registers();
void check_register(const char* pointer, size_t bytes, bool write);

// ---- numbers.cc
int bytes_of(Format format);
float element(Format format, uint32_t word, int index);

inline uint32_t offset_of(uint32_t address) { return address & ((1 << kRankShift) - 1); }
// Swizzling permutes the 16-byte pieces of `span` bytes by the number of their 128-byte line. A span of 16 is none.
inline uint32_t swizzled(uint32_t address, uint32_t span) { return address ^ (address >> 3 & (span - 16)); }
}  // namespace emu
