#include "ort/inference.h"

#include <atomic>
#include <map>

#include "ort/tensor.h"

namespace kvplug::ort {
namespace {

struct Extent {
  int64_t size = -1;
  std::string symbol;
};

const OpAttribute* find_attribute(const InferContext* context, const std::string& name) {
  const OpAttribute* attribute = nullptr;
  return succeeded(ShapeInferContext_GetAttribute(context, name.c_str(), &attribute)) ? attribute : nullptr;
}

std::map<std::string, int64_t> integer_attributes(const OpSchema& schema, const InferContext* context) {
  std::map<std::string, int64_t> values;
  for (const AttributeSchema& attribute : schema.attributes) {
    if (attribute.is_float || attribute.is_list()) continue;
    const OpAttribute* found = find_attribute(context, attribute.name);
    int64_t value;
    size_t bytes;
    if (found && succeeded(ReadOpAttr(found, kIntAttribute, &value, sizeof value, &bytes))) {
      if (attribute.minimum <= double(value) && double(value) <= attribute.maximum) values[attribute.name] = value;
    } else if (attribute.default_value) {
      values[attribute.name] = int64_t(*attribute.default_value);
    }
  }
  return values;
}

void set_output(const InferContext* context, size_t index, ElementType type, std::vector<Extent> extents) {
  // ONNX Runtime takes a nameless -1 for a size, and takes equal names for equal sizes.
  static std::atomic<int64_t> unknowns;
  std::vector<int64_t> sizes;
  std::vector<const char*> symbols;
  for (Extent& extent : extents) {
    if (extent.size < 0 && extent.symbol.empty()) extent.symbol = text("kvplug_unknown_", unknowns++);
    sizes.push_back(extent.size);
    symbols.push_back(extent.symbol.c_str());
  }
  TypeAndShape* info;
  expect(CreateTensorTypeAndShapeInfo(&info));
  const OwnedTypeAndShape owner(info);
  expect(SetTensorElementType(info, int(type)));
  expect(SetDimensions(info, sizes.data(), sizes.size()));
  expect(SetSymbolicDimensions(info, symbols.data(), symbols.size()));
  expect(ShapeInferContext_SetOutputTypeShape(context, index, info));
}

}  // namespace

void infer_outputs(const OpSchema& schema, const InferContext* context) {
  std::map<std::string, int64_t> integers = integer_attributes(schema, context);
  std::map<std::string, ElementType> types;
  std::map<std::string, Extent> extents;
  for (const auto& [name, value] : integers) extents[name].size = value;

  std::map<std::string, std::pair<ElementType, std::vector<Extent>>> inputs;
  size_t count;
  expect(ShapeInferContext_GetInputCount(context, &count));
  for (size_t i = 0; i < std::min(count, schema.inputs.size()); ++i) {
    const TensorSchema& tensor = schema.inputs[i];
    TypeAndShape* info;
    expect(ShapeInferContext_GetInputTypeShape(context, i, &info));
    const Tensor found(info);
    types.emplace(tensor.group.name, found.type);
    const bool strided = !tensor.strides.empty() && find_attribute(context, tensor.strides);
    if (strided ? found.shape.empty() : found.shape.size() != tensor.dims.size()) continue;  // unknown reads as rank 0
    std::vector<const char*> symbols(found.shape.size(), "");
    expect(GetSymbolicDimensions(info, symbols.data(), symbols.size()));
    inputs[tensor.name].first = found.type;
    for (size_t axis = 0; axis < (strided ? 1 : symbols.size()); ++axis) {
      inputs[tensor.name].second.push_back({found.shape[axis], symbols[axis]});
      Extent& extent = extents[tensor.dims[axis].name];
      const bool says_more = extent.size < 0 && (found.shape[axis] >= 0 || extent.symbol.empty());
      if (says_more && !tensor.dims[axis].plus) extent = {found.shape[axis], symbols[axis]};
    }
  }

  for (size_t i = 0; i < schema.outputs.size(); ++i) {
    const TensorSchema& tensor = schema.outputs[i];
    if (!tensor.present_if.empty() && !integers[tensor.present_if]) continue;
    // A cache keeps its own form even if that is wrong. Otherwise ONNX Runtime would blame the buffer bound to it.
    if (const auto same = inputs.find(tensor.updates); same != inputs.end()) {
      set_output(context, i, same->second.first, same->second.second);
      continue;
    }
    std::vector<Extent> shape;
    for (const Dim& dim : tensor.dims) {
      const Extent& extent = extents[dim.name];
      shape.push_back(dim.plus ? Extent{extent.size < 0 ? -1 : extent.size + dim.plus, ""} : extent);
    }
    const auto source = types.find(types.count(tensor.group.name) ? tensor.group.name : "activation");
    set_output(context, i, source == types.end() ? tensor.group.types[0] : tensor.output_type(source->second), shape);
  }
}

}  // namespace kvplug::ort
