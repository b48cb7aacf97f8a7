// Allocation, copies and fills.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "driver/api.h"
#include "driver/devices.h"
#include "driver/streams.h"
#include "machine/global_memory.h"

namespace emulator {
namespace {

struct Pool {
  int device;
};

struct PoolProperties {
  int allocation_type, handle_types, location_type, device;
};

uint64_t free_bytes(int device) {
  return card(device).memory_bytes() - std::min(card(device).memory_bytes(), global_memory().bytes_in_use(device));
}

std::shared_ptr<Allocation> reserve(uint64_t bytes, int device, uint64_t context) {
  if (bytes > free_bytes(device)) fail(OUT_OF_MEMORY, bytes, " bytes do not fit in the ", free_bytes(device), " free");
  return GlobalMemory::reserve(bytes, device, context);
}

const Allocation& allocation_holding(uint64_t address, uint64_t bytes) {
  const Allocation* allocation = global_memory().find_live(address, bytes);
  if (!allocation) fail(INVALID_VALUE, "no live allocation holds the ", bytes, " bytes at ", hex(address));
  return *allocation;
}

void get_info(size_t* available, size_t* total) {
  *available = free_bytes(current_context().device);
  *total = card(current_context().device).memory_bytes();
}

void allocate(uint64_t* address, size_t bytes) {
  const Context& context = current_context();
  forbid_during_capture("cuMemAlloc");
  if (!bytes) fail(INVALID_VALUE, "an allocation of no bytes");
  const auto allocation = reserve(bytes, context.device, context.id);
  global_memory().commit(allocation);
  *address = allocation->base;
}

void release(uint64_t address) {
  if (!address) return;
  if (!allocation_holding(address, 1).pages) fail(INVALID_VALUE, hex(address), " is registered host memory");
  global_memory().release(address);
}

void free_now(uint64_t address) {
  current_context();
  forbid_during_capture("cuMemFree");
  release(address);
}

void allocate_in_order(uint64_t* address, size_t bytes, int device, Stream* stream) {
  *address = 0;
  if (!bytes) return;
  const auto allocation = reserve(bytes, device, 0);
  submit(stream, [=] { global_memory().commit(allocation); });
  *address = allocation->base;
}

void allocate_async(uint64_t* address, size_t bytes, Stream* stream) {
  allocate_in_order(address, bytes, context_of(stream).device, stream);
}

void allocate_from_pool(uint64_t* address, size_t bytes, Pool* pool, Stream* stream) {
  allocate_in_order(address, bytes, Handles<Pool>::get(pool)->device, stream);
}

void free_async(uint64_t address, Stream* stream) {
  submit(stream, [=] { release(address); });
}

void create_pool(Pool** pool, const PoolProperties* properties) {
  constexpr int kPinned = 1, kOnDevice = 1;
  if (properties->allocation_type != kPinned || properties->location_type != kOnDevice) {
    fail(INVALID_VALUE, "a pool must be of pinned memory on a device");
  }
  card(properties->device);
  *pool = Handles<Pool>::add({properties->device});
}

// A pool's attributes tune the reuse of memory, and the emulator reuses none.
void set_pool_attribute(Pool* pool, int, void*) { Handles<Pool>::get(pool); }

void register_host(uint64_t address, size_t bytes, unsigned) {
  const Context& context = current_context();
  if (!address || !bytes) fail(INVALID_VALUE, "nothing to register");
  const Allocation* last = global_memory().nearest(address + bytes - 1);
  if (last && last->base + last->bytes > address) fail(HOST_MEMORY_ALREADY_REGISTERED, "it overlaps ", hex(last->base));
  global_memory().commit(std::make_shared<Allocation>(Allocation{address, bytes, Allocation::kHost, context.id}));
}

void unregister_host(uint64_t address) {
  current_context();
  const Allocation* allocation = global_memory().find_live(address);
  if (!allocation || allocation->pages) fail(HOST_MEMORY_NOT_REGISTERED, hex(address), " is not registered");
  global_memory().release(address);
}

void allocate_host(uint64_t* address, size_t bytes, unsigned flags) {
  forbid_during_capture("cuMemHostAlloc");
  *address = reinterpret_cast<uint64_t>(std::malloc(bytes));
  register_host(*address, bytes, flags);
}

void free_host(uint64_t address) {
  unregister_host(address);
  std::free(host_pointer(address));
}

void get_device_pointer(uint64_t* pointer, uint64_t address, unsigned) {
  current_context();
  allocation_holding(address, 1);
  *pointer = address;
}

void get_pointer_attribute(void* value, int attribute, uint64_t address) {
  enum { kContext = 1, kMemoryType, kDevicePointer, kIsManaged = 8, kDeviceOrdinal, kRangeStart = 11, kRangeSize };
  enum { kHostMemory = 1, kDeviceMemory };
  const Allocation& allocation = allocation_holding(address, 1);
  const bool on_host = allocation.device == Allocation::kHost;
  Context* context = find_context(allocation.context);
  const auto answer = [&](auto result) { std::memcpy(value, &result, sizeof result); };
  switch (attribute) {
    case kContext:
      return answer(context);
    case kMemoryType:
      return answer(on_host ? kHostMemory : kDeviceMemory);
    case kDevicePointer:
      return answer(address);
    case kIsManaged:
      return answer(false);
    case kDeviceOrdinal:
      return answer(on_host ? context->device : allocation.device);
    case kRangeStart:
      return answer(allocation.base);
    case kRangeSize:
      return answer(allocation.bytes);
  }
  fail(NOT_SUPPORTED, "the emulator lacks pointer attribute ", attribute);
}

void to_device(uint64_t target, const void* source, size_t bytes) {
  allocation_holding(target, bytes).initialise(target, bytes);
  std::memmove(host_pointer(target), source, bytes);
}

// What was never written arrives as NaNs or -1, and not as zeros that might pass for a result.
void to_host(uint8_t* target, uint64_t source, size_t bytes) {
  const Allocation& from = allocation_holding(source, bytes);
  std::memmove(target, host_pointer(source), bytes);
  if (from.is_initialised(source, bytes)) return;
  for (size_t index = 0; index < bytes; ++index) target[index] |= from.initialised[source - from.base + index] - 1;
}

void within_device(uint64_t target, uint64_t source, size_t bytes) {
  const Allocation &to = allocation_holding(target, bytes), &from = allocation_holding(source, bytes);
  to_host(host_pointer(target), source, bytes);
  if (!to.initialised || !from.initialised) return to.initialise(target, bytes);
  std::memmove(to.initialised + (target - to.base), from.initialised + (source - from.base), bytes);
}

template <class T>
void fill(uint64_t target, T value, size_t count) {
  if (target % sizeof(T)) fail(INVALID_VALUE, hex(target), " is misaligned for the fill");
  allocation_holding(target, count * sizeof(T)).initialise(target, count * sizeof(T));
  std::fill_n(reinterpret_cast<T*>(target), count, value);
}

// The synchronous and asynchronous entry points of a copy or fill.
template <auto kTransfer>
struct Transfer;

template <class Target, class Source, void (*kTransfer)(Target, Source, size_t)>
struct Transfer<kTransfer> {
  static void in_order(Target target, Source source, size_t count, Stream* stream) {
    constexpr bool kFromHost = std::is_pointer_v<Source>, kToHost = std::is_pointer_v<Target>;
    constexpr NodeKind kKind{sizeof(Source) == 8 ? NodeKind::kCopy : NodeKind::kKernel, kFromHost, kToHost};
    submit(stream, [=] { count ? kTransfer(target, source, count) : void(); }, kKind);
  }

