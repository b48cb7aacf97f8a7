#include "ort/call.h"

#include <algorithm>

namespace kvplug::ort {
namespace {

std::string type_name(ElementType type) {
  static const char* const names[] = {"undefined", "float32", "uint8",     "int8",       "uint16",   "int16",
                                      "int32",     "int64",   "string",    "bool",       "float16",  "float64",
                                      "uint32",    "uint64",  "complex64", "complex128", "bfloat16", "float8_e4m3fn"};
  return size_t(type) < std::size(names) ? names[size_t(type)] : text("ONNX type ", int(type));
}

template <class... Reason>
[[noreturn]] void refuse_shape(const TensorSchema& tensor, const Tensor& found, const Reason&... reason) {
  const auto shape = join(found.shape, ", ", [](int64_t size) { return text(size); });
  const auto layout =
      join(tensor.dims, ", ", [](const Dim& dim) { return dim.plus ? text(dim.name, "+", dim.plus) : dim.name; });
  refuse(tensor.name, " has shape [", shape, "], but must be [", layout, "]", reason..., ".");
}

size_t index_of(const std::vector<TensorSchema>& tensors, std::string_view name) {
  return std::find_if(tensors.begin(), tensors.end(), [&](const auto& tensor) { return tensor.name == name; }) -
         tensors.begin();
}

}  // namespace

Call::Call(const OpSchema& schema, const Attributes& attributes, KernelContext* context)
    : attributes(attributes), schema_(schema), context_(context) {
  read_inputs();
  check_output_count();
  check_types();
  for (size_t i = 0; i < inputs_.size(); ++i) bind_sizes(schema.inputs[i]);
  bind_attributes(schema.outputs[0]);
  for (const AttributeSchema& attribute : schema.attributes) check_values(attribute);
  for (size_t i = 0; i < inputs_.size(); ++i) check_placement(schema.inputs[i]);
}

bool Call::is_present(const TensorSchema& tensor) const {
  return tensor.present_if.empty() || attributes.integer(tensor.present_if);
}

bool Call::is_strided(const TensorSchema& tensor) const {
  return !tensor.strides.empty() && attributes.length(tensor.strides);
}

void Call::read_inputs() {
  size_t count;
  expect(KernelContext_GetInputCount(context_, &count));
  // ONNX Runtime has checked the counts only against the op's latest version.
  if (count > schema_.inputs.size()) {
    refuse("there are ", count, " inputs, but the op takes at most ", schema_.inputs.size(), ".");
  }
  inputs_.reserve(count);
  for (size_t i = 0; i < schema_.inputs.size(); ++i) {
    const TensorSchema& tensor = schema_.inputs[i];
    Value* value = nullptr;
    if (i < count) expect(KernelContext_GetInput(context_, i, &value));
    if (!tensor.present_if.empty() && is_present(tensor) != bool(value)) {
      refuse(tensor.name, " is ", value ? "given" : "missing", ", but ", tensor.present_if, " is ", !value, ".");
    }
    if (tensor.required && !value) refuse(tensor.name, " is missing.");
    if (value) inputs_.push_back(Tensor::of(value));
  }
}

void Call::check_output_count() const {
  size_t count;
  expect(KernelContext_GetOutputCount(context_, &count));
  if (count > schema_.outputs.size()) {
    refuse("there are ", count, " outputs, but the op gives at most ", schema_.outputs.size(), ".");
  }
  for (size_t i = 0; i < schema_.outputs.size(); ++i) {
    const TensorSchema& tensor = schema_.outputs[i];
    if (is_present(tensor) == (i < count)) continue;
    // An output with an empty name is counted, and only asking for its buffer shows that it is not there.
    Value* value = nullptr;
    const int64_t empty = 0;
    if (i < count && succeeded(KernelContext_GetOutput(context_, i, &empty, 1, &value)) && !value) continue;
    refuse("output ", tensor.name, " is ", i < count ? "given" : "missing",
           tensor.present_if.empty() ? "" : text(", but ", tensor.present_if, " is ", i >= count), ".");
  }
}

void Call::check_types() const {
  const auto first_of = [&](std::string_view group) {
    size_t i = 0;
    while (i < inputs_.size() && schema_.inputs[i].group.name != group) ++i;
    return i;
  };
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const auto& [group, allowed] = schema_.inputs[i].group;
    const ElementType type = inputs_[i].type;
    if (!std::count(allowed.begin(), allowed.end(), type)) {
      refuse(schema_.inputs[i].name, " is ", type_name(type), ", but must be ", join(allowed, " or ", type_name), ".");
    }
    if (const size_t first = first_of(group); type != inputs_[first].type) {
      refuse(schema_.inputs[i].name, " is ", type_name(type), ", but must have the type of ",
             schema_.inputs[first].name, ", ", type_name(inputs_[first].type), ".");
    }
  }
  const size_t activation = first_of("activation");
  const size_t cache = first_of("cache");
  if (cache == inputs_.size()) return;
  const ElementType activation_type = inputs_[activation].type;
  const ElementType stored = inputs_[cache].type;
  if (activation_type != stored && activation_type != ElementType::float32 && !is_quantised(stored)) {
    refuse(schema_.inputs[cache].name, " is ", type_name(stored), ", but under a ", type_name(activation_type), " ",
           schema_.inputs[activation].name, " it must be ",
           is_quantised(activation_type) ? "" : type_name(activation_type) + ", ", "int8 or float8_e4m3fn.");
  }
}

