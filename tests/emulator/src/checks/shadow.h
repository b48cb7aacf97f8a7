// A cell of bookkeeping for every byte, at a cost that follows the accesses: pages appear when they are touched, and
// a 16-byte line has one cell until a narrower access splits it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <unordered_map>

namespace emulator {

constexpr uint32_t kShadowLine = 16;

template <class Cell>
class Shadow {
 public:
  // The cells of exactly these bytes, which must lie in one line.
  std::span<Cell> cells(uint64_t address, uint32_t bytes) {
    Line& line = line_at(address);
    const uint32_t offset = address % kShadowLine;
    if (const int shift = std::countr_zero(offset | bytes); shift < line.shift) line.split(shift);
    return {line.cells() + (offset >> line.shift), bytes >> line.shift};
  }

  void clear() {
    for (auto& [number, page] : pages_) page = {};
  }

 private:
  struct Line {
    Cell whole{};
    std::unique_ptr<Cell[]> parts;
    int shift = std::countr_zero(kShadowLine);  // a cell stands for 1 << shift bytes

    Cell* cells() { return parts ? parts.get() : &whole; }

    [[gnu::noinline]] void split(int finer) {
      auto made = std::make_unique<Cell[]>(kShadowLine >> finer);
      for (uint32_t index = 0; index < kShadowLine >> finer; ++index) made[index] = cells()[index >> (shift - finer)];
      parts = std::move(made);
      shift = finer;
    }
  };
  static constexpr uint64_t kPageLines = 64;
  using Page = std::array<Line, kPageLines>;

  Line& line_at(uint64_t address) {
    const uint64_t line = address / kShadowLine, number = line / kPageLines;
    auto& [recent_number, page] = recent_[number % recent_.size()];
    if (!page || recent_number != number) recent_number = number, page = &pages_[number];
    return (*page)[line % kPageLines];
  }

  std::unordered_map<uint64_t, Page> pages_;
  std::array<std::pair<uint64_t, Page*>, 256> recent_{};
};

}  // namespace emulator
