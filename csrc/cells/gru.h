// The GRU in both variants: torch.nn.GRU's, which resets after the candidate's product, and the
// original, which resets before it and so needs two dependent products.
#pragma once

#include "cells/tape.h"

namespace rnnfuse {

template <bool kResetAfter>
struct Gru {
  enum Gate { kR, kZ, kN, kGates };  // numbers the inputs, maps, adjoints and first tape slots
  enum Operand { kH, kResetH };      // kH is also the only state
  enum Vectors { kBiasIh = 0, kBiasHh = kGates };
  enum Tape { kOldH = kGates, kRecurrentN };
  // Where the gradient of W_hn's result goes. Resetting after, it differs from the input's.
  static constexpr int kDRecurrentN = kResetAfter ? kGates : kN;
  static constexpr int kLast = kResetAfter ? 1 : 2;

  static constexpr Layout layout() {
    Layout cell{/*stages=*/kLast + 1,
                /*inputs=*/kGates,
                /*states=*/1,
                /*operands=*/kResetAfter ? 1 : 2,
                /*tape=*/(kResetAfter ? kRecurrentN : kOldH) + 1,
                /*adjoints=*/kDRecurrentN + 1};
    cell.add_map({0, 0, kH, kR});
    cell.add_map({0, 0, kH, kZ});
    cell.add_map({0, kLast - 1, kResetAfter ? kH : kResetH, kDRecurrentN});
    cell.add_vectors(0, kGates, kR);
    cell.add_vectors(1, 2, kR);
    cell.add_vectors(1, 1, kDRecurrentN);
    return cell;
  }

  template <class Unit>
  static RNNFUSE_INLINE auto preactivation(Unit& unit, int gate) {
    auto bias = unit.vector(kBiasIh + gate) + unit.vector(kBiasHh + gate);
    return (unit.input(gate) + bias) + unit.product(gate);
  }

  template <class Unit>
  static RNNFUSE_INLINE auto reset_gate(Unit& unit) {
    auto r = sigmoid(preactivation(unit, kR));
    save_gate(unit, kR, r);
    return r;
  }

  // What the new state is mixed from. The gap is h - n.
  template <class V>
  struct Mix {
    V z, n, h, gap;
  };

  // Where h is close to n, as when both saturate, rounding h to 16 bits would leave nothing of the
  // gap. The gap then takes h's slot, and z's spare sign bit says so.
  template <class Unit, class V>
  static RNNFUSE_INLINE void save_mix(Unit& unit, V z, V n, V h) {
    if constexpr (kNarrowTape<Unit>) {
      V lead = abs(h - n) * 4 - abs(h);
      z = lanewise([](auto z, auto lead) { return with_sign_of(z, lead); }, z, lead);
      h = if_negative(z, h - n, h);
    }
    save_gate(unit, kZ, z);
    save_gate(unit, kN, n);
    unit.save(kOldH, h);
  }

  template <class Unit>
  static RNNFUSE_INLINE auto saved_mix(Unit& unit) {
    auto z = saved_gate(unit, kZ), n = saved_gate(unit, kN), kept = unit.saved(kOldH);
    Mix<decltype(z)> mix{z, n, kept, kept - n};
    if constexpr (kNarrowTape<Unit>) {
      mix = {abs(z), n, if_negative(z, n + kept, kept), if_negative(z, kept, kept - n)};
    }
    return mix;
  }

  template <class Unit>
  static RNNFUSE_INLINE auto candidate(Unit& unit) {
    if constexpr (kResetAfter) {
      auto recurrent = unit.product(kN) + unit.vector(kBiasHh + kN);
      save_unbounded(unit, kRecurrentN, recurrent);
      return tanh(unit.input(kN) + unit.vector(kBiasIh + kN) + reset_gate(unit) * recurrent);
    } else {
      return tanh(preactivation(unit, kN));
    }
  }

  template <int kStage, class Unit>
  static RNNFUSE_INLINE void forward(Unit& unit) {
    auto h = unit.state(kH);
    if constexpr (kStage == 0) {
      unit.feed(kH, unit.dropped(h));
    } else if constexpr (kStage < kLast) {
      unit.feed(kResetH, reset_gate(unit) * unit.dropped(h));
    } else {
      auto z = sigmoid(preactivation(unit, kZ)), n = candidate(unit);
      unit.set_state(kH, n + z * (h - n));
      save_mix(unit, z, n, h);
    }
  }

  template <int kStage, class Unit>
  static RNNFUSE_INLINE void backward(Unit& unit) {
    auto [z, n, h, gap] = saved_mix(unit);
    auto r = saved_gate(unit, kR), dh = unit.grad(kH);
    if constexpr (kStage == kLast) {
      auto dn = dh * ((1 - z) * (1 - n * n));
      unit.emit(kZ, dh * (gap * z * (1 - z)));
      unit.emit(kN, dn);
      if constexpr (kResetAfter) {
        unit.emit(kR, dn * (saved_unbounded(unit, kRecurrentN) * r * (1 - r)));
        unit.emit(kDRecurrentN, dn * r);
      }
      unit.set_grad(kH, dh * z);
    } else if constexpr (kStage > 0) {
      auto d_reset = unit.dropped(unit.operand_grad(kResetH));
      unit.emit(kR, d_reset * (h * r * (1 - r)));
      unit.set_grad(kH, dh + d_reset * r);
      unit.refeed(kResetH, r * unit.dropped(h));
    } else {
      unit.set_grad(kH, dh + unit.dropped(unit.operand_grad(kH)));
      unit.refeed(kH, unit.dropped(h));
    }
  }
};

}  // namespace rnnfuse
