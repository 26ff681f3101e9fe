// Launches grids, switches between fibers, and reports faults and deadlocks.
#include <execinfo.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>

#include "machine.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emu {
std::vector<Thread> threads;
std::vector<Block> blocks;
Thread* self;
Barrier cluster_barrier;
uint32_t now;
int warps, multiprocessors;
bool deadlocked;
char* stacks;
dim3 cluster_size;

namespace {
constexpr size_t kStaticShared = 48 << 10;
std::map<void*, size_t> opted_in;
std::vector<std::string> agents;
size_t shared_limit;
void* scheduler[5];
void (*body)(void*);
void* body_closure;
std::string error, trace;

// Not swapcontext: that makes a system call each time.
[[gnu::noinline, noreturn]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void leave_for(void** save, void** to) {
  if (!__builtin_setjmp(save)) jump(to);
}

void thread_main() {
  body(body_closure);
  if (!self->stores.latest.before(self->clock))
    fail("missing wait: a thread ends while its bulk store may still read shared memory");
  if (!self->products.latest.before(self->clock)) fail("missing wait: a thread ends while its wgmma is in flight");
  self->state = Thread::done;
  leave_barriers();
  jump(scheduler);
}

[[gnu::noipa]] void run_thread(Thread& thread) {
  self = &thread, threadIdx = thread.place, blockIdx = thread.block->index;
  if (std::exchange(thread.state, Thread::started) == Thread::started) {
    leave_for(scheduler, thread.resume);
  } else if (!__builtin_setjmp(scheduler)) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks + self->id * kStack, .ss_size = kStack};
    context.uc_link = nullptr;
    makecontext(&context, thread_main, 0);
    setcontext(&context);
  }
  self = nullptr;
}

std::string name_of(const Block& block) { return text("block %u,%u,%u", block.index.x, block.index.y, block.index.z); }

bool runnable(const Thread& thread) {
  return thread.state != Thread::done && !(thread.watched && (*thread.watched & thread.mask) == thread.value);
}

// Wakes each sleeper to have it say where it is, and lists together the warps that say the same.
[[noreturn]] void report_deadlock() {
  std::string report = "deadlock:";
  deadlocked = true;
  for (Block& block : blocks) {
    std::map<std::pair<std::string, std::string>, std::vector<int>> places;
    for (Thread& thread : threads)
      if (thread.block == &block && thread.state != Thread::done) {
        run_thread(thread);
        auto& found = places[{error, trace}];
        if (found.empty() || found.back() != thread.index / 32) found.push_back(thread.index / 32);
      }
    for (auto& [place, found] : places) {
      report += "\nwaiting on " + place.first + " (" + name_of(block) + (found.size() > 1 ? " warps" : " warp");
      for (int warp : found) report += text(" %d", warp);
      report += ") at" + place.second;
    }
  }
  fail(report);
}

dim3 unravel(unsigned i, dim3 size) { return {i % size.x, i / size.x % size.y, i / size.x / size.y}; }
size_t volume(dim3 size) { return size_t(size.x) * size.y * size.z; }

void start_cluster(dim3 corner) {
  int count = volume(blockDim), padded = (count + 31) & ~31;
  reset_registers();
  blocks.assign(volume(cluster_size), {});
  threads.clear(), threads.resize(blocks.size() * padded);
  warps = threads.size() / 32, now = 1, cluster_barrier = {};
  agents.assign(2 * warps, {});
  for (int rank = 0; rank < blocks.size(); ++rank) {
    Block& block = blocks[rank];
    dim3 place = unravel(rank, cluster_size);
    block.index = {corner.x + place.x, corner.y + place.y, corner.z + place.z};
    block.rank = rank, block.running = count;
    reset_memory(block);
    for (int i = 0; i < padded; ++i) {
      Thread& thread = threads[rank * padded + i];
      thread.block = &block, thread.id = rank * padded + i, thread.index = i, thread.warp = thread.id / 32;
      thread.place = unravel(i, blockDim), thread.state = i < count ? Thread::fresh : Thread::done;
    }
  }
}

