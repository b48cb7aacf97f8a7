// Stands in for ONNX Runtime, which has no ARM build here: loads the library, and runs one node for each request.
// test_neon.py writes the requests.
#include <dlfcn.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <vector>

#include "cpu/matmul/matrix.h"
#include "ort/abi.h"

namespace kvplug::ort {

struct Status : std::string {};

struct TypeAndShape {
  int type;
  std::vector<int64_t> shape;
};

struct Value : TypeAndShape {
  size_t offset;
};

struct KernelInfo {
  std::map<std::string, std::vector<int64_t>> ints;
  std::map<std::string, std::vector<float>> floats;
};

struct KernelContext {
  mutable std::vector<Value> inputs, outputs;
};

namespace {

constexpr Status* kOk = nullptr;
const void* table[300];
std::map<std::string, const CustomOp*> ops;
std::vector<char> memory;

template <size_t Index, class Result, class... Arguments>
void provide(Slot<Index, Result, Arguments...>, std::type_identity_t<Result (*)(Arguments...)> function) {
  table[Index] = reinterpret_cast<const void*>(function);
}

Status* give(auto* to, auto value) {
  *to = value;
  return kOk;
}

Status* give_attribute(const auto& attributes, const char* name, auto* values, size_t* count = nullptr) {
  const auto found = attributes.find(name);
  if (found == attributes.end()) return new Status;
  if (values) std::ranges::copy(found->second, values);
  return count ? give(count, found->second.size()) : kOk;
}

void provide_registration() {
  provide(CreateStatus, [](int, auto message) { return new Status{message}; });
  provide(ReleaseStatus, [](auto status) { delete status; });
  provide(HasSessionConfigEntry, [](auto, auto, auto found) { return give(found, 0); });
  provide(AddSessionConfigEntry, [](auto...) { return kOk; });
  provide(CreateCustomOpDomain, [](auto...) { return kOk; });
  provide(AddCustomOpDomain, [](auto...) { return kOk; });
  provide(CustomOpDomain_Add, [](auto, auto op) {
    if (op->provider(op) == std::string("CPUExecutionProvider")) ops[op->name(op)] = op;
    return kOk;
  });
}

void provide_nodes() {
  const auto ints = [](auto info, auto... rest) { return give_attribute(info->ints, rest...); };
  const auto floats = [](auto info, auto... rest) { return give_attribute(info->floats, rest...); };
  provide(KernelInfoGetAttribute_int64, ints);
  provide(KernelInfoGetAttributeArray_int64, ints);
  provide(KernelInfoGetAttribute_float, floats);
  provide(KernelInfoGetAttributeArray_float, floats);
  provide(KernelInfoGetAttribute_string, [](auto...) { return new Status; });
  provide(KernelContext_GetInputCount, [](auto node, auto to) { return give(to, node->inputs.size()); });
  provide(KernelContext_GetOutputCount, [](auto node, auto to) { return give(to, node->outputs.size()); });
  provide(KernelContext_GetInput, [](auto node, auto i, auto to) { return give(to, &node->inputs[i]); });
  provide(KernelContext_GetOutput, [](auto node, auto i, auto, auto, auto to) { return give(to, &node->outputs[i]); });
  provide(KernelContext_ParallelFor, [](auto, auto task, size_t count, auto, auto data) {
    for (size_t i = 0; i < count; ++i) task(data, i);
    return kOk;
  });
}

void provide_tensors() {
  provide(GetTensorMutableData, [](auto value, auto to) { return give(to, memory.data() + value->offset); });
  provide(GetTensorTypeAndShape, [](auto value, auto to) { return give(to, new TypeAndShape(*value)); });
  provide(ReleaseTensorTypeAndShapeInfo, [](auto info) { delete info; });
  provide(GetTensorElementType, [](auto info, auto to) { return give(to, info->type); });
  provide(GetDimensionsCount, [](auto info, auto to) { return give(to, info->shape.size()); });
  provide(GetDimensions, [](auto info, auto to, auto) {
    std::ranges::copy(info->shape, to);
    return kOk;
  });
}

template <class T>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

template <class T>
std::vector<T> next_list(T (*item)() = next<T>) {
  std::vector<T> items(next<size_t>());
  std::ranges::generate(items, item);
  return items;
}

template <class T>
void read_attributes(std::map<std::string, std::vector<T>>& attributes) {
  for (const std::string& name : next_list<std::string>()) attributes[name] = next_list<T>();
}

Value next_value() { return {{next<int>(), next_list<int64_t>()}, next<size_t>()}; }

void answer(const CustomOp* op) {
  KernelInfo info;
  read_attributes(info.ints);
  read_attributes(info.floats);
  KernelContext context{next_list(next_value), next_list(next_value)};
  memory.resize(next<size_t>());
  std::cin.ignore().read(memory.data(), memory.size());

  void* node;
  const Status* failure = op->create_kernel(op, table, &info, &node);
  if (!failure) {
    failure = op->compute(node, &context);
    op->destroy_kernel(node);
  }
  std::cout << (failure ? failure->c_str() : "") << '\n';
  std::cout.write(memory.data(), memory.size()).flush();
}

// Keeps matrices for the nodes that follow. The bytes of each of their parts come after the descriptions.
void read_matrices(void* library) {
  using cpu::matmul::Source;
  static std::vector<Source> sources;
  static std::vector<std::vector<char>> parts;
  const auto read_bytes = [](void* to, size_t size) { std::cin.ignore().read(static_cast<char*>(to), size); };
  sources.resize(next<size_t>());
  read_bytes(sources.data(), sources.size() * sizeof(Source));
  parts.clear();
  for (Source& source : sources) {
    for (auto* stored : {&source.values, &source.scales, &source.zero_points}) {
      if (!stored->data) continue;
      std::vector<char>& part = parts.emplace_back(next<size_t>());
      read_bytes(part.data(), part.size());
      stored->data = reinterpret_cast<const uint8_t*>(part.data());
    }
  }
  const auto offer = reinterpret_cast<void (*)(const Source*, size_t)>(dlsym(library, "kvplug_offer_matrices"));
  offer(sources.data(), sources.size());
}

}  // namespace
}  // namespace kvplug::ort

int main(int, char** arguments) {
  using namespace kvplug::ort;
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  provide_registration();
  provide_nodes();
  provide_tensors();
  const ApiBase base{[](uint32_t) -> const void* const* { return table; }, [] { return "a stand-in"; }};
  reinterpret_cast<Status* (*)(SessionOptions*, const ApiBase*)>(dlsym(library, "RegisterCustomOps"))(nullptr, &base);
  std::cout << reinterpret_cast<const char* (*)()>(dlsym(library, "kvplug_selected_cpu_kernels"))() << std::endl;
  for (std::string name; std::cin >> name;) name == "matrices" ? read_matrices(library) : answer(ops.at(name));
}