void Call::bind_attributes(const TensorSchema& tensor) {
  for (const Dim& dim : tensor.dims) {
    if (attributes.declares(dim.name) && attributes.length(dim.name)) {
      sizes_.push_back({dim.name, {}, attributes.integer(dim.name)});
    }
  }
}

void Call::bind_sizes(const TensorSchema& tensor) {
  bind_attributes(tensor);
  const Tensor& found = input(tensor.name);
  const bool strided = is_strided(tensor);
  if (strided ? found.shape.empty() : found.shape.size() != tensor.dims.size()) refuse_shape(tensor, found);
  for (size_t axis = 0; axis < (strided ? 1 : tensor.dims.size()); ++axis) {
    const Dim& dim = tensor.dims[axis];
    const int64_t size = found.shape[axis] - dim.plus;
    if (size < dim.minimum || size > dim.maximum) {
      if (dim.minimum == dim.maximum) refuse_shape(tensor, found);
      refuse_shape(tensor, found, " with ", dim.name, " from ", dim.minimum, " to ", dim.maximum);
    }
    const Binding* known = binding(dim.name);
    if (!known) {
      sizes_.push_back({dim.name, tensor.name, size});
    } else if (known->size != size) {
      refuse_shape(tensor, found, " with ", dim.name, " = ", known->size, ", as in ",
                   known->source.empty() ? text("attribute ", dim.name) : text(known->source));
    }
  }
}

void Call::check_values(const AttributeSchema& attribute) const {
  const size_t length = attributes.length(attribute.name);
  const Binding* dim = binding(attribute.length_dim);
  if (!length || (!attribute.length_dim.empty() && !dim)) return;
  if (attribute.is_list() && length != attribute.fixed_length && !(dim && int64_t(length) == dim->size)) {
    refuse("attribute ", attribute.name, " has ", length, " values, but needs ",
           attribute.fixed_length ? text(attribute.fixed_length, dim ? " or " : "") : "",
           dim ? text(dim->size, " (", dim->dim, ")") : "", ".");
  }
  const Tensor* scaled = find(attribute.scales);
  if (!scaled) return;
  for (const float scale : attributes.floats(attribute.name)) {
    if (scale <= 0) refuse("attribute ", attribute.name, " holds ", scale, ", but must be positive.");
    if (scale != 1 && !is_quantised(scaled->type)) {
      refuse("attribute ", attribute.name, " holds ", scale, ", but must be 1: ", attribute.scales, " is ",
             type_name(scaled->type), ".");
    }
  }
}

