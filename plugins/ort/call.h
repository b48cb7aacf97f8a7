#pragma once

#include "cpu/views.h"
#include "ort/attributes.h"
#include "ort/tensor.h"

namespace kvplug::ort {

// One run of a node, with its types, shapes and attributes checked against the op's schema. The rules are those of
// py_plugins/kvplug/ops/checks.py.
class Call {
 public:
  Call(const OpSchema& schema, const Attributes& attributes, KernelContext* context);

  const Attributes& attributes;

  const std::string& op_name() const { return schema_.name; }
  KernelContext* context() const { return context_; }
  const std::vector<Tensor>& inputs() const { return inputs_; }
  const Tensor* find(std::string_view input) const;  // null if it is absent
  const Tensor& input(std::string_view name) const { return *find(name); }
  int64_t size(std::string_view dim) const;
  cpu::TokenRows token_rows(std::string_view input) const;
  cpu::Cache cache(std::string_view input, std::string_view scales) const;
  ElementType output_type() const;  // of the first output
  // The buffer of an output, in the shape that the schema gives it. Null if the attributes leave it out.
  void* output(std::string_view name) const;

 private:
  struct Binding {
    std::string_view dim, source;
    int64_t size;
  };

  void read_inputs();
  void check_output_count() const;
  void check_types() const;
  void bind_attributes(const TensorSchema& tensor);
  void bind_sizes(const TensorSchema& tensor);
  void check_values(const AttributeSchema& attribute) const;
  void check_placement(const TensorSchema& tensor) const;
  void check_overlaps(const TensorSchema& output, const Tensor& found) const;
  bool is_strided(const TensorSchema& tensor) const;
  bool is_present(const TensorSchema& tensor) const;
  const Binding* binding(std::string_view dim) const;

  const OpSchema& schema_;
  KernelContext* context_;
  std::vector<Tensor> inputs_;
  std::vector<Binding> sizes_;
};

}  // namespace kvplug::ort
