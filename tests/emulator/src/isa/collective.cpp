// Instructions that lanes or warps run together: barriers, shuffles, votes and reductions.
#include "isa/instruction_set.h"
#include "machine/block.h"

namespace emulator {
namespace {

Register take_members(Decoder& decoder, Flow flow = Flow::kMembers) {
  decoder.require({"sync"});
  decoder.instruction.flow = flow;
  return decoder.instruction.members = decoder.source(kB32);
}

LaneMask members_of(const Warp& warp, Register members, int lane) {
  const LaneMask named = warp.get<LaneMask>(members, lane);
  if (!(named & lane_bit(lane))) throw Fault{"invalid member mask", hex(named) + " leaves out the lane itself", lane};
  return named & warp.live;
}

Action warp_barrier(Decoder& decoder) {
  return [members = take_members(decoder, Flow::kMembersAnywhere)](Warp& warp, LaneMask lanes) {
    while (lanes) {
      const LaneMask group = members_of(warp, members, first_lane(lanes));
      BlockOrder& order = warp.block.order;
      group == warp.live ? order.sync_warp(warp.index) : order.sync_lanes(warp.index, group);
      lanes &= ~group;
    }
  };
}

Action barrier(Decoder& decoder) {
  if (decoder.take("warp")) return warp_barrier(decoder);
  enum { kSync, kArrive, kReduce };
  enum { kCount, kAll, kAny };
  decoder.take("cta"), decoder.take("aligned");
  decoder.instruction.flow = Flow::kLiveLanes;
  const int kind = decoder.choose({"sync", "arrive", "red"});
  const bool reduces = kind == kReduce;
  const int reduction = reduces ? decoder.choose({"popc", "and", "or"}) : 0;
  const Register target = reduces ? decoder.target(decoder.type()) : Register{}, number = decoder.source(kB32);
  const Register threads = decoder.peek_operand(reduces) ? decoder.source(kB32) : decoder.constant(Block::kAllThreads);
  const Register vote = reduces ? decoder.source(kPred) : decoder.constant(0);

  return [=](Warp& warp, LaneMask lanes) {
    if (reduces) {
      warp.on_release = [=, &warp](Tally tally) {
        Row result;
        result.fill(reduction == kCount ? tally.votes
                    : reduction == kAll ? tally.votes == tally.threads
                                        : tally.votes > 0);
        warp.set(target, result, lanes);
      };
    }
    const int lane = first_lane(lanes);
    for (int other : each(lanes)) {
      if (warp.row(number)[other] != warp.row(number)[lane])
        throw Fault{"invalid barrier", "lanes disagree on its number", other};
    }
    warp.block.arrive(warp, warp.row(number)[lane], warp.row(threads)[lane], lanes & warp.true_lanes(vote),
                      kind != kArrive);
  };
}

Action shuffle(Decoder& decoder) {
  enum { kUp, kDown, kButterfly, kIndex };
  const int mode = decoder.choose({"up", "down", "bfly", "idx"});
  decoder.require({"b32"});
  const Register target = decoder.target(kB32);
  const std::optional<Register> in_range = decoder.paired_predicate();
  const Register value = decoder.source(kB32), selector = decoder.source(kB32), bounds = decoder.source(kB32);
  return [=, members = take_members(decoder)](Warp& warp, LaneMask lanes) {
    Row results{}, valid{};
    for (int lane : each(lanes)) {
      const int step = warp.row(selector)[lane] & 31, clamp = warp.row(bounds)[lane] & 31;
      const int segment = warp.row(bounds)[lane] >> 8 & 31, first = lane & segment, limit = first | (clamp & ~segment);
      int from = mode == kUp          ? lane - step
                 : mode == kDown      ? lane + step
                 : mode == kButterfly ? lane ^ step
                                      : first | (step & ~segment);
      valid[lane] = mode == kUp ? from >= limit : from <= limit;
      if (!valid[lane]) from = lane;
      results[lane] = members_of(warp, members, lane) & lane_bit(from) ? warp.row(value)[from] : kPoison;
    }
    warp.set(target, results, lanes);
    if (in_range) warp.set(*in_range, valid, lanes);
  };
}

// `result` gives one lane's answer from the source register and the lanes in its group.
template <class Result>
Action over_members(Decoder& decoder, const Type& source_type, Result result) {
  const Register target = decoder.target(kB32), source = decoder.source(source_type);
  return [=, members = take_members(decoder)](Warp& warp, LaneMask lanes) {
    Row results{};
    for (int lane : each(lanes)) results[lane] = result(warp, source, lane, members_of(warp, members, lane));
    warp.set(target, results, lanes);
  };
}

Action vote(Decoder& decoder) {
  const int mode = decoder.choose({"ballot", "all", "any", "uni"});
  decoder.choose({"b32", "pred"});
  return over_members(decoder, kPred, [=](Warp& warp, Register predicate, int, LaneMask group) {
    const LaneMask ayes = warp.true_lanes(predicate) & group;
    return std::array<uint32_t, 4>{ayes, ayes == group, ayes != 0, ayes == group || ayes == 0}[mode];
  });
}

Action reduce(Decoder& decoder) {
  const int operation = decoder.choose({"add", "min", "max", "and", "or", "xor"});
  const bool is_signed = decoder.choose({"s32", "u32", "b32"}) == 0;
  return over_members(decoder, kB32, [=](Warp& warp, Register source, int, LaneMask group) {
    const auto value = [&](int lane) -> int64_t {
      return is_signed ? int64_t{warp.get<int32_t>(source, lane)} : warp.get<uint32_t>(source, lane);
    };
    int64_t a = value(first_lane(group));
    for (int lane : each(group & (group - 1))) {
      const int64_t b = value(lane);
      a = std::array{a + b, std::min(a, b), std::max(a, b), a & b, a | b, a ^ b}[operation];
    }
    return a;
  });
}

Action match(Decoder& decoder) {
  decoder.require({"any"});
  const Type type = decoder.type();
  return over_members(decoder, type, [=](Warp& warp, Register source, int lane, LaneMask group) {
    const PerLane<uint64_t> values = warp.get_bits(source);
    LaneMask equal = 0;
    for (int other : each(group)) equal |= extend(values[other] ^ values[lane], type) ? 0 : lane_bit(other);
    return equal;
  });
}

// Which lane is elected is up to the hardware. The last is the least likely to be assumed.
Action elect(Decoder& decoder) {
  decoder.require_architecture(90);
  const Register target = decoder.target(kB32), elected = decoder.target(kPred);
  return [=, members = take_members(decoder)](Warp& warp, LaneMask lanes) {
    for (int lane : each(lanes)) {
      const int leader = std::bit_width(members_of(warp, members, lane)) - 1;
      warp.row(target)[lane] = leader, warp.row(elected)[lane] = lane == leader;
    }
  };
}

Action active_mask(Decoder& decoder) {
  decoder.require({"b32"});
  return [target = decoder.target(kB32)](Warp& warp, LaneMask lanes) {
    for (int lane : each(lanes)) warp.row(target)[lane] = lanes;
  };
}

}  // namespace

InstructionSet collective_instructions() {
  return {{"bar", barrier},  {"barrier", barrier}, {"shfl", shuffle}, {"vote", vote},
          {"redux", reduce}, {"match", match},     {"elect", elect},  {"activemask", active_mask}};
}

}  // namespace emulator
