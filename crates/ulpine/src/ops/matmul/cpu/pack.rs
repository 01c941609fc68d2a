//! Copies part of an operand into the row-major, full-width form that the kernels read.

use fearless_simd::prelude::*;

use super::matrix::{Matrix, Stored, Vector};
use crate::simd::{Level, MAX_LANES, on_level, prefetch, store, transpose};

/// Rows of one panel copied before the next panel's: few enough streams for the hardware prefetcher to follow.
const BAND: usize = 8;

/// Copies `rows` by `columns` of `source` to `target`, as panels that are `target.row_stride` wide (a whole number of
/// vectors) and lie `target.batch_stride` apart.
///
/// # Safety
/// Those elements of `source` are readable. The panels are this thread's to write, to the end of each row's last vector.
#[inline(never)]
pub(super) unsafe fn pack<E: Stored>(level: Level, source: Matrix<E>, size: [usize; 2], target: Matrix<E::Sum>) {
    let [rows, columns] = size;
    let width = target.row_stride as usize;
    let by_columns = source.row_stride == 1 && source.column_stride != 1 && rows > 1;
    let band = if by_columns { rows } else { BAND };
    on_level!(level, simd => {
        for row in (0..rows).step_by(band) {
            for (panel, column) in (0..columns).step_by(width).enumerate() {
                let (source, target) = (source.starting_at(row, column), target.in_batch(panel).starting_at(row, 0));
                let size = [band.min(rows - row), width.min(columns - column)];
                // SAFETY: this is a band of one of the caller's panels, and `by_columns` is what `pack_squares` needs.
                unsafe {
                    if by_columns { pack_squares(simd, source, size, target) } else { pack_rows(simd, source, size, target) }
                }
            }
        }
    });
}

/// # Safety
/// As for [`pack`], with one panel.
#[inline(always)]
unsafe fn pack_rows<S: Simd, E: Stored>(simd: S, source: Matrix<E>, size: [usize; 2], target: Matrix<E::Sum>) {
    let ([rows, columns], lanes) = (size, Vector::<S, E>::LEN);
    let whole = if source.column_stride == 1 { columns / lanes } else { 0 };
    for row in 0..rows {
        // SAFETY: reads stay within `size`, and writes within the row's last vector.
        unsafe {
            let (from, to) = (source.at(row, 0), target.at(row, 0));
            for column in (0..whole).map(|vector| vector * lanes) {
                prefetch(source.at(row + BAND, 0).wrapping_add(column));
                store(E::load(simd, from.add(column), lanes), to.add(column));
            }
            for column in (whole..columns.div_ceil(lanes)).map(|vector| vector * lanes) {
                store(source.starting_at(row, column).load(simd, columns - column), to.add(column));
            }
        }
    }
}

/// # Safety
/// As for [`pack`], with one panel, and a source whose columns are contiguous.
#[inline(always)]
unsafe fn pack_squares<S: Simd, E: Stored>(simd: S, source: Matrix<E>, size: [usize; 2], target: Matrix<E::Sum>) {
    let ([rows, columns], lanes) = (size, Vector::<S, E>::LEN);
    for column in (0..columns.div_ceil(lanes)).map(|square| square * lanes) {
        for row in (0..rows.div_ceil(lanes)).map(|square| square * lanes) {
            let (source, target) = (source.starting_at(row, column), target.starting_at(row, column));
            // SAFETY: the square is cut off at the last row and column. Whole ones have a call with a constant height.
            unsafe {
                match rows - row >= lanes {
                    true => pack_square(simd, source, [lanes, columns - column], target),
                    false => pack_square(simd, source, [rows - row, columns - column], target),
                }
            }
        }
    }
}

/// # Safety
/// As for [`pack_squares`]. No more rows or columns are used than a vector has lanes.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the square in registers")]
unsafe fn pack_square<S: Simd, E: Stored>(simd: S, source: Matrix<E>, size: [usize; 2], target: Matrix<E::Sum>) {
    let ([rows, columns], lanes) = (size, Vector::<S, E>::LEN);
    let mut square = [Vector::<S, E>::splat(simd, E::Sum::default()); MAX_LANES];
    for lane in 0..lanes {
        if lane < columns {
            prefetch(source.at(0, lanes + lane));
            // SAFETY: this column has `rows` contiguous elements.
            square[lane] = unsafe { E::load(simd, source.at(0, lane), rows) };
        }
    }
    transpose(&mut square);
    for lane in 0..lanes {
        if lane < rows {
            // SAFETY: this row of the panel has room for a whole vector.
            unsafe { store(square[lane], target.at(lane, 0)) };
        }
    }
}
