//! Kernels for a B with contiguous rows, which they load as they lie.

use fearless_simd::prelude::*;

use super::super::SEGMENT;
use super::super::matrix::{Matrix, Sum, Vector};
use super::{ABREAST, Strip, TILE_ROWS, for_rows, tile_vectors};
use crate::simd::{Level, load_first, on_level, prefetch, prefetch_run};

/// Multiplies a strip whose B has contiguous rows, over part or all of one segment. Each panel meets all of A in turn.
///
/// # Safety
/// The strip has a row. Its elements of A, B and `resume` are readable, and those of `target` are this thread's to write,
/// and to read if `add` is set.
#[inline(never)]
pub(in crate::ops::matmul::cpu) unsafe fn multiply_by_rows<T: Sum>(level: Level, strip: &Strip<T>) {
    on_level!(level, simd => {
        let mut first = 0;
        while first < strip.rows {
            let left = strip.rows - first;
            let rows = if left < TILE_ROWS { left } else { left - left % TILE_ROWS };
            // SAFETY: these are some of the caller's rows.
            unsafe { for_rows!(rows, panels::<_, T>(simd, strip.rows(first, rows))) };
            first += rows;
        }
    });
}

/// # Safety
/// As for [`multiply_by_rows`].
#[inline(always)]
unsafe fn panels<S: Simd, T: Sum, const ROWS: usize>(simd: S, strip: Strip<T>) {
    let (lanes, widest) = (Vector::<S, T>::LEN, tile_vectors::<S>());
    // So few rows need more than a panel's chains to hide their latency. They get those where panels lie side by side.
    let may_join = const { ROWS <= 2 && tile_vectors::<S>() > 1 } && strip.b.batch_stride == (lanes * widest) as isize;
    let mut column = 0;
    while column < strip.columns {
        let b = strip.b.in_batch(column / (lanes * widest));
        // SAFETY: `b` has the columns from `column` on that a tile takes, and each vector has a column of the strip.
        column += unsafe {
            match (strip.columns - column).div_ceil(lanes) {
                8.. if const { ROWS == 1 } && may_join => tiles::<S, T, ROWS, 8>(simd, &strip, b, column),
                4.. if widest >= 4 || may_join => tiles::<S, T, ROWS, 4>(simd, &strip, b, column),
                3 if widest >= 3 || may_join => tiles::<S, T, ROWS, 3>(simd, &strip, b, column),
                2.. if const { tile_vectors::<S>() >= 2 } => tiles::<S, T, ROWS, 2>(simd, &strip, b, column),
                _ => tiles::<S, T, ROWS, 1>(simd, &strip, b, column),
            }
        };
    }
}

/// All the strip's rows times the panel `b`, which starts at `column`. Returns the width of the tiles.
///
/// # Safety
/// As for [`multiply_by_rows`], and the last of the vectors has a column of the strip.
#[inline(always)]
unsafe fn tiles<S: Simd, T: Sum, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    strip: &Strip<T>,
    b: Matrix<T>,
    column: usize,
) -> usize {
    let lanes = Vector::<S, T>::LEN;
    for k in strip.b_ahead.0..strip.b_ahead.0 + strip.b_ahead.1 {
        prefetch_run(b.at(k, 0), VECTORS * lanes);
    }
    let last = strip.columns - column - (VECTORS - 1) * lanes;
    // Only the tallest tile is ever repeated.
    for index in 0..if ROWS == TILE_ROWS { (strip.rows / ROWS).max(1) } else { 1 } {
        let rows = strip.rows(index * ROWS, strip.rows.clamp(ROWS.max(2) - 1, ROWS));
        if rows.prefetch {
            // A few lines before each tile: more at once would wait for the cache's miss buffers.
            for row in 0..ROWS {
                if column < rows.depth {
                    prefetch_run(rows.a.at(ROWS + row, column), VECTORS * lanes);
                }
                prefetch_run(rows.target.at(row, column), VECTORS * lanes);
            }
        }
        // SAFETY: the last vector stops at the strip's last column. Whole tiles have a call with a constant width.
        unsafe {
            match last >= lanes {
                true => tile::<S, T, ROWS, VECTORS>(simd, &rows, b, column, lanes),
                false => tile::<S, T, ROWS, VECTORS>(simd, &rows, b, column, last),
            }
        }
    }
    VECTORS * lanes
}

/// # Safety
/// As for [`tiles`], with at most `ROWS` rows. The last vector has `last` columns of the strip.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn tile<S: Simd, T: Sum, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    strip: &Strip<T>,
    b: Matrix<T>,
    column: usize,
    last: usize,
) {
    let lanes = Vector::<S, T>::LEN;
    let zero = Vector::<S, T>::splat(simd, T::default());
    let mut chains = [[zero; VECTORS]; ROWS];
    let mut counts = [lanes; VECTORS];
    counts[VECTORS - 1] = last;
    // SAFETY: rows are clamped to the strip's, k is below its depth, and `counts` stops at its last column.
    unsafe {
        if let Some(resume) = strip.resume {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let source = resume.at(strip.clamp(row), 0).add(column + vector * lanes);
                    chains[row][vector] = load_first(simd, source, counts[vector]);
                }
            }
        }
        for k in 0..strip.depth {
            let mut right = [zero; VECTORS];
            for vector in 0..VECTORS {
                right[vector] = load_first(simd, b.at(k, 0).add(vector * lanes), counts[vector]);
            }
            for row in 0..ROWS {
                let left = Vector::<S, T>::splat(simd, *strip.a.at(strip.clamp(row), k));
                for vector in 0..VECTORS {
                    chains[row][vector] = left.mul_add_precise(right[vector], chains[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                strip.deliver(simd, chains[row][vector], row, column + vector * lanes, counts[vector]);
            }
        }
    }
}

/// As [`multiply_by_rows`], over [`ABREAST`] whole segments side by side, since a lone vector of chains would wait at
/// each step.
///
/// # Safety
/// As for [`multiply_by_rows`], with one row and at most a vector of columns.
#[inline(never)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the chains in registers")]
pub(in crate::ops::matmul::cpu) unsafe fn multiply_abreast<T: Sum>(level: Level, strip: &Strip<T>) {
    #[inline(always)]
    unsafe fn on<S: Simd, T: Sum>(simd: S, strip: Strip<T>) {
        let mut chains = [Vector::<S, T>::splat(simd, T::default()); ABREAST];
        for step in 0..SEGMENT {
            if strip.prefetch {
                // The streams are too short for the processor to follow, so the next ones are fetched as one.
                prefetch(strip.b.at(ABREAST * (SEGMENT + step), 0));
                prefetch(strip.b.at(ABREAST * (SEGMENT + step) + ABREAST / 2, 0));
            }
            for segment in 0..ABREAST {
                let k = segment * SEGMENT + step;
                // SAFETY: `k` is in one of the strip's segments, and the load stops at its last column.
                let (left, right) = unsafe {
                    (*strip.a.at(0, k), load_first::<S, Vector<S, T>>(simd, strip.b.at(k, 0), strip.columns))
                };
                chains[segment] = right.mul_add_precise(left, chains[segment]);
            }
        }
        for segment in 0..ABREAST {
            // SAFETY: the columns are the strip's, and earlier segments have been delivered.
            unsafe { strip.for_segment(segment).deliver(simd, chains[segment], 0, 0, strip.columns) };
        }
    }
    // SAFETY: the caller's promise.
    on_level!(level, simd => unsafe { on(simd, *strip) });
}
