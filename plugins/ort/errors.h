// Exceptions inside the library, statuses at its edge.
#pragma once

#include <sstream>
#include <stdexcept>

#include "ort/abi.h"

namespace kvplug::ort {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.precision(10);
  (stream << ... << parts);
  return stream.str();
}

template <class Items, class Show>
std::string join(const Items& items, const char* separator, Show show) {
  std::string joined;
  for (const auto& item : items) joined += (joined.empty() ? "" : separator) + show(item);
  return joined;
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(text(parts...));
}

// Both release the status. `expect` throws if it is an error.
inline bool succeeded(Status* status) {
  if (status) ReleaseStatus(status);
  return !status;
}

inline void expect(Status* status) {
  if (!status) return;
  const std::runtime_error error(GetErrorMessage(status));
  ReleaseStatus(status);
  throw error;
}

// Runs `body`, and reports what it throws under the name of `who`.
template <class Body>
Status* guarded(std::string_view who, Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return CreateStatus(kInvalidArgument, text(who, ": ", error.what()).c_str());
  } catch (const std::exception& error) {
    return CreateStatus(kFail, text(who, ": ", error.what()).c_str());
  }
}

}  // namespace kvplug::ort
