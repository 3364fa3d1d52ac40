// `proj_size`: one more product, which narrows a cell's output before it is carried on.
#pragma once

#include "cells/layout.h"

namespace rnnfuse {

template <class Cell>
struct Projected {
  // The projection takes the first free slot of each table.
  static constexpr int kH = 0;
  static constexpr int kLast = Cell::layout().stages;
  static constexpr int kOperand = Cell::layout().operands;
  static constexpr int kMap = Cell::layout().maps;
  static constexpr int kWideH = Cell::layout().tape;
  static constexpr int kAdjoint = Cell::layout().adjoints;

  static constexpr Layout layout() {
    Layout cell = Cell::layout();
    for (int m = 0; m < cell.maps; ++m) cell.map[m].narrow_operand = true;
    cell.add_map({1, kLast - 1, kOperand, kAdjoint, false, /*narrow_result=*/true});
    cell.tape_operand(kOperand, kWideH);
    ++cell.stages, ++cell.operands, ++cell.tape, ++cell.adjoints;
    return cell;
  }

  template <int kStage, class Unit>
  static RNNFUSE_INLINE void forward(Unit& unit) {
    if constexpr (kStage == kLast) {
      unit.set_state(kH, unit.product(kMap));
    } else {
      Cell::template forward<kStage>(unit);
    }
    if constexpr (kStage == kLast - 1) {
      unit.feed(kOperand, unit.state(kH));
      unit.save(kWideH, unit.state(kH));
    }
  }

  template <int kStage, class Unit>
  static RNNFUSE_INLINE void backward(Unit& unit) {
    if constexpr (kStage == kLast - 1) {
      unit.set_grad(kH, unit.operand_grad(kOperand));
      unit.refeed(kOperand, unit.saved(kWideH));
    }
    if constexpr (kStage == kLast) {
      unit.emit(kAdjoint, unit.grad(kH));
    } else {
      Cell::template backward<kStage>(unit);
    }
  }
};

}  // namespace rnnfuse
