#include "python/decode.h"

#include <algorithm>

#include "python/enums.h"

namespace pymask {
namespace {

constexpr int64_t kMaxOffset = int64_t(1) << 62;

int64_t within(int64_t value, int64_t low, int64_t high, const char* field) {
  if (value < low || value > high) {
    refuse("program", std::string("needs ") + field + " from " + std::to_string(low) + " to " +
                          std::to_string(high) + ", got " + std::to_string(value));
  }
  return value;
}

class Reader {
 public:
  explicit Reader(const std::vector<int64_t>& numbers) : numbers_(numbers) {}

  int64_t next(const char* field, int64_t low = INT64_MIN, int64_t high = INT64_MAX) {
    if (done_ == numbers_.size()) refuse("program", std::string("ends before ") + field);
    return within(numbers_[done_++], low, high, field);
  }

  template <class Enum>
  Enum member(const char* field) {
    const Enum value = Enum(next(field, 0, UINT8_MAX));
    if (!name_of(value)) refuse("program", std::string("has an unknown number as ") + field);
    return value;
  }

  void finish() const {
    if (done_ != numbers_.size()) refuse("program", "has numbers left over");
  }

 private:
  const std::vector<int64_t>& numbers_;
  size_t done_ = 0;
};

const Tensor& integers(const Tensor& tensor) {
  if (tensor.encoding == Encoding::kFloating) {
    throw pybind11::type_error("only flags may have a floating dtype");
  }
  return tensor;
}

// The code is a count of choices, and each head's formula; then a count of formulas, and each one's
// count of steps, and those. A step is its relation, join and negation, and then its own fields.
class Decoder {
 public:
  Decoder(const Encoded& encoded, const std::vector<Tensor>& inputs, Span samples, Span heads)
      : code_(encoded.code), inputs_(inputs), samples_(samples), heads_(heads) {
    steps.reserve(encoded.code.size() / 3);
    const int64_t count = code_.next("a number of choices", 1, kMaxLength);
    if (count > 1) within(count, heads.end, kMaxLength, "a number of heads");
    for (int64_t head = 0; head < count; ++head) {
      const int64_t choice = code_.next("a head's formula", 0, kMaxLength);
      if (count == 1 || (heads.begin <= head && head < heads.end)) choices.push_back(choice);
    }
    for (int64_t left = code_.next("a number of formulas", 1, kMaxLength); left > 0; --left) {
      read_formula();
    }
    for (const int32_t choice : choices) within(choice, 0, formulas.size() - 1, "a head's formula");
    code_.finish();
  }

  std::vector<Formula> formulas;
  std::vector<Step> steps;
  std::vector<View> views;
  std::vector<int32_t> choices;
  int most_steps = 0, stack_depth = 0;

 private:
  enum class Shape { kPerToken, kPerSample, kPerEntry };

  void read_formula() {
    const int32_t count = code_.next("a number of steps", 1, kMaxLength - steps.size());
    Formula formula{int32_t(steps.size()), count, true, BandWidths()};
    int depth = 0;
    for (int32_t i = 0; i < count; ++i) {
      const Step& step = steps.emplace_back(read_step());
      const bool merges = step.relation == Relation::kMerge, pushes = step.join == Join::kPush;
      if (merges && pushes) refuse("program", "must merge with `and` or `or`");
      depth = int(within(depth + pushes - merges, 1, kMaxDepth, "a stack depth"));
      stack_depth = greater(stack_depth, depth);

      const bool is_band = step.relation == Relation::kBand && !step.negate &&
                           step.query.reads == Reads::kPosition &&
                           step.key.reads == Reads::kPosition;
      formula.has_one_band &=
          (i == 0 || step.join == Join::kAnd) && (is_band || step.ignores_query);
      if (is_band) {
        formula.band = {lesser(formula.band.left, step.left),
                        lesser(formula.band.right, step.right)};
      }
    }
    within(depth, 1, 1, "a final stack depth");
    most_steps = greater(most_steps, count);
    formulas.push_back(formula);
  }

  Step read_step() {
    Step step;
    step.relation = code_.member<Relation>("a relation");
    step.join = code_.member<Join>("a join");
    step.negate = code_.next("a negation", 0, 1);
    const auto read_sources = [&] {
      step.query = source();
      step.key = source();
    };
    const auto read_blocks = [&] {
      step.query_block = code_.next("a block size", 1, kMaxLength);
      step.key_block = code_.next("a block size", 1, kMaxLength);
    };
    switch (step.relation) {
      case Relation::kMerge:
        break;
      case Relation::kAlways:
        step.ignores_query = true;
        break;
      case Relation::kBand:
        read_sources();
        step.left = code_.next("a window bound", -1);
        step.right = code_.next("a window bound", -1);
        break;
      case Relation::kSinks:
      case Relation::kSameChunk:
      case Relation::kUpToChunk:
      case Relation::kSameResidue:
        read_sources();
        step.size = code_.next("a size", step.relation == Relation::kSinks ? 0 : 1);
        break;
      case Relation::kSameGroup:
        read_sources();
        break;
      case Relation::kKeyWithin:
        step.key = source();
        step.fixed.low = code_.next("a least key");
        step.fixed.high = code_.next("a greatest key");
        if (step.fixed.empty()) step.fixed = nothing();
        step.ignores_query = true;
        break;
      case Relation::kKeyBelow:
        step.key = source();
        step.data = view(Shape::kPerSample);
        step.ignores_query = true;
        break;
      case Relation::kKeyFlag:
        step.key = flags();
        step.ignores_query = true;
        break;
      case Relation::kQueryFlag:
        step.query = flags();
        break;
      case Relation::kSameSegment:
        step.data = view(Shape::kPerToken);
        break;
      case Relation::kAncestor:
        step.data = view(Shape::kPerEntry);
        within(views[step.data].items, kTreeItems, kTreeItems, "a number of ranks");
        step.size = code_.next("a tree's start", 0, kMaxOffset);
        if (code_.next("whether a tree is shifted", 0, 1)) step.extra = view(Shape::kPerSample);
        break;
      case Relation::kRanges: {
        read_sources();
        step.data = view(Shape::kPerEntry);
        step.extra = view(Shape::kPerEntry);
        const View &lows = views[step.data], &highs = views[step.extra];
        if (lows.length != highs.length || lows.items != highs.items) {
          refuse("program", "needs as many ends of ranges as starts");
        }
        step.scattered = lows.items != 1;
        break;
      }
      case Relation::kSelection:
        read_sources();
        read_blocks();
        step.data = view(Shape::kPerEntry);
        step.fixed = {0, INT64_MAX / step.key_block};
        step.scattered = views[step.data].items != 1;
        break;
      case Relation::kTable:
        read_sources();
        read_blocks();
        step.data = view(Shape::kPerEntry);
        step.scattered = true;
        break;
    }
    return step;
  }

