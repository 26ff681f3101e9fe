// Everything that threads wait for each other at: barriers of warps, blocks and clusters, mbarriers, and registers.
#include "machine.h"

namespace emu {
namespace {
constexpr int kMaxCount = (1 << 20) - 1;  // of an mbarrier's arrivals, and of its bytes
int resident_blocks = 1;

void advance(Barrier& barrier) {
  barrier.completed = barrier.gathering;
  barrier.arrived = 0, ++barrier.phase;
}

void advance_if_full(Barrier& barrier, int running) {
  if (barrier.arrived && barrier.arrived >= (barrier.expected ?: running)) advance(barrier), barrier.gathering = {};
}

int running_in_cluster() {
  int count = 0;
  for (Block& block : blocks) count += block.running;
  return count;
}

Barrier& join_barrier(int number, int expected) {
  if (number < 0 || number > 15 || expected % 32) fail(text("bad barrier: number %d for %d threads", number, expected));
  Barrier& barrier = self->block->barriers[number];
  if (barrier.arrived && barrier.expected != expected)
    fail(text("bad barrier: barrier %d is for both %d and %d threads", number, barrier.expected, expected));
  barrier.expected = expected;
  return barrier;
}

Mbarrier& mbarrier_at(uint32_t address) {
  if (address >> kRankShift >= blocks.size()) fail(text("out of bounds: an mbarrier at address %#x", address));
  auto& all = blocks[address >> kRankShift].mbarriers;
  auto found = all.find(offset_of(address));
  if (found == all.end())
    fail(text("missing barrier: no mbarrier is initialized at byte %u of rank %u", offset_of(address),
              address >> kRankShift));
  Mbarrier& barrier = found->second;
  if (barrier.initializer != self->id && !barrier.initialized.before(self->clock))
    fail(text("missing barrier: the mbarrier at byte %u may not be initialized yet", offset_of(address)));
  return barrier;
}

void settle(Mbarrier& barrier) {
  if (std::abs(barrier.bytes) > kMaxCount) fail(text("overflow: an mbarrier expects %d bytes", barrier.bytes));
  if (barrier.arrived < barrier.expected || barrier.bytes) return;
  barrier.gathering.set(barrier.agent, tick());
  advance(barrier);
}
}  // namespace

void release(Clock& into) {
  into.join(self->clock);
  into.set(self->warp, tick());
}

void leave_barriers() {
  --self->block->running;
  for (Barrier& barrier : self->block->barriers) advance_if_full(barrier, self->block->running);
  advance_if_full(cluster_barrier, running_in_cluster());
}

// The only warp-wide step that orders memory: PTX promises no such thing for shuffles, ldmatrix or mma.
void sync_warp() {
  collective("__syncwarp", [](Thread* warp) {
    for (int i = 1; i < 32; ++i) warp->clock.join(warp[i].clock);
    warp->clock.set(warp->warp, tick());
    for (int i = 1; i < 32; ++i) warp[i].clock = warp->clock;
  });
}

void sync_block(int line, int number, int expected) {
  Barrier& barrier = join_barrier(number, expected);
  if (!expected && barrier.arrived && barrier.site != line)
    fail(text("divergence: barriers on lines %d and %d meet", barrier.site, line));
  uint32_t phase = barrier.phase;
  barrier.site = line, ++barrier.arrived;
  release(barrier.gathering), advance_if_full(barrier, self->block->running);
  if (barrier.phase != phase) yield();  // so that lanes always go on in order
  sleep_while(barrier.phase, ~0u, phase, [&] {
    int wanted = expected ?: self->block->running;
    return text("barrier %d, which %d of %d threads reached", number, barrier.arrived, wanted);
  });
  self->clock.join(barrier.completed);
}

void arrive_block(int number, int expected) {
  collective("bar.arrive", [=](Thread* warp) {
    Barrier& barrier = join_barrier(number, expected);
    for (int i = 0; i < 32; ++i) barrier.gathering.join(warp[i].clock);
    barrier.arrived += 32;
    release(barrier.gathering), advance_if_full(barrier, self->block->running);
  });
}

void arrive_cluster() {
  if (self->cluster_phase) fail("bad barrier: barrier.cluster.arrive twice without a wait");
  self->cluster_phase = cluster_barrier.phase + 1, ++cluster_barrier.arrived;
  release(cluster_barrier.gathering), advance_if_full(cluster_barrier, running_in_cluster());
}

void wait_cluster() {
  if (!self->cluster_phase) fail("bad barrier: barrier.cluster.wait without an arrival");
  sleep_while(cluster_barrier.phase, ~0u, std::exchange(self->cluster_phase, 0) - 1, [] {
    return text("the cluster's barrier, which %d of %d threads reached", cluster_barrier.arrived, running_in_cluster());
  });
  self->clock.join(cluster_barrier.completed);
}

uint32_t map_to_rank(uint32_t address, uint32_t rank) {
  if (rank >= blocks.size()) fail(text("out of bounds: rank %u in a cluster of %zu", rank, blocks.size()));
  return rank << kRankShift | offset_of(address);
}

uint32_t own_address(uint32_t address) {
  if (address >> kRankShift != self->block->rank) fail("out of bounds: another block's address in shared::cta");
  return address;
}

void mbarrier_init(uint32_t address, int count) {
  if (count < 1 || count > kMaxCount) fail(text("bad barrier: an mbarrier for %d arrivals", count));
  mark_mbarrier(address, true);
  Mbarrier& barrier = self->block->mbarriers[offset_of(address)] = {};
  barrier.expected = count, barrier.initialized = {uint32_t(self->warp), now}, barrier.initializer = self->id;
  barrier.agent = new_agent(text("the mbarrier at byte %u", offset_of(address)));
}

void mbarrier_invalidate(uint32_t address) {
  mbarrier_at(address), mark_mbarrier(address, false);
  self->block->mbarriers.erase(offset_of(address));
}

void mbarrier_arrive(uint32_t address, int count, int bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  if (Block& owner = blocks[address >> kRankShift]; &owner != self->block && count) owner.visits[self->warp] = now;
  barrier.bytes += bytes, barrier.arrived += count;
  if (barrier.arrived > barrier.expected)
    fail(text("bad barrier: %d arrivals in one phase of %s, which takes %d and lacks %d bytes", barrier.arrived,
              agent_name(barrier.agent).c_str(), barrier.expected, barrier.bytes));
  if (count) release(barrier.gathering);
  settle(barrier);
}

void mbarrier_arrive_after_copies(uint32_t address, bool counts) {
  land_copies();
  release(mbarrier_at(address).gathering);
  mbarrier_arrive(address, counts, 0);
}

void mbarrier_wait(uint32_t address, uint32_t parity) {
  Mbarrier& barrier = mbarrier_at(address);
  if (parity > 1) fail(text("bad barrier: a wait for parity %u", parity));
  sleep_while(barrier.phase, 1, parity, [&] {
    return text("%s, whose phase %u has %d of %d arrivals and lacks %d bytes", agent_name(barrier.agent).c_str(),
                barrier.phase, barrier.arrived, barrier.expected, barrier.bytes);
  });
  self->clock.join(barrier.completed);
}

Event begin_load(uint32_t address) {
  Mbarrier& barrier = mbarrier_at(address);
  return barrier.loaded = {barrier.agent, now};
}

void complete_bytes(uint32_t address, uint32_t bytes) { mbarrier_arrive(address, 0, -int(bytes)); }

// A block's shared memory goes to another block when it ends, so nothing may be on its way there.
void check_exit(Block& block) {
  if (block.mbarriers.empty()) return;
  Clock all;
  for (Thread& thread : threads)
    if (thread.block == &block) all.join(thread.clock);
  for (auto& [offset, barrier] : block.mbarriers)
    if (!barrier.loaded.before(all))
      fail(text("missing wait: block %u ends while a TMA load onto the mbarrier at byte %u is in flight", block.index.x,
                offset));
  for (auto [warp, time] : block.visits)
    if (!Event{warp, time}.before(all))
      fail(text("missing barrier: block %u may end before warp %d of rank %d arrives on its mbarrier", block.index.x,
                threads[32 * warp].index / 32, threads[32 * warp].block->rank));
}

void fence_proxy() {
  for (int warp = 0; warp < warps; ++warp)
    self->clock.set(warps + warp, warp == self->warp ? tick() : std::max(self->clock[warp], self->clock[warps + warp]));
}

void launch_bounds(int most_threads, int resident) {
  if (self->block->running > most_threads) fail("bad launch: more threads than __launch_bounds__ allows");
  resident_blocks = resident;
}

// A block starts with the most registers that its launch bounds allow, and its warps can only trade those.
void set_registers(int count, bool more) {
  if (count < 24 || count > 256 || count % 8) fail(text("register budget: setmaxnreg to %d", count));
  collective<128>("setmaxnreg", [](Thread*) {});
  int at_launch = std::min<int>(65536 / resident_blocks / (threads.size() / blocks.size()) & ~7, 256);
  int held = self->registers ?: at_launch, wanted = count - held;
  // Where the bounds do not bind, ptxas chooses how many a thread starts with.
  if ((more ? wanted < 0 : wanted > 0) && (self->registers || at_launch < 256))
    fail(text("register budget: setmaxnreg.%s from %d to %d", more ? "inc" : "dec", held, count));
  uint32_t& spare = self->block->spare_registers;
  while (int(spare) < wanted)
    sleep_while(spare, ~0u, spare,
                [&] { return text("setmaxnreg from %d to %d, which is over the register budget", held, count); });
  spare -= wanted, self->registers = count;
}
}  // namespace emu
