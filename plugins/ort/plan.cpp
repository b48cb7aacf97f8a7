#include "ort/plan.h"

#include <cstring>

#include "ort/errors.h"

namespace kvplug::ort {
namespace {

// A number is 8 bytes. Strings and lists come after their lengths.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class T = size_t>
  T number() {
    uint64_t value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return T(value);
  }

  std::string string() { return std::string(take(number())); }

  template <class ReadItem>
  auto list(ReadItem read_item) {
    std::vector<decltype(read_item())> items;
    for (size_t left = number(); left; --left) items.push_back(read_item());
    return items;
  }

 private:
  std::string_view take(size_t count) {
    if (count > rest_.size()) throw std::runtime_error("the library cannot read the plan. Reinstall kvplug.");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace

Plan::Plan(std::string_view encoded) {
  Reader in(encoded);
  const auto size = [&] { return in.number<uint32_t>(); };
  const auto pointer = [&] { return Pointer{in.number(), in.number()}; };
  workspace_bytes_ = in.number();
  alignments_ = in.list([&] { return Alignment{in.number(), in.number(), in.string()}; });
  copies_ = in.list([&] { return Copy{in.number(), in.number(), in.number()}; });
  launches_ = in.list([&] {
    const cuda::Launch shape{in.number<void*>(), size(), size(), size(), size(), in.number<bool>()};
    return Launch{shape, in.list(pointer), in.string()};
  });
}

void Plan::launch(const std::vector<uint64_t>& addresses, void* stream, const std::function<void()>& on_copy) const {
  for (const auto& [tensor, bytes, name] : alignments_) {
    if (const uint64_t address = addresses.at(tensor); address % bytes) {
      refuse(name, " is at ", reinterpret_cast<void*>(address), ", but must be aligned to ", bytes, " bytes.");
    }
  }
  for (const auto& [target, source, bytes] : copies_) {
    if (addresses.at(target) == addresses.at(source)) continue;
    on_copy();
    cuda::copy(addresses[target], addresses[source], bytes, stream);
  }
  std::string params;
  for (const Launch& launch : launches_) {
    params.clear();
    for (const auto& [tensor, offset] : launch.pointers) {
      const uint64_t address = addresses.at(tensor) + offset;
      params.append(reinterpret_cast<const char*>(&address), sizeof address);
    }
    params += launch.constants;
    cuda::launch(launch.shape, params.data(), stream);
  }
}

}  // namespace kvplug::ort
