#include "ort/planner.h"

#include <mutex>
#include <unordered_map>
#include <utility>

namespace kvplug::ort {
namespace {

using SharedPlan = std::shared_ptr<const Plan>;

// Plans by their requests, in two generations. A plan that goes unused for a whole generation is dropped.
class PlanCache {
 public:
  SharedPlan find(const std::string& request) {
    const std::lock_guard guard(lock_);
    if (const auto young = young_.find(request); young != young_.end()) return young->second;
    const auto old = old_.extract(request);
    return old ? keep(request, old.mapped()) : nullptr;
  }

  SharedPlan add(const std::string& request, SharedPlan plan) {
    const std::lock_guard guard(lock_);
    return keep(request, plan);
  }

 private:
  static constexpr size_t kGeneration = 1024;

  SharedPlan keep(const std::string& request, SharedPlan plan) {
    if (young_.size() == kGeneration) old_ = std::exchange(young_, {});
    return young_[request] = plan;
  }

  std::mutex lock_;
  std::unordered_map<std::string, SharedPlan> young_, old_;
};

template <class Items, class Show>
std::string json_list(const Items& items, Show show) {
  return '[' + join(items, ",", show) + ']';
}

std::string integer(int64_t value) { return std::to_string(value); }

std::string request_for(const std::string& description, const Call& call, const std::string& more) {
  const auto spec = [](const Tensor& input) {
    return '[' + integer(int(input.type)) + ',' + json_list(input.shape, integer) + ']';
  };
  return '{' + description + ",\"inputs\":" + json_list(call.inputs(), spec) + ',' + more + '}';
}

SharedPlan call_planner(const std::string& request) {
  struct Response {
    bool planned = false;
    std::string bytes = "the planner was interrupted.";
  } response;
  const Reply reply = [](void* caller, bool planned, const char* bytes, size_t count) {
    *static_cast<Response*>(caller) = {planned, {bytes, count}};
  };
  require_planner()(request.c_str(), reply, &response);
  if (!response.planned) throw std::runtime_error(response.bytes);
  return std::make_shared<const Plan>(response.bytes);
}

}  // namespace

Planner require_planner() {
  if (const Planner installed = planner) return installed;
  throw std::runtime_error(
      "on the CUDA provider, launches are planned in Python. Register the ops with kvplug.ort.register(options), in "
      "an interpreter that outlives the session's runs. Without Python, use the CPU provider.");
}

std::string describe(const OpSchema& schema, const Attributes& attributes) {
  const auto values = [&](const AttributeSchema& attribute) {
    return attribute.is_float ? json_list(attributes.floats(attribute.name), text<float>)
                              : json_list(attributes.ints(attribute.name), integer);
  };
  return text("\"op\":\"", schema.name, "\",\"version\":", schema.since_version,
              ",\"attributes\":", json_list(schema.attributes, values));
}

SharedPlan find_plan(const std::string& description, const Call& call, uint64_t context) {
  static PlanCache& cache = *new PlanCache;  // never destroyed: other threads may still be running at exit
  const std::string request = request_for(description, call, "\"context\":" + integer(context));
  const SharedPlan known = cache.find(request);
  // No lock is held while the planner compiles or waits for the GIL. At worst, two threads plan the same call.
  return known ? known : cache.add(request, call_planner(request));
}

SharedPlan checked_plan(const std::string& description, const Call& call, void* stream) {
  const auto address = [](const Tensor& input) { return integer(reinterpret_cast<int64_t>(input.data)); };
  const std::string addresses = json_list(call.inputs(), address);
  return call_planner(request_for(
      description, call, text("\"addresses\":", addresses, ",\"stream\":", reinterpret_cast<int64_t>(stream))));
}

}  // namespace kvplug::ort
