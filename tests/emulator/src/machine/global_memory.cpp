#include "machine/global_memory.h"

#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "error.h"

namespace emulator {
namespace {

// Before each allocation, so that an overrun lands in no neighbour. It leaves exactly the alignment that CUDA promises.
constexpr uint64_t kGap = (1 << 20) + 256;
constexpr size_t kFreedKept = 1024;

}  // namespace

LazyPages::LazyPages(uint64_t bytes) : bytes_(bytes) {
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) fail(OUT_OF_MEMORY, "the host cannot map ", bytes, " bytes");
  madvise(mapped, bytes, MADV_NOHUGEPAGE);
  data_ = static_cast<uint8_t*>(mapped);
}

LazyPages::~LazyPages() { munmap(data_, bytes_); }
void LazyPages::discard() { madvise(data_, bytes_, MADV_DONTNEED); }

bool Allocation::is_initialised(uint64_t address, uint64_t count) const {
  return !initialised || !std::memchr(initialised + (address - base), 0, count);
}

void Allocation::initialise(uint64_t address, uint64_t count) const {
  if (initialised) std::memset(initialised + (address - base), 1, count);
}

std::shared_ptr<Allocation> GlobalMemory::reserve(uint64_t bytes, int device, uint64_t context) {
  auto pages = std::make_unique<LazyPages>(kGap + 2 * bytes);
  uint8_t* data = pages->data() + kGap;
  return std::make_shared<Allocation>(
      Allocation{reinterpret_cast<uint64_t>(data), bytes, device, context, false, data + bytes, std::move(pages)});
}

void GlobalMemory::commit(const std::shared_ptr<Allocation>& allocation) {
  std::erase(freed_, allocation);
  allocation->live = true;
  allocations_[allocation->base] = allocation;
}

void GlobalMemory::release(uint64_t base) {
  const auto found = allocations_.find(base);
  if (found == allocations_.end() || !found->second->live) fail(INVALID_VALUE, hex(base), " is not an allocation");
  Allocation& allocation = *found->second;
  if (!allocation.pages) {
    allocations_.erase(found);
    return;
  }
  allocation.live = false;
  allocation.pages->discard();
  freed_.push_back(found->second);
  if (freed_.size() > kFreedKept) {
    allocations_.erase(freed_.front()->base);
    freed_.pop_front();
  }
}

void GlobalMemory::release_context(uint64_t context) {
  std::vector<uint64_t> owned;
  for (const auto& [base, allocation] : allocations_) {
    if (allocation->live && allocation->context == context) owned.push_back(base);
  }
  for (uint64_t base : owned) release(base);
}

Allocation* GlobalMemory::nearest(uint64_t address) const {
  const auto after = allocations_.upper_bound(address);
  return after == allocations_.begin() ? nullptr : std::prev(after)->second.get();
}

Allocation* GlobalMemory::find_live(uint64_t address, uint64_t bytes) const {
  Allocation* allocation = nearest(address);
  return allocation && allocation->live && allocation->holds(address, bytes) ? allocation : nullptr;
}

uint64_t GlobalMemory::bytes_in_use(int device) const {
  uint64_t total = 0;
  for (const auto& [base, allocation] : allocations_) {
    if (allocation->live && allocation->device == device) total += allocation->bytes;
  }
  return total;
}

GlobalMemory& global_memory() {
  static auto* memory = new GlobalMemory;  // never destroyed: finalisers may still call the driver at exit
  return *memory;
}

}  // namespace emulator
