//! Float16 and bfloat16 operands that Hopper's copy engine reads where they lie, with no packing.

use ulpine_kernel::hopper::MmaLayout;

use super::super::product::Matrices;
use crate::device::Args;

/// Where the product reads an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Reading {
    Packed,
    /// In the caller's memory, where each line's values are neighbours.
    AlongK,
    /// In the caller's memory, where the lines are neighbours.
    AcrossK,
}

impl Reading {
    /// The best way to read a 16-bit operand of `count` lines, which are the rows of `lines`, against `others`.
    pub(super) fn of(lines: &Matrices, count: usize, others: usize) -> Reading {
        // Rows that start in the middle of a 32-byte sector are slow to copy, and packing pays if many tiles would.
        let multiple = if others >= 2048 && count >= 1024 { 16 } else { 8 };
        // Strides are multiples of 16 bytes below 2^40, and 0 only where there is nothing to step to.
        let suits = |stride: i64| (1..1 << 39).contains(&stride) && stride % multiple == 0;
        match (lines.row_stride, lines.column_stride) {
            _ if !lines.address.is_multiple_of(16) => Reading::Packed,
            _ if lines.batch_stride != 0 && !suits(lines.batch_stride) => Reading::Packed,
            (stride, 1) if suits(stride) || count == 1 => Reading::AlongK,
            (1, stride) if suits(stride) => Reading::AcrossK,
            _ => Reading::Packed,
        }
    }

    /// How the operand's boxes lie in a stage, unless it is packed.
    pub(super) fn layout(self) -> Option<MmaLayout> {
        match self {
            Reading::Packed => None,
            Reading::AlongK => Some(MmaLayout::BoxesAlongK),
            Reading::AcrossK => Some(MmaLayout::BoxesAcrossK),
        }
    }

    /// The place or the size of a box, given along K and along the lines, as its column and its row.
    pub(super) fn oriented<T>(self, k: T, line: T) -> [T; 2] {
        if self == Reading::AcrossK { [line, k] } else { [k, line] }
    }

    /// Pushes the arguments of a map for a batch of products, each with `count` lines, unless the operand is packed.
    pub(super) fn push(self, lines: &Matrices, [batch, count, k]: [usize; 3], args: &mut Args) {
        if self != Reading::Packed {
            let ([columns, rows], [_, row_stride]) =
                (self.oriented(k, count), self.oriented(lines.column_stride, lines.row_stride));
            let matrices = if lines.batch_stride == 0 { 1 } else { batch };
            args.pointer(lines.address).value(columns as u32).value(rows as u32).value(matrices as u32);
            args.value(2 * row_stride as u64).value(2 * lines.batch_stride as u64);
        }
    }
}