void Call::check_placement(const TensorSchema& tensor) const {
  if (tensor.strides.empty()) return;
  const int64_t offset = attributes.integer(tensor.offset);
  if (!is_strided(tensor)) {
    if (offset) refuse("attribute ", tensor.offset, " needs ", tensor.strides, ".");
    return;
  }
  const std::vector<int64_t>& strides = attributes.ints(tensor.strides);
  if (strides[2] != 1) refuse("attribute ", tensor.strides, " ends in ", strides[2], ", but must end in 1.");
  // Three products of 31-bit numbers, one of them by 1, cannot overflow.
  int64_t reach = offset + 1;
  for (size_t axis = 0; axis < 3; ++axis) {
    const Binding* dim = binding(tensor.dims[axis].name);
    if (!dim) refuse("attribute ", tensor.strides, " needs ", tensor.dims[axis].name, ".");
    reach += (dim->size - 1) * strides[axis];
  }
  const Tensor& found = input(tensor.name);
  if (found.shape[0] && reach > found.elements()) {
    refuse(tensor.name, " has ", found.elements(), " elements, but ", tensor.strides, " and ", tensor.offset, " reach ",
           reach, ".");
  }
}

const Call::Binding* Call::binding(std::string_view dim) const {
  const auto found = std::find_if(sizes_.begin(), sizes_.end(), [&](const Binding& bound) { return bound.dim == dim; });
  return found == sizes_.end() ? nullptr : &*found;
}

int64_t Call::size(std::string_view dim) const { return binding(dim)->size; }

const Tensor* Call::find(std::string_view input) const {
  const size_t index = index_of(schema_.inputs, input);
  return index < inputs_.size() ? &inputs_[index] : nullptr;
}

cpu::TokenRows Call::token_rows(std::string_view name) const {
  const TensorSchema& tensor = schema_.inputs[index_of(schema_.inputs, name)];
  const Tensor& found = input(name);
  if (!is_strided(tensor)) return {found.data, found.type, found.shape[1] * found.shape[2], found.shape[2]};
  const std::vector<int64_t>& strides = attributes.ints(tensor.strides);
  const int64_t offset = found.shape[0] ? attributes.integer(tensor.offset) : 0;
  return {found.as<char>() + offset * element_bytes(found.type), found.type, strides[0], strides[1]};
}

cpu::Cache Call::cache(std::string_view name, std::string_view scales) const {
  const Tensor& found = input(name);
  return {found.data, found.type, found.shape[1], found.shape[2], found.shape[3], attributes.floats(scales)};
}

ElementType Call::output_type() const { return schema_.outputs[0].output_type(inputs_[0].type); }

// Refuses an output that overlaps an index input, whose checked values it could change, or a cache that has yet to be
// copied.
void Call::check_overlaps(const TensorSchema& output, const Tensor& found) const {
  const size_t source = index_of(schema_.inputs, output.updates);
  const bool copies = source < inputs_.size() && found.data != inputs_[source].data;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const TensorSchema& input = schema_.inputs[i];
    const bool must_survive = input.group.name == "index" || (copies && input.group.name == "cache" && i > source);
    if (must_survive && found.overlaps(inputs_[i])) {
      refuse(output.name, " overlaps ", input.name, ", but must have memory of its own.");
    }
  }
}

void* Call::output(std::string_view name) const {
  const size_t index = index_of(schema_.outputs, name);
  const TensorSchema& tensor = schema_.outputs[index];
  if (!is_present(tensor)) return nullptr;
  std::vector<int64_t> shape;
  for (const Dim& dim : tensor.dims) shape.push_back(size(dim.name) + dim.plus);
  Value* value = nullptr;
  expect(KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  if (!value) refuse("output ", name, " is missing.");
  const Tensor found = Tensor::of(value);
  check_overlaps(tensor, found);
  return found.data;
}

}  // namespace kvplug::ort
