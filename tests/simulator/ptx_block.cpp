// Runs a block from nvcc's PTX, a warp at a time, and counts what the warps issue.
//
// ptx.py parses the text and orders the code. Of a warp's lanes, those furthest behind in that
// order go next, so lanes that part at a branch pay for both sides and meet again after it.
#include <array>
#include <map>
#include <utility>

#include "controls.h"
#include "launch.h"

namespace simulator {
namespace {

using Word = uint64_t;
using Lanes = std::array<Word, kLanes>;
constexpr uint32_t kAllLanes = ~0u;

// Mirrored in ptx.py. Operands are registers; constants have registers of their own.
struct Instruction {
  char name[24];  // the opcode without its types and vector width
  int64_t offset;
  int32_t bits, is_signed;  // of the operands
  int32_t width;            // of a vector
  int32_t guard, guard_value;
  int32_t results[4], operands[5];
  int32_t next, target;
  int32_t weight;  // 0 for what ptx.py adds
};

// The first registers, as in ptx.py.
enum { kThread, kBlock, kGrid = kBlock + 3, kThreads = kGrid + 3, kLane };

[[noreturn]] void fail(const Instruction& instruction, const char* why) {
  throw std::runtime_error(std::string(instruction.name) + ": " + why);
}

struct Warp {
  std::vector<Lanes> registers;
  std::array<int32_t, kLanes> places;
  uint32_t unfinished, active;
  int64_t issued;
  int32_t index, block_barriers, warp_barriers;
};

// Who last stored to a byte of shared memory, and after how many barriers.
struct Writer {
  int32_t warp = -1, lane = 0, block_barriers = -1, warp_barriers = 0;
};

std::vector<char> shared;
std::vector<Writer> writers;
const Launch* running;

template <class Body>
void for_lanes(uint32_t lanes, Body body) {
  for (; lanes; lanes &= lanes - 1) body(__builtin_ctz(lanes));
}

// A register's bits above its type are arbitrary, so every read extends it anew.
struct Extender {
  explicit Extender(const Instruction& instruction)
      : mask(~Word(0) >> (64 - instruction.bits)),
        sign(Word(instruction.is_signed) << (instruction.bits - 1)) {}
  Word operator()(Word value) const { return ((value & mask) ^ sign) - sign; }
  Word mask, sign;
};

void write(Warp& warp, int32_t index, const Lanes& values) {
  Lanes& result = warp.registers[index];
  if (warp.active == kAllLanes) {
    result = values;
  } else {
    for_lanes(warp.active, [&](int lane) { result[lane] = values[lane]; });
  }
}

uint32_t lanes_where(const Lanes& predicate, Word value) {
  uint32_t lanes = 0;
  for (unsigned lane = 0; lane < kLanes; ++lane) lanes |= ((predicate[lane] & 1) == value) << lane;
  return lanes;
}

using Operation = std::function<void(const Instruction&, Warp&)>;

// One lane's operands. a and b are extended from the instruction's type, and the others are raw.
struct Operands {
  Word a, b, raw_b, c, d;
  Word bits, flip;
  bool is_signed;

