#include "driver/devices.h"

#include "driver/api.h"

namespace emulator {
namespace {

constexpr Card kCards[] = {
    {90, 132, 228, 227, 2048, 32, 50, 80, 2619, 5120},     // H100
    {80, 108, 164, 163, 2048, 32, 40, 80, 1593, 5120},     // A100
    {86, 84, 100, 99, 1536, 16, 6, 48, 7251, 384},         // A40
    {89, 128, 100, 99, 1536, 24, 72, 24, 10501, 384},      // RTX 4090
    {100, 148, 228, 227, 2048, 32, 126, 180, 3996, 7680},  // B200
    {120, 170, 100, 99, 1536, 24, 96, 32, 14001, 512},     // RTX 5090
    {75, 40, 64, 64, 1024, 16, 4, 16, 5001, 256},          // T4
};
constexpr int kCount = std::size(kCards);

void get_count(int* count) { *count = kCount; }
void get_device(int* device, int ordinal) { card(ordinal), *device = ordinal; }
void get_total_memory(size_t* bytes, int device) { *bytes = card(device).memory_bytes(); }

void get_name(char* name, int capacity, int device) {
  std::snprintf(name, capacity, "PTX emulator sm_%d", card(device).architecture);
}

void get_attribute(int* value, int attribute, int device) {
  const Card& own = card(device);
  const std::map<int, int> attributes{
      {1, 1024},                                              // MAX_THREADS_PER_BLOCK
      {2, 1024},                                              // MAX_BLOCK_DIM_X
      {3, 1024},                                              // MAX_BLOCK_DIM_Y
      {4, 64},                                                // MAX_BLOCK_DIM_Z
      {5, INT32_MAX},                                         // MAX_GRID_DIM_X
      {6, 65535},                                             // MAX_GRID_DIM_Y
      {7, 65535},                                             // MAX_GRID_DIM_Z
      {8, kDefaultSharedLimit},                               // MAX_SHARED_MEMORY_PER_BLOCK
      {10, 32},                                               // WARP_SIZE
      {12, 65536},                                            // MAX_REGISTERS_PER_BLOCK
      {16, own.multiprocessors},                              // MULTIPROCESSOR_COUNT
      {18, 0},                                                // INTEGRATED
      {36, own.memory_mhz * 1000},                            // MEMORY_CLOCK_RATE
      {37, own.bus_bits},                                     // GLOBAL_MEMORY_BUS_WIDTH
      {38, own.l2_mib << 20},                                 // L2_CACHE_SIZE
      {39, own.max_threads},                                  // MAX_THREADS_PER_MULTIPROCESSOR
      {41, 1},                                                // UNIFIED_ADDRESSING
      {75, own.architecture / 10},                            // COMPUTE_CAPABILITY_MAJOR
      {76, own.architecture % 10},                            // COMPUTE_CAPABILITY_MINOR
      {81, own.shared_kib * kKiB},                            // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
      {82, 65536},                                            // MAX_REGISTERS_PER_MULTIPROCESSOR
      {97, own.block_shared_kib * kKiB},                      // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
      {106, own.max_blocks},                                  // MAX_BLOCKS_PER_MULTIPROCESSOR
      {111, (own.shared_kib - own.block_shared_kib) * kKiB},  // RESERVED_SHARED_MEMORY_PER_BLOCK
      {115, 1},                                               // MEMORY_POOLS_SUPPORTED
  };
  if (!attributes.contains(attribute)) fail(NOT_SUPPORTED, "the emulator lacks device attribute ", attribute);
  *value = attributes.at(attribute);
}

}  // namespace

const Card& card(int ordinal) {
  if (ordinal < 0 || ordinal >= kCount) fail(INVALID_DEVICE, "there is no device ", ordinal);
  return kCards[ordinal];
}

EntryPoints device_entry_points() {
  return {{"cuDeviceGet", entry<get_device>()},
          {"cuDeviceGetCount", entry<get_count>()},
          {"cuDeviceGetName", entry<get_name>()},
          {"cuDeviceGetAttribute", entry<get_attribute>()},
          {"cuDeviceTotalMem", entry<get_total_memory>()}};
}

}  // namespace emulator
