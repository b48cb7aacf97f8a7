#pragma once

#include "ort/abi.h"
#include "ort/schema.h"

namespace kvplug::ort {

// Sets a node's output types and shapes. It refuses nothing, since ONNX Runtime ignores errors here: Call does that.
void infer_outputs(const OpSchema& schema, const InferContext* context);

}  // namespace kvplug::ort
