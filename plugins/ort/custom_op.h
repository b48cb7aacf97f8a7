#pragma once

#include "ort/ops.h"

namespace kvplug::ort {

// An op as ONNX Runtime's CPU provider sees it. Every answer comes from the schema.
struct CpuOp : CustomOp {
  CpuOp(OpSchema schema, Compute body);

  OpSchema schema;
  Compute body;
};

}  // namespace kvplug::ort
