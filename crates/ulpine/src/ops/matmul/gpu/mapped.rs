//! Float16 and bfloat16 operands that the Hopper pipeline reads where they lie, with no packing.

use ulpine_kernel::hopper::{Mapped, MmaLayout};
use ulpine_kernel::ir::TensorMap;
use ulpine_kernel::prelude::*;

use super::super::product::Matrices;
use super::params::MatricesParam;
use crate::device::Args;

/// Where the product reads an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Reading {
    Packed,
    /// In the caller's memory, where each line's values are neighbours.
    AlongK,
    /// In the caller's memory, where the lines are neighbours.
    AcrossK,
    /// In the caller's memory, by ordinary loads, which take any strides and alignment.
    Gathered {
        along_k: bool,
    },
}

impl Reading {
    /// The copy engine's way to read a 16-bit operand of `count` lines, which are the rows of `lines`.
    pub(super) fn of(lines: &Matrices, count: usize) -> Reading {
        // Strides are multiples of 16 bytes below 2^40, and 0 only where there is nothing to step to.
        let suits = |stride: i64| (1..1 << 39).contains(&stride) && stride % 8 == 0;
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
            Reading::AlongK | Reading::Gathered { along_k: true } => Some(MmaLayout::BoxesAlongK),
            Reading::AcrossK | Reading::Gathered { along_k: false } => Some(MmaLayout::BoxesAcrossK),
        }
    }

    /// The place or the size of a box, given along K and along the lines, as its column and its row.
    pub(super) fn oriented<T>(self, k: T, line: T) -> [T; 2] {
        if self.layout() == Some(MmaLayout::BoxesAcrossK) { [line, k] } else { [k, line] }
    }

    pub(super) fn is_mapped(self) -> bool {
        matches!(self, Reading::AlongK | Reading::AcrossK)
    }

    /// Whether the copy engine reads `lines`, and meets rows that start in the middle of a 32-byte sector.
    pub(super) fn straddles(self, lines: &Matrices) -> bool {
        let [_, row_stride] = self.oriented(lines.column_stride, lines.row_stride);
        self.is_mapped() && !(lines.address.is_multiple_of(32) && row_stride % 16 == 0)
    }

    pub(super) fn is_gathered(self) -> bool {
        matches!(self, Reading::Gathered { .. })
    }

    /// Pushes a [`Source`] for a batch of products, each with `count` lines.
    pub(super) fn push(self, lines: &Matrices, [batch, count, k]: [usize; 3], args: &mut Args) {
        let ([columns, rows], [column_stride, row_stride]) =
            (self.oriented(k, count), self.oriented(lines.column_stride, lines.row_stride));
        match self {
            Reading::Packed => {}
            Reading::Gathered { .. } => {
                MatricesParam::push(&Matrices { row_stride, column_stride, ..*lines }, args);
                args.value(columns as u32).value(rows as u32);
            }
            Reading::AlongK | Reading::AcrossK => {
                let matrices = if lines.batch_stride == 0 { 1 } else { batch };
                args.pointer(lines.address).value(columns as u32).value(rows as u32).value(matrices as u32);
                args.value(2 * row_stride as u64).value(2 * lines.batch_stride as u64);
            }
        }
    }
}

/// A [`Reading`] inside the kernel.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Packed,
    Mapped(Mapped),
    Gathered(Gathered),
}

impl Source {
    pub(super) fn declare(reading: Reading, dtype: DType) -> Source {
        match reading {
            Reading::Packed => Source::Packed,
            Reading::AlongK | Reading::AcrossK => Source::Mapped(Mapped::declare("lines")),
            Reading::Gathered { .. } => Source::Gathered(Gathered {
                matrices: MatricesParam::declare("lines", dtype),
                size: ["columns", "rows"].map(param),
            }),
        }
    }
}

/// Matrices whose boxes a warpgroup copies as the copy engine would. A warp moves a row at a time.
#[derive(Clone, Copy)]
pub(super) struct Gathered {
    matrices: MatricesParam,
    size: [Val<u32>; 2],
}

/// The rows of a box that each warp moves.
const ROWS: u32 = TensorMap::BOX / 4;

impl Gathered {
    /// Starts reading this thread's pairs of the box whose first column, row and matrix are `corner`.
    pub(super) fn read(&self, [column, row, matrix]: [Val<u32>; 3]) -> Vec<[Val<Untyped>; 2]> {
        let Gathered { matrices, size: [columns, rows] } = *self;
        let (column, row) = (column + lane_index() * 2, row + warp_index() * ROWS);
        let (first, zero) = (matrices.at(matrix, row, column), constant_of(matrices.first.dtype(), 0));
        let [even, odd] = [0, 1].map(|j| {
            let rows_left = select((column + j).lt(columns), (rows - row).cast::<i32>(), 0);
            let first = first.at(matrices.column_stride * i64::from(j));
            let places = std::iter::successors(Some(first), |place| Some(place.at(matrices.row_stride)));
            Vec::from_iter(
                (0..ROWS as i32).zip(places).map(|(i, place)| place.load_if(rows_left.gt(i), zero, Access::ReadOnly)),
            )
        });
        even.into_iter().zip(odd).map(<[_; 2]>::from).collect()
    }

    /// Writes what was [read](Self::read) to the box at `to`.
    pub(super) fn write(pairs: &[[Val<Untyped>; 2]], to: Shared<Untyped>) {
        const ROW_BYTES: u32 = 2 * TensorMap::BOX;
        let rows = to.cast_pointer::<u8>().at(warp_index() * (ROWS * ROW_BYTES));
        for (start, pair) in (0..).step_by(ROW_BYTES as usize).zip(pairs) {
            let place = (lane_index() * 4) ^ TensorMap::swizzled(start) as u32;
            rows.at(place).cast_pointer_to(to.dtype()).store_vector(pair, Access::Plain);
        }
    }
}
