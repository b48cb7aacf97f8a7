#include "ort/attributes.h"

#include "ort/errors.h"

namespace kvplug::ort {
namespace {

template <class T, class GetOne, class GetList>
std::vector<T> read(const KernelInfo* info, const AttributeSchema& attribute, GetOne get_one, GetList get_list) {
  const char* name = attribute.name.c_str();
  size_t length = 1;
  if (attribute.is_list() && !succeeded(get_list(info, name, nullptr, &length))) return {};
  std::vector<T> values(length);
  if (!succeeded(attribute.is_list() ? get_list(info, name, values.data(), &length)
                                     : get_one(info, name, &values[0]))) {
    return {};
  }
  for (const T value : values) {
    if (!(attribute.minimum <= double(value) && double(value) <= attribute.maximum)) {
      refuse("attribute ", name, " holds ", value, ", but must be from ", attribute.minimum, " to ", attribute.maximum,
             ".");
    }
  }
  return values;
}

// ONNX Runtime reports an attribute of another type just as it does a missing one.
bool exists(const KernelInfo* info, const char* name) {
  float real;
  int64_t integer;
  size_t length;
  return succeeded(KernelInfoGetAttribute_float(info, name, &real)) ||
         succeeded(KernelInfoGetAttribute_int64(info, name, &integer)) ||
         succeeded(KernelInfoGetAttribute_string(info, name, nullptr, &length)) ||
         succeeded(KernelInfoGetAttributeArray_float(info, name, nullptr, &length)) ||
         succeeded(KernelInfoGetAttributeArray_int64(info, name, nullptr, &length));
}

}  // namespace

Attributes::Attributes(const OpSchema& schema, const KernelInfo* info) {
  for (const AttributeSchema& attribute : schema.attributes) {
    Values& values = values_.emplace_back(Values{attribute.name, {}, {}});
    if (attribute.is_float) {
      values.floats = read<float>(info, attribute, KernelInfoGetAttribute_float, KernelInfoGetAttributeArray_float);
    } else {
      values.ints = read<int64_t>(info, attribute, KernelInfoGetAttribute_int64, KernelInfoGetAttributeArray_int64);
    }
    if (length(attribute.name)) continue;
    if (exists(info, attribute.name.c_str())) {
      refuse("attribute ", attribute.name, " must be of type ", attribute.is_float ? "float" : "int",
             attribute.is_list() ? "s, and not empty." : ".");
    }
    if (attribute.required) refuse("attribute ", attribute.name, " is missing, but the op needs it.");
    if (attribute.default_value && attribute.is_float) values.floats = {float(*attribute.default_value)};
    if (attribute.default_value && !attribute.is_float) values.ints = {int64_t(*attribute.default_value)};
  }
}

}  // namespace kvplug::ort