  bool less() const { return int64_t(a ^ flip) < int64_t(b ^ flip); }
  __int128 wide(Word value) const { return is_signed ? __int128(int64_t(value)) : value; }
};

template <class Formula>
Operation arithmetic(Formula formula) {
  return [=](const Instruction& instruction, Warp& warp) {
    const auto operand = [&](int i) { return warp.registers[instruction.operands[i]].data(); };
    const Word *a = operand(0), *b = operand(1), *c = operand(2), *d = operand(3);
    const Extender extend(instruction);
    const bool is_signed = instruction.is_signed;
    Lanes result;
    for (unsigned i = 0; i < kLanes; ++i) {
      result[i] = formula(Operands{extend(a[i]), extend(b[i]), b[i], c[i], d[i],
                                   Word(instruction.bits), Word(!is_signed) << 63, is_signed});
    }
    write(warp, instruction.results[0], result);
  };
}

Word low_bits(Word count) { return count < 64 ? (Word(1) << count) - 1 : ~Word(0); }

Word shift_right(Word value, Word count, bool is_signed) {
  const Word fill = is_signed && int64_t(value) < 0 ? ~Word(0) : 0;
  return count < 64 ? ((value ^ fill) >> count) ^ fill : fill;
}

Word funnel(const Operands& x) { return x.b << 32 | x.a; }
Word clamped(Word count) { return std::min<uint32_t>(count, 32); }
Word leading_zeros(const Operands& x) { return x.a ? __builtin_clzll(x.a) + x.bits - 64 : x.bits; }

Word reversed(const Operands& x) {
  Word result = 0;
  for (Word bit = 0; bit < x.bits; ++bit) result = result << 1 | (x.a >> bit & 1);
  return result;
}

Word extract_field(const Operands& x) {
  const Word length = x.c & 0xff;
  const Word field = shift_right(x.a, x.raw_b & 0xff, x.is_signed) & low_bits(length);
  const bool negative = x.is_signed && length && field >> std::min<Word>(length - 1, 63);
  return negative ? field | ~low_bits(length) : field;
}

Word insert_field(const Operands& x) {
  const Word place = x.c & 0xff;
  if (place >= x.bits) return x.b;
  const Word field = low_bits(x.d & 0xff) << place;
  return (x.b & ~field) | (x.a << place & field);
}

Word permute_bytes(const Operands& x) {
  Word result = 0;
  for (int i = 0; i < 4; ++i) {
    const Word choice = x.c >> 4 * i, byte = funnel(x) >> 8 * (choice & 7) & 0xff;
    result |= (choice & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

enum class Space { kGlobal, kShared, kParameter };

char* locate(const Instruction& instruction, const Warp& warp, Space space, int lane) {
  Word address = warp.registers[instruction.operands[0]][lane] + instruction.offset;
  const size_t size = instruction.width * instruction.bits / 8;
  if (address & (size - 1)) fail(instruction, "misaligned address");
  if (space == Space::kGlobal) return reinterpret_cast<char*>(address);
  const std::vector<char>& memory = space == Space::kShared ? shared : running->parameters;
  address = uint32_t(address);
  if (address + size > memory.size()) fail(instruction, "address out of range");
  return const_cast<char*>(&memory[address]);
}

// Only a barrier makes one thread's store visible to another. A vote does not.
void check_no_race(const Instruction& instruction, const Warp& warp, int lane, const void* place) {
  const Writer& writer = writers[static_cast<const char*>(place) - shared.data()];
  if (writer.block_barriers != warp.block_barriers) return;
  if (writer.warp != warp.index ||
      (writer.lane != lane && writer.warp_barriers == warp.warp_barriers)) {
    fail(instruction, "a race in shared memory");
  }
}

template <class Body>
void with_type(int bits, Body body) {
  if (bits == 64) return body(uint64_t{});
  if (bits == 32) return body(uint32_t{});
  return bits == 16 ? body(uint16_t{}) : body(uint8_t{});
}

Operation load(Space space) {
  return [=](const Instruction& instruction, Warp& warp) {
    const Extender extend(instruction);
    uintptr_t last_sector = 0;
    with_type(instruction.bits, [&](auto type) {
      for_lanes(warp.active, [&](int lane) {
        const auto* source =
            reinterpret_cast<decltype(type)*>(locate(instruction, warp, space, lane));
        for (int i = 0; i < instruction.width; ++i) {
          warp.registers[instruction.results[i]][lane] = extend(source[i]);
        }
        if (space == Space::kShared) check_no_race(instruction, warp, lane, source);
        if (space != Space::kGlobal) return;
        const uintptr_t sector = reinterpret_cast<uintptr_t>(source) / 32;
        controls.loaded_bytes += instruction.width * sizeof(type);
        controls.loaded_sectors += std::exchange(last_sector, sector) != sector;
      });
    });
  };
}

Operation store(Space space) {
  return [=](const Instruction& instruction, Warp& warp) {
    const void* neighbour_end = nullptr;
    with_type(instruction.bits, [&](auto type) {
      for_lanes(warp.active, [&](int lane) {
        auto* target = reinterpret_cast<decltype(type)*>(locate(instruction, warp, space, lane));
        for (int i = 0; i < instruction.width; ++i) {
          target[i] = warp.registers[instruction.operands[i + 1]][lane];
        }
        if (space == Space::kShared) {
          writers[reinterpret_cast<char*>(target) - shared.data()] = {
              warp.index, lane, warp.block_barriers, warp.warp_barriers};
        }
        if (space != Space::kGlobal || instruction.width * sizeof(type) != 16) return;
        ++controls.vector_stores;
        // Eight lanes fill a cache line.
        controls.scattered_stores += lane % 8 != 0 && neighbour_end != target;
        neighbour_end = target + instruction.width;
      });
    });
  };
}

// `update(held, operand, second operand)` gives the cell's new value.
template <class Update>
Operation atomic(Space space, Update update) {
  return [=](const Instruction& instruction, Warp& warp) {
    const Extender extend(instruction);
    with_type(instruction.bits, [&](auto type) {
      for_lanes(warp.active, [&](int lane) {
        auto& cell = *reinterpret_cast<decltype(type)*>(locate(instruction, warp, space, lane));
        const auto operand = [&](int i) -> int64_t {
          return extend(warp.registers[instruction.operands[i]][lane]);
        };
        warp.registers[instruction.results[0]][lane] =
            std::exchange(cell, update(int64_t(extend(cell)), operand(1), operand(2)));
      });
    });
  };
}

int64_t added(int64_t held, int64_t value, int64_t) { return Word(held) + Word(value); }
int64_t least(int64_t held, int64_t value, int64_t) { return std::min(held, value); }
int64_t swapped(int64_t held, int64_t expected, int64_t value) {
  return held == expected ? value : held;
}

void need_whole_warp(const Instruction& instruction, const Warp& warp, int mask_operand) {
  if (warp.active != kAllLanes ||
      uint32_t(warp.registers[instruction.operands[mask_operand]][0]) != kAllLanes) {
    fail(instruction, "the lanes of a warp diverged at a warp operation");
  }
}

template <class Verdict>
Operation vote(Verdict verdict) {
  return [=](const Instruction& instruction, Warp& warp) {
    need_whole_warp(instruction, warp, 1);
    const uint32_t ayes = lanes_where(warp.registers[instruction.operands[0]], 1);
    warp.registers[instruction.results[0]].fill(verdict(ayes));
  };
}

// `whole_warp` is the third operand's value when the warp is not cut into segments.
template <class Source>
Operation shuffle(uint32_t whole_warp, Source source) {
  return [=](const Instruction& instruction, Warp& warp) {
    need_whole_warp(instruction, warp, 3);
    const auto operand = [&](int i) -> Lanes& { return warp.registers[instruction.operands[i]]; };
    if (uint32_t(operand(2)[0]) != whole_warp) fail(instruction, "segments are not simulated");
    Lanes values, in_range;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      const unsigned from = source(lane, operand(1)[lane] % kLanes);
      in_range[lane] = from < kLanes;
      values[lane] = operand(0)[in_range[lane] ? from : lane];
    }
    write(warp, instruction.results[0], values);
    write(warp, instruction.results[1], in_range);
  };
}

template <class Combine>
Operation reduce(Combine combine) {
  return [=](const Instruction& instruction, Warp& warp) {
    need_whole_warp(instruction, warp, 1);
    const Lanes& values = warp.registers[instruction.operands[0]];
    const Extender extend(instruction);
    int64_t result = extend(values[0]);
    for (const Word value : values) result = combine(result, int64_t(extend(value)));
    warp.registers[instruction.results[0]].fill(result);
  };
}

#define FORMULA(expression) arithmetic([](const Operands& x) -> Word { return expression; })

// A GPU divides by zero without a trap, and lanes that are switched off hold anything.
const std::map<std::string, Operation> kOperations = {
    {"mov", FORMULA(x.a)},
    {"cvt", FORMULA(x.a)},
    {"cvta.global", FORMULA(x.a)},
    {"cvta.to.global", FORMULA(x.a)},
    {"cvta.param", FORMULA(x.a + Word(running->parameters.data()))},
    {"cvta.to.param", FORMULA(x.a - Word(running->parameters.data()))},
    {"cvta.shared", FORMULA(x.a + Word(shared.data()))},
    {"cvta.to.shared", FORMULA(x.a - Word(shared.data()))},
    {"add", FORMULA(x.a + x.b)},
    {"sub", FORMULA(x.a - x.b)},
    {"neg", FORMULA(-x.a)},
    {"abs", FORMULA(int64_t(x.a) < 0 ? -x.a : x.a)},
    {"mul.lo", FORMULA(x.a * x.b)},
    {"mul.wide", FORMULA(x.a * x.b)},
    {"mul.hi", FORMULA((unsigned __int128)x.wide(x.a) * x.wide(x.b) >> x.bits)},
    {"mad.lo", FORMULA(x.a * x.b + x.c)},
    {"mad.wide", FORMULA(x.a * x.b + x.c)},
    {"div", FORMULA(x.b ? x.wide(x.a) / x.wide(x.b) : -1)},
    {"rem", FORMULA(x.b ? x.wide(x.a) % x.wide(x.b) : -1)},
    {"min", FORMULA(x.less() ? x.a : x.b)},
    {"max", FORMULA(x.less() ? x.b : x.a)},
    {"and", FORMULA(x.a & x.b)},
    {"or", FORMULA(x.a | x.b)},
    {"xor", FORMULA(x.a ^ x.b)},
    {"not", FORMULA(~x.a)},
    {"shl", FORMULA(uint32_t(x.raw_b) < 64 ? x.a << uint32_t(x.raw_b) : 0)},
    {"shr", FORMULA(shift_right(x.a, uint32_t(x.raw_b), x.is_signed))},
    {"shf.l.wrap", FORMULA(funnel(x) << x.c % 32 >> 32)},
    {"shf.l.clamp", FORMULA(funnel(x) << clamped(x.c) >> 32)},
    {"shf.r.wrap", FORMULA(funnel(x) >> x.c % 32)},
    {"shf.r.clamp", FORMULA(funnel(x) >> clamped(x.c))},
    {"popc", FORMULA(__builtin_popcountll(x.a))},
    {"clz", FORMULA(leading_zeros(x))},
    {"bfind.shiftamt", FORMULA(x.a ? leading_zeros(x) : ~Word(0))},
    {"brev", FORMULA(reversed(x))},
    {"bfe", FORMULA(extract_field(x))},
    {"bfi", FORMULA(insert_field(x))},
    {"prmt", FORMULA(permute_bytes(x))},
    {"selp", FORMULA(x.c & 1 ? x.a : x.b)},
    {"setp.eq", FORMULA(x.a == x.b)},
    {"setp.ne", FORMULA(x.a != x.b)},
    {"setp.lt", FORMULA(x.less())},
    {"setp.ge", FORMULA(!x.less())},
    {"setp.le", FORMULA(x.less() | (x.a == x.b))},
    {"setp.gt", FORMULA(!x.less() & (x.a != x.b))},
    {"ld", load(Space::kGlobal)},
    {"ld.global", load(Space::kGlobal)},
    {"ld.global.nc", load(Space::kGlobal)},
    {"ld.shared", load(Space::kShared)},
    {"ld.param", load(Space::kParameter)},
    {"st", store(Space::kGlobal)},
    {"st.global", store(Space::kGlobal)},
    {"st.shared", store(Space::kShared)},
    {"atom.global.add", atomic(Space::kGlobal, added)},
    {"atom.global.min", atomic(Space::kGlobal, least)},
    {"atom.global.cas", atomic(Space::kGlobal, swapped)},
    {"atom.shared.add", atomic(Space::kShared, added)},
    {"vote.sync.ballot", vote([](uint32_t ayes) { return ayes; })},
    {"vote.sync.any", vote([](uint32_t ayes) { return ayes != 0; })},
    {"vote.sync.all", vote([](uint32_t ayes) { return ayes == kAllLanes; })},
    {"shfl.sync.idx", shuffle(31, [](unsigned, unsigned other) { return other; })},
    {"shfl.sync.bfly", shuffle(31, std::bit_xor<unsigned>())},
    {"shfl.sync.down", shuffle(31, std::plus<unsigned>())},
    {"shfl.sync.up", shuffle(0, std::minus<unsigned>())},
    {"redux.sync.or", reduce(std::bit_or<int64_t>())},
    {"redux.sync.max", reduce([](int64_t a, int64_t b) { return std::max(a, b); })},
    {"bar.warp.sync",
     [](const Instruction& at, Warp& warp) { need_whole_warp(at, warp, 0), ++warp.warp_barriers; }},
};

enum class Flow { kOnward, kBranch, kBarrier, kReturn };

const std::map<std::string, Flow> kFlows = {{"bra", Flow::kBranch},
                                            {"bra.uni", Flow::kBranch},
                                            {"bar.sync", Flow::kBarrier},
                                            {"ret", Flow::kReturn}};

struct Decoded : Instruction {
  Flow flow;
  const Operation* operation;
};

struct Kernel {
  std::vector<Decoded> code;
  std::vector<Word> constants;
  size_t registers, parameter_bytes;
};

std::map<const void*, Kernel> kernels;

// Runs the lanes that are furthest behind, until they part, end, or catch up with others.
// Returns whether the warp has come to a barrier.
bool advance(const Kernel& kernel, Warp& warp) {
  int32_t place = INT32_MAX, others = INT32_MAX;
  uint32_t group = 0;
  for_lanes(warp.unfinished, [&](int lane) { place = std::min(place, warp.places[lane]); });
  for_lanes(warp.unfinished, [&](int lane) {
    group |= uint32_t(warp.places[lane] == place) << lane;
    if (warp.places[lane] != place) others = std::min(others, warp.places[lane]);
  });
  const auto send = [&](uint32_t lanes, int32_t to) {
    for_lanes(lanes, [&](int lane) { warp.places[lane] = to; });
    group &= ~lanes;
  };
  while (group && place < others) {
    const Decoded& instruction = kernel.code[place];
    controls.instructions += instruction.weight > 0;
    controls.weighted_instructions += instruction.weight;
    warp.issued += instruction.weight;
    warp.active = group;
    if (instruction.guard >= 0) {
      warp.active &= lanes_where(warp.registers[instruction.guard], instruction.guard_value);
    }
    place = instruction.next;
    if (!warp.active) continue;
    switch (instruction.flow) {
      case Flow::kOnward:
        (*instruction.operation)(instruction, warp);
        break;
      case Flow::kBranch:
        if (warp.active == group) {
          place = instruction.target;
        } else {
          send(warp.active, instruction.target);
          others = std::min(others, instruction.target);
        }
        break;
      case Flow::kBarrier:
        if (warp.active != kAllLanes) fail(instruction, "the lanes diverged at a barrier");
        send(group, place);
        ++warp.block_barriers;
        return true;
      case Flow::kReturn:
        warp.unfinished &= ~warp.active;
        group &= ~warp.active;
    }
  }
  send(group, place);
  return false;
}

void start(const Kernel& kernel, Warp& warp, unsigned index) {
  warp.registers.resize(std::max(warp.registers.size(), kernel.registers));
  Lanes* next = &warp.registers[kThread];
  std::iota(next->begin(), next->end(), index * kLanes);
  for (const unsigned value :
       {blockIdx.x, blockIdx.y, blockIdx.z, gridDim.x, gridDim.y, gridDim.z, blockDim.x}) {
    (++next)->fill(value);
  }
  next = &warp.registers[kLane];
  std::iota(next->begin(), next->end(), 0);
  for (const Word value : kernel.constants) (++next)->fill(value);
  warp.places.fill(0);
  warp.unfinished = kAllLanes;
  warp.issued = warp.block_barriers = warp.warp_barriers = 0;
  warp.index = index;
}

}  // namespace

void run_ptx_block(const Launch& launch, Random& random) {
  const auto found = kernels.find(launch.kernel);
  if (found == kernels.end()) throw std::runtime_error("this kernel has no PTX");
  const Kernel& kernel = found->second;
  if (kernel.parameter_bytes != launch.parameters.size()) {
    throw std::runtime_error("the host and nvcc lay out the parameters differently");
  }
  running = &launch;
  shared.assign(launch.config.dynamicSmemBytes, char(random()));
  writers.assign(shared.size(), Writer());
  static Warp warps[1024 / kLanes];
  for (unsigned index = 0; index < blockDim.x / kLanes; ++index) start(kernel, warps[index], index);
  run_warps(random, [&](unsigned index) {
    Warp& warp = warps[index];
    while (warp.unfinished) {
      if (advance(kernel, warp)) return false;
    }
    controls.longest_warp = std::max(controls.longest_warp, warp.issued);
    return true;
  });
}

// Returns the first opcode that is not known, or null.
extern "C" __attribute__((visibility("default"))) const char* define_ptx_kernel(
    const void* source, const Instruction* code, int64_t length, const Word* constants,
    int64_t constant_count, int64_t registers, int64_t parameter_bytes) {
  Kernel kernel{
      {}, {constants, constants + constant_count}, size_t(registers), size_t(parameter_bytes)};
  for (const Instruction* instruction = code; instruction < code + length; ++instruction) {
    if (const auto flow = kFlows.find(instruction->name); flow != kFlows.end()) {
      kernel.code.push_back({*instruction, flow->second, nullptr});
    } else if (const auto known = kOperations.find(instruction->name); known != kOperations.end()) {
      kernel.code.push_back({*instruction, Flow::kOnward, &known->second});
    } else {
      return instruction->name;
    }
  }
  kernels[source] = std::move(kernel);
  return nullptr;
}

}  // namespace simulator
