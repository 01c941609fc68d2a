//! Copies part of an operand into the row-major, full-width form that the kernels read.

use fearless_simd::prelude::*;

use super::matrix::{Matrix, Stored};
use crate::simd::{Level, MAX_LANES, on_level, prefetch, store, transpose};

type Vector<S, E> = <<E as Stored>::Sum as SimdFloatElement>::Native<S>;

/// Rows of one panel copied before the next panel's: few enough streams for the hardware prefetcher to follow.
const BAND: usize = 8;

/// Copies `rows` by `columns` of `source` to `target`, as panels that are `target.row_stride` wide (a whole number of
/// vectors) and lie `target.batch_stride` apart.
///
/// # Safety
/// Both matrices must be valid, and must not overlap.
#[inline(never)]
pub(super) unsafe fn pack<E: Stored>(level: Level, source: Matrix<E>, size: [usize; 2], target: Matrix<E::Sum>) {
    let [rows, columns] = size;
    let width = target.row_stride as usize;
    let by_columns = source.row_stride == 1 && source.column_stride != 1;
    let band = if by_columns { rows } else { BAND };
    on_level!(level, simd => {
        for row in (0..rows).step_by(band) {
            for (panel, column) in (0..columns).step_by(width).enumerate() {
                let (source, target) = (source.starting_at(row, column), target.in_batch(panel).starting_at(row, 0));
                let size = [band.min(rows - row), width.min(columns - column)];
                // SAFETY: these are parts of the caller's matrices.
                unsafe {
                    let done = if by_columns { pack_squares(simd, source, size, target) } else { 0 };
                    pack_rows(simd, source.starting_at(done, 0), [size[0] - done, size[1]], target.starting_at(done, 0));
                }
            }
        }
    });
}

#[inline(always)]
unsafe fn pack_rows<S: Simd, E: Stored>(simd: S, source: Matrix<E>, size: [usize; 2], target: Matrix<E::Sum>) {
    let ([rows, columns], lanes) = (size, Vector::<S, E>::LEN);
    let whole = if source.column_stride == 1 { columns / lanes } else { 0 };
    for row in 0..rows {
        // SAFETY: reads stay within `size`, and writes within the row's last vector.
        unsafe {
            let (from, to) = (source.at(row, 0), target.at(row, 0));
            for vector in 0..whole {
                prefetch(source.at(row + BAND, 0).wrapping_add(vector * lanes));
                store(load_widened(simd, from.add(vector * lanes)), to.add(vector * lanes));
            }
            for column in whole * lanes..columns {
                to.add(column).write((*source.at(row, column)).widen());
            }
        }
    }
}

/// Packs a source with contiguous columns, as far as whole vectors of them go. Returns the number of rows done.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the square in registers")]
unsafe fn pack_squares<S: Simd, E: Stored>(
    simd: S,
    source: Matrix<E>,
    size: [usize; 2],
    target: Matrix<E::Sum>,
) -> usize {
    let ([rows, columns], lanes) = (size, Vector::<S, E>::LEN);
    for column in (0..columns.div_ceil(lanes)).map(|square| square * lanes) {
        for row in (0..rows / lanes).map(|square| square * lanes) {
            let mut square = [Vector::<S, E>::splat(simd, E::Sum::default()); MAX_LANES];
            // SAFETY: reads stay within `size`, and writes within each row's last vector.
            unsafe {
                for lane in 0..lanes {
                    if column + lane < columns {
                        prefetch(source.at(row, column + lanes + lane));
                        square[lane] = load_widened(simd, source.at(row, column + lane));
                    }
                }
                transpose(&mut square);
                for lane in 0..lanes {
                    store(square[lane], target.at(row + lane, 0).add(column));
                }
            }
        }
    }
    rows / lanes * lanes
}

#[inline(always)]
unsafe fn load_widened<S: Simd, E: Stored>(simd: S, source: *const E) -> Vector<S, E> {
    let mut vector = Vector::<S, E>::splat(simd, E::Sum::default());
    // SAFETY: the caller vouches for one vector's worth of elements.
    E::widen_slice(simd, unsafe { std::slice::from_raw_parts(source, Vector::<S, E>::LEN) }, vector.as_mut_slice());
    vector
}
