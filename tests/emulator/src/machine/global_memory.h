// Device memory, which is host memory at the same addresses.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>

namespace emulator {

// Address space that costs nothing until it is touched.
class LazyPages {
 public:
  explicit LazyPages(uint64_t bytes);
  LazyPages(const LazyPages&) = delete;
  ~LazyPages();

  uint8_t* data() const { return data_; }
  void discard();

 private:
  uint8_t* data_;
  uint64_t bytes_;
};

struct Allocation {
  static constexpr int kHost = -1;

  uint64_t base, bytes;
  int device;            // kHost for registered memory, which every device reaches
  uint64_t context = 0;  // the id of the context that it dies with; none for a pool's memory
  bool live = false;
  uint8_t* initialised = nullptr;  // a flag for each byte; null where all are
  std::unique_ptr<LazyPages> pages;

  bool holds(uint64_t address, uint64_t count) const { return count <= bytes && address - base <= bytes - count; }
  bool is_initialised(uint64_t address, uint64_t count) const;
  void initialise(uint64_t address, uint64_t count) const;
};

class GlobalMemory {
 public:
  // Addresses alone. A graph reserves them when it is captured, and commits them at every replay.
  static std::shared_ptr<Allocation> reserve(uint64_t bytes, int device, uint64_t context);
  void commit(const std::shared_ptr<Allocation>& allocation);
  void release(uint64_t base);
  void release_context(uint64_t context);

  // The allocation, live or freed, that starts last at or before the address.
  Allocation* nearest(uint64_t address) const;
  Allocation* find_live(uint64_t address, uint64_t bytes = 1) const;
  uint64_t bytes_in_use(int device) const;

 private:
  std::map<uint64_t, std::shared_ptr<Allocation>> allocations_;
  std::deque<std::shared_ptr<Allocation>> freed_;  // kept from reuse for a while, so that stale pointers are caught
};

GlobalMemory& global_memory();

inline uint8_t* host_pointer(uint64_t address) { return reinterpret_cast<uint8_t*>(address); }

}  // namespace emulator
