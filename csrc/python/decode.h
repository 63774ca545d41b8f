// Checks and decodes what pymask/_backends/native.py sends: a program, and where to run it.
#pragma once

#include <vector>

#include "core/program.h"
#include "python/tensor.h"

namespace pymask {

struct Encoded {
  pybind11::list tensors;
  std::vector<int64_t> code;
  // The first sample and head, then the first index, offset and placing of rows and of columns.
  std::vector<int64_t> geometry;
  pybind11::handle row_places, column_places;
};

// Any program that this makes is safe to run, whatever its tensors hold.
class DecodedProgram : public Program {
 public:
  // Samples and heads are the first two sizes of `outputs`, which no input may overlap.
  DecodedProgram(const Encoded& encoded, std::initializer_list<const Tensor*> outputs,
                 int64_t row_count, int64_t column_count);
  DecodedProgram(const DecodedProgram&) = delete;

 private:
  std::vector<uint64_t> storage_;
};

}  // namespace pymask