// Each warp runs as far ahead of the next as it can.
void run_cluster() {
  for (bool any = true; std::exchange(any, false);)
    for (int warp = 0; warp < warps; ++warp)
      for (bool moved = true; std::exchange(moved, false);)
        for (int i = 32 * warp; i < 32 * warp + 32; ++i) {
          if (!runnable(threads[i])) continue;
          run_thread(threads[i]), any = moved = true;
          if (!error.empty())
            fail(error + " (" + name_of(*threads[i].block) + text(" thread %d) at", threads[i].index) + trace);
        }
  if (std::ranges::any_of(blocks, &Block::running)) report_deadlock();
  for (Block& block : blocks) check_exit(block);
}
}  // namespace

std::string text(const char* format, ...) {
  char buffer[512];
  va_list args;
  va_start(args, format);
  vsnprintf(buffer, sizeof buffer, format, args);
  va_end(args);
  return buffer;
}

void fail(const std::string& message) {
  error = message;
  if (!self) throw 0;
  trace.clear();
  void* frames[16];
  for (int i = 0, count = backtrace(frames, 16); i < count; ++i)
    if (char* pc = (char*)frames[i]; __ehdr_start <= pc && pc < _end) trace += text(" 0x%tx", pc - 1 - __ehdr_start);
  jump(scheduler);
}

int refuse(const std::string& message) { return error = message, 1; }
const char* last_error() { return error.c_str(); }
void yield() { leave_for(self->resume, scheduler); }

uint32_t tick() {
  if (++now >> 26) fail("unsupported: a block that synchronizes 2^26 times");
  return now;
}

uint32_t new_agent(const std::string& name) { return agents.push_back(name), agents.size() - 1; }
const std::string& agent_name(uint32_t agent) { return agents[agent]; }
uint32_t cluster_rank() { return self->block->rank; }
uint32_t lane() { return self->index % 32; }
void opt_in(void* kernel, size_t bytes) { opted_in[kernel] = bytes; }

int launch(void* kernel, dim3 grid, dim3 block, dim3 cluster, size_t bytes, void (*call)(void*), void* closure) try {
  error.clear(), deadlocked = false;
  if (volume(block) > 1024 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
    fail("bad launch: block or grid too large");
  if (bytes > std::min(shared_limit, std::max(kStaticShared, opted_in[kernel])))
    fail(text("bad launch: %zu bytes of shared memory", bytes));
  if (!volume(cluster) || grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z)
    fail("bad launch: the grid is not a whole number of clusters");
  if (volume(cluster) > kMaxBlocks || volume(cluster) * ((volume(block) + 31) & ~31) > kMaxThreads)
    fail(text("unsupported: a cluster of more than %d blocks or %d threads", kMaxBlocks, kMaxThreads));
  // Every kernel has its own copy of the machine, and a test run loads hundreds: give the pages back.
  struct Release {
    ~Release() { free_memory(), threads = std::vector<Thread>(), blocks.clear(); }
  } release;
  gridDim = grid, blockDim = block, cluster_size = cluster, dynamic_bytes = bytes, body = call, body_closure = closure;
  reserve_memory(), reserve_registers();
  for (unsigned z = 0; z < grid.z; z += cluster.z)
    for (unsigned y = 0; y < grid.y; y += cluster.y)
      for (unsigned x = 0; x < grid.x; x += cluster.x) start_cluster({x, y, z}), run_cluster();
  return 0;
} catch (int) { return 1; }

extern "C" [[gnu::visibility("default")]] void emu_prepare(const Span* spans, int count, int shared_bytes, int sms) {
  tensors.assign(spans, spans + count), shared_limit = shared_bytes, multiprocessors = sms;
}
}  // namespace emu