  Source source(bool may_be_floating = false) {
    const Reads reads = code_.member<Reads>("what a source reads");
    switch (reads) {
      case Reads::kPosition:
      case Reads::kIndex:
        break;
      case Reads::kAtPosition:
      case Reads::kAtIndex:
        return {reads, view(Shape::kPerToken, may_be_floating)};
    }
    return {reads, kNoView};
  }

  Source flags() {
    const Source given = source(true);
    if (given.view == kNoView) refuse("program", "needs flags in a tensor");
    return given;
  }

  // A tensor that several steps read in the same way gets one view.
  int32_t view(Shape shape, bool may_be_floating = false) {
    const int64_t index = code_.next("a tensor index", 0, int64_t(inputs_.size()) - 1);
    const Tensor& tensor = may_be_floating ? inputs_[index] : integers(inputs_[index]);
    const auto known = std::find(uses_.begin(), uses_.end(), std::pair(index, shape));
    if (known != uses_.end()) return int32_t(known - uses_.begin());
    views.push_back(shape == Shape::kPerToken    ? tensor.per_token(samples_, heads_)
                    : shape == Shape::kPerSample ? tensor.per_sample(samples_)
                                                 : tensor.per_entry(samples_, heads_));
    uses_.emplace_back(index, shape);
    return int32_t(views.size() - 1);
  }

  Reader code_;
  const std::vector<Tensor>& inputs_;
  const Span samples_, heads_;
  std::vector<std::pair<int64_t, Shape>> uses_;
};

Tensor input(pybind11::handle object, std::initializer_list<const Tensor*> outputs) {
  const Tensor tensor(object, "an input");
  for (const Tensor* output : outputs) output->require_beside(tensor);
  return tensor;
}

Axis read_axis(Reader& reader, int64_t length, pybind11::handle places, Span samples,
               std::initializer_list<const Tensor*> outputs) {
  Axis axis{};
  axis.first = reader.next("a first index", 0, kMaxLength);
  axis.length = within(length, 0, kMaxLength, "a length");
  axis.offset = reader.next("an offset", -kMaxOffset, kMaxOffset);
  axis.placing = reader.member<Placing>("a placing");
  if (places.is_none() != (axis.placing == Placing::kCounted)) {
    refuse("program", "needs places exactly for an axis that is shifted or listed");
  }
  switch (axis.placing) {
    case Placing::kCounted:
      break;
    case Placing::kShifted:
      axis.places = integers(input(places, outputs)).per_sample(samples);
      break;
    case Placing::kListed:
      axis.places = integers(input(places, outputs)).per_token(samples);
      within(axis.places.length, axis.first + length, kMaxLength, "a number of listed positions");
      break;
  }
  return axis;
}

}  // namespace

DecodedProgram::DecodedProgram(const Encoded& encoded, std::initializer_list<const Tensor*> outputs,
                               int64_t row_count, int64_t column_count) {
  samples = (*outputs.begin())->sizes[0];
  heads = (*outputs.begin())->sizes[1];
  Reader geometry(encoded.geometry);
  const int64_t first_sample = geometry.next("a first sample", 0, kMaxLength);
  const int64_t first_head = geometry.next("a first head", 0, kMaxLength);
  const Span sample_span{first_sample, first_sample + samples};
  rows = read_axis(geometry, row_count, encoded.row_places, sample_span, outputs);
  columns = read_axis(geometry, column_count, encoded.column_places, sample_span, outputs);
  geometry.finish();

  std::vector<Tensor> inputs;
  inputs.reserve(encoded.tensors.size());
  for (const pybind11::handle tensor : encoded.tensors) inputs.push_back(input(tensor, outputs));
  const Decoder decoded(encoded, inputs, sample_span, {first_head, first_head + heads});
  layout = {int32_t(decoded.formulas.size()),
            int32_t(decoded.steps.size()),
            int32_t(decoded.views.size()),
            int32_t(decoded.choices.size()),
            decoded.most_steps,
            decoded.stack_depth};
  storage_.resize(ceil_div(layout.bytes(), sizeof(uint64_t)));
  char* next = reinterpret_cast<char*>(storage_.data());
  tables = next;
  const auto append = [&](const auto& table) {
    const size_t bytes = table.size() * sizeof(table[0]);
    next = std::copy_n(reinterpret_cast<const char*>(table.data()), bytes, next);
  };
  append(decoded.formulas);
  append(decoded.steps);
  append(decoded.views);
  append(decoded.choices);
}

}  // namespace pymask