  static void now(Target target, Source source, size_t count) {
    submit(nullptr, [] { forbid_during_capture("a synchronous copy or fill"); });
    in_order(target, source, count, nullptr);
  }
};

}  // namespace

EntryPoints memory_entry_points() {
  return {{"cuMemGetInfo", entry<get_info>()},
          {"cuMemAlloc", entry<allocate>()},
          {"cuMemFree", entry<free_now>()},
          {"cuMemAllocAsync", entry<allocate_async>()},
          {"cuMemAllocFromPoolAsync", entry<allocate_from_pool>()},
          {"cuMemFreeAsync", entry<free_async>()},
          {"cuMemPoolCreate", entry<create_pool>()},
          {"cuMemPoolSetAttribute", entry<set_pool_attribute>()},
          {"cuMemPoolDestroy", entry<Handles<Pool>::remove>()},
          {"cuMemHostAlloc", entry<allocate_host>()},
          {"cuMemFreeHost", entry<free_host>()},
          {"cuMemHostRegister", entry<register_host>()},
          {"cuMemHostUnregister", entry<unregister_host>()},
          {"cuMemHostGetDevicePointer", entry<get_device_pointer>()},
          {"cuPointerGetAttribute", entry<get_pointer_attribute>()},
          {"cuMemcpyHtoD", entry<Transfer<to_device>::now>()},
          {"cuMemcpyHtoDAsync", entry<Transfer<to_device>::in_order>()},
          {"cuMemcpyDtoH", entry<Transfer<to_host>::now>()},
          {"cuMemcpyDtoHAsync", entry<Transfer<to_host>::in_order>()},
          {"cuMemcpyDtoD", entry<Transfer<within_device>::now>()},
          {"cuMemcpyDtoDAsync", entry<Transfer<within_device>::in_order>()},
          {"cuMemsetD8", entry<Transfer<fill<uint8_t>>::now>()},
          {"cuMemsetD8Async", entry<Transfer<fill<uint8_t>>::in_order>()},
          {"cuMemsetD16", entry<Transfer<fill<uint16_t>>::now>()},
          {"cuMemsetD16Async", entry<Transfer<fill<uint16_t>>::in_order>()},
          {"cuMemsetD32", entry<Transfer<fill<uint32_t>>::now>()},
          {"cuMemsetD32Async", entry<Transfer<fill<uint32_t>>::in_order>()}};
}

}  // namespace emulator
