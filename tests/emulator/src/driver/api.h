// How a plain function, which throws on failure, becomes an entry point of the driver.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "error.h"

namespace emulator {

struct EntryPoint {
  std::string_view name;
  void* function;
  int since = 0;  // the first CUDA version in which the name has this signature
};
using EntryPoints = std::vector<EntryPoint>;

EntryPoints context_entry_points();
EntryPoints device_entry_points();
EntryPoints memory_entry_points();
EntryPoints module_entry_points();
EntryPoints stream_entry_points();

// Runs `call` under the driver's lock. A failure's message is kept for cuGetErrorString.
Status guarded(const std::function<void()>& call, bool needs_init);

template <auto kFunction, bool kNeedsInit = true>
void* entry() {
  return []<class... Arguments>(void (*)(Arguments...)) {
    return reinterpret_cast<void*>(
        +[](Arguments... arguments) { return guarded([&] { kFunction(arguments...); }, kNeedsInit); });
  }(kFunction);
}

// Objects that the caller knows by address. They are never destroyed at exit, when finalisers may still use them.
template <class T>
class Handles {
 public:
  static T* add(std::shared_ptr<T> object) { return (all()[object.get()] = object).get(); }
  static T* add(T object) { return add(std::make_shared<T>(std::move(object))); }

  static const std::shared_ptr<T>& get(const T* handle) {
    const auto found = all().find(handle);
    if (found == all().end()) fail(INVALID_HANDLE, "the handle is unknown, or its object was destroyed");
    return found->second;
  }

  static void remove(T* handle) { all().erase(get(handle).get()); }

  static std::map<const T*, std::shared_ptr<T>>& all() {
    static auto* objects = new std::map<const T*, std::shared_ptr<T>>;
    return *objects;
  }
};

}  // namespace emulator
