#include "decode.h"

namespace pymask {
namespace {

// The header is q_offset, kv_offset and the indices of three optional tensors: a query shift, a
// key shift and q_indices. A step is relation, join, negate, coordinate, at, data, a and b.
constexpr size_t kHeaderSize = 5, kStepSize = 8;
constexpr int64_t kMaxOffset = int64_t(1) << 62;

int64_t within(int64_t value, int64_t low, int64_t high, const char* field) {
  if (value < low || value > high) {
    refuse("program", std::string("needs ") + field + " from " + std::to_string(low) + " to " +
                          std::to_string(high) + ", got " + std::to_string(value));
  }
  return value;
}

template <class Enum>
Enum member(int64_t value, const char* field) {
  return Enum(within(value, 0, int64_t(Enum::kCount) - 1, field));
}

class Decoder {
 public:
  Decoder(Program& program, const pybind11::list& tensors, const Tensor& out) : program_(program) {
    inputs_.reserve(tensors.size());
    for (const pybind11::handle tensor : tensors) {
      out.require_beside(inputs_.emplace_back(tensor, "an input"));
    }
  }

  Axis axis(int64_t length, int64_t offset, int64_t shift, int64_t listing) const {
    Axis axis{within(length, 0, kMaxLength, "a length"),
              within(offset, -kMaxOffset, kMaxOffset, "an offset"), View{}, shift != -1,
              listing != -1};
    if (axis.listed) {
      axis.places = integers(listing).per_token(program_.samples);
      within(axis.places.length, length, length, "a number of q_indices");
    } else if (axis.placed) {
      axis.places = integers(shift).per_sample(program_.samples);
    }
    return axis;
  }

  Step step(const int64_t* fields) {
    const int64_t at = fields[4], data = fields[5], samples = program_.samples;
    Step step{fields[6],
              fields[7],
              member<Relation>(fields[0], "a relation"),
              member<Join>(fields[1], "a join"),
              member<Coordinate>(fields[3], "a coordinate"),
              within(fields[2], 0, 1, "a negation") == 1,
              -1,
              -1};
    if (step.coordinate == Coordinate::kTable) step.at = keep(integers(at).per_token(samples));
    if (step.coordinate == Coordinate::kShifted) step.at = keep(integers(at).per_sample(samples));
    switch (step.relation) {
      case Relation::kWindow:
        within(lesser(step.a, step.b), -1, INT64_MAX, "a window bound");
        break;
      case Relation::kSinks:
        within(step.a, 0, INT64_MAX, "a number of sinks");
        break;
      case Relation::kChunk:
      case Relation::kBlock:
      case Relation::kResidue:
        within(step.a, 1, INT64_MAX, "a size");
        break;
      case Relation::kBelow:
        if (data != -1) step.data = keep(integers(data).per_sample(samples));
        break;
      case Relation::kValid:
        step.data = keep(input(data).per_token(samples));
        break;
      case Relation::kSegment:
        step.data = keep(integers(data).per_token(1));
        break;
      case Relation::kPreorder:
        within(step.a, 0, kMaxOffset, "a tree start");
        step.data = keep(integers(data).per_token(samples));
        break;
      default:
        break;
    }
    return step;
  }

 private:
  const Tensor& input(int64_t index) const {
    return inputs_[within(index, 0, int64_t(inputs_.size()) - 1, "a tensor index")];
  }

  const Tensor& integers(int64_t index) const {
    const Tensor& tensor = input(index);
    if (tensor.encoding == Encoding::kFloating) {
      throw pybind11::type_error("only padding may have a floating dtype");
    }
    return tensor;
  }

  int8_t keep(const View& view) {
    within(view_count_ + 1, 1, kMaxViews, "a number of tensor uses");
    program_.views[view_count_] = view;
    return int8_t(view_count_++);
  }

  Program& program_;
  std::vector<Tensor> inputs_;
  int view_count_ = 0;
};

}  // namespace

Program decode_program(const std::vector<int64_t>& code, const pybind11::list& tensors,
                       const Tensor& out, int64_t rows, int64_t columns) {
  if (code.size() < kHeaderSize || (code.size() - kHeaderSize) % kStepSize != 0) {
    refuse("program", "must be a header and whole steps");
  }
  Program program{};
  program.samples = out.sizes[0];
  Decoder decoder(program, tensors, out);
  program.rows = decoder.axis(rows, code[0], code[2], code[4]);
  program.columns = decoder.axis(columns, code[1], code[3], -1);
  program.step_count =
      int(within((code.size() - kHeaderSize) / kStepSize, 1, kMaxSteps, "a number of steps"));
  int depth = 0;
  for (int i = 0; i < program.step_count; ++i) {
    const Step& step = program.steps[i] = decoder.step(&code[kHeaderSize + i * kStepSize]);
    const bool merges = step.relation == Relation::kMerge, pushes = step.join == Join::kPush;
    if (merges && pushes) refuse("program", "must merge with `and` or `or`");
    depth = int(within(depth + pushes - merges, 1, kMaxSteps, "a stack depth"));
    program.stack_depth = greater(program.stack_depth, depth);
  }
  within(depth, 1, 1, "a final stack depth");
  return program;
}

}  // namespace pymask
