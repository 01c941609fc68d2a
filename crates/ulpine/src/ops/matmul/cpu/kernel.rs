//! The register kernels. In each of them a lane holds one chain of FMAs, in ascending k.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;

use super::SEGMENT;
use super::matrix::{Matrix, Sum};
use crate::simd::{LINE_BYTES, Level, MAX_LANES, load_first, on_level, prefetch, store_first, transpose};

type Vector<S, T> = <T as SimdFloatElement>::Native<S>;

/// Rows of a register tile. Six by four vectors fill 32 registers, and six by two fill 16.
pub(super) const TILE_ROWS: usize = 6;

/// How far ahead each column of B is fetched: there are too many at once for the hardware prefetcher.
const AHEAD_BYTES: usize = 512;

/// Columns that lie a multiple of this apart overfill sets of the first-level cache.
const COLLIDING_BYTES: usize = 2048;

const fn tile_vectors<S: Simd>() -> usize {
    match <S::u8s as SimdBase<S>>::LEN {
        64 => 4,
        _ if cfg!(target_arch = "aarch64") => 4,
        32 => 2,
        // No FMA instruction: emulating one takes every register.
        _ => 1,
    }
}

/// The lanes of a vector of `T`, and the columns of a register tile.
pub(super) fn widths<T: Sum>(level: Level) -> (usize, usize) {
    fn on<S: Simd, T: Sum>(_: S) -> (usize, usize) {
        (Vector::<S, T>::LEN, Vector::<S, T>::LEN * tile_vectors::<S>())
    }
    on_level!(level, simd => on::<_, T>(simd))
}

/// Up to [`TILE_ROWS`] rows of A times some columns of B, over part or all of one segment.
#[derive(Clone, Copy)]
pub(super) struct Strip<T> {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) depth: usize,
    pub(super) a: Matrix<T>,
    /// Cut into panels as wide as a register tile, which lie `batch_stride` apart.
    pub(super) b: Matrix<T>,
    /// The chains so far, if the segment was begun by an earlier call.
    pub(super) resume: Option<Matrix<T>>,
    /// Has contiguous rows.
    pub(super) target: Matrix<T>,
    /// Whether the chains are added to `target`, or replace it.
    pub(super) add: bool,
    /// Whether to fetch ahead into the cache: the target and the next rows of A, or else B's contiguous columns.
    pub(super) prefetch: bool,
    /// The first and the number of rows of B to fetch likewise.
    pub(super) b_ahead: (usize, usize),
}

/// Calls `$kernel` with the least row count that is compiled and covers the strip. Spare rows repeat the last one.
macro_rules! for_rows {
    ($rows:expr, $kernel:ident::<$($before:tt),*>$arguments:tt) => {
        match $rows {
            1 => $kernel::<$($before,)* 1>$arguments,
            2 => $kernel::<$($before,)* 2>$arguments,
            3 | 4 => $kernel::<$($before,)* 4>$arguments,
            _ => $kernel::<$($before,)* TILE_ROWS>$arguments,
        }
    };
}

/// Multiplies a strip whose B has contiguous rows.
///
/// # Safety
/// The strip's matrices must be valid.
#[inline(never)]
pub(super) unsafe fn multiply_by_rows<T: Sum>(level: Level, strip: &Strip<T>) {
    // SAFETY: the caller's promise.
    on_level!(level, simd => unsafe { for_rows!(strip.rows, tiles::<_, T>(simd, *strip)) });
}

#[inline(always)]
unsafe fn tiles<S: Simd, T: Sum, const ROWS: usize>(simd: S, strip: Strip<T>) {
    let (lanes, widest) = (Vector::<S, T>::LEN, tile_vectors::<S>());
    let line = LINE_BYTES / size_of::<T>();
    let mut fetched = 0;
    for panel in 0..strip.columns.div_ceil(lanes * widest) {
        let (b, column) = (strip.b.in_batch(panel), panel * lanes * widest);
        if strip.prefetch {
            // A few lines before each tile: more at once would wait for the cache's miss buffers.
            let until = strip.depth.min(fetched + (lanes * widest).max(line));
            for row in 0..ROWS {
                (fetched..until).step_by(line).for_each(|k| prefetch(strip.a.at(ROWS + row, k)));
                (0..lanes * widest).step_by(line).for_each(|offset| prefetch(strip.target.at(row, column + offset)));
            }
            fetched = until;
        }
        for k in strip.b_ahead.0..strip.b_ahead.0 + strip.b_ahead.1 {
            (0..lanes * widest).step_by(line).for_each(|offset| prefetch(b.at(k, 0).wrapping_add(offset)));
        }
        // SAFETY: the tile covers no more vectors than the strip has left.
        unsafe {
            match (strip.columns - column).div_ceil(lanes) {
                4.. if const { tile_vectors::<S>() >= 4 } => tile::<S, T, ROWS, 4>(simd, &strip, b, column),
                3.. if const { tile_vectors::<S>() >= 3 } => tile::<S, T, ROWS, 3>(simd, &strip, b, column),
                2.. if const { tile_vectors::<S>() >= 2 } => tile::<S, T, ROWS, 2>(simd, &strip, b, column),
                _ => tile::<S, T, ROWS, 1>(simd, &strip, b, column),
            }
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn tile<S: Simd, T: Sum, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    strip: &Strip<T>,
    b: Matrix<T>,
    column: usize,
) {
    let lanes = Vector::<S, T>::LEN;
    let zero = Vector::<S, T>::splat(simd, T::default());
    let mut chains = [[zero; VECTORS]; ROWS];
    let mut counts = [lanes; VECTORS];
    counts[VECTORS - 1] = strip.columns - column - (VECTORS - 1) * lanes;
    // SAFETY: rows are clamped to the strip's, and the caller vouches for the vectors.
    unsafe {
        if let Some(resume) = strip.resume {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    chains[row][vector] =
                        load_first(simd, resume.at(strip.clamp(row), 0).add(column + vector * lanes), counts[vector]);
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

/// Multiplies a strip whose B has contiguous columns, transposing it in registers. It never resumes a segment.
///
/// # Safety
/// The strip's matrices must be valid.
#[inline(never)]
pub(super) unsafe fn multiply_by_columns<T: Sum>(level: Level, strip: &Strip<T>) {
    // SAFETY: the caller's promise.
    on_level!(level, simd => unsafe { for_rows!(strip.rows, dots::<_, T>(simd, *strip)) });
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn dots<S: Simd, T: Sum, const ROWS: usize>(simd: S, strip: Strip<T>) {
    let lanes = Vector::<S, T>::LEN;
    for column in (0..strip.columns.div_ceil(lanes)).map(|vector| vector * lanes) {
        let (b, columns) = (strip.b.starting_at(0, column), strip.columns - column);
        let mut chains = [Vector::<S, T>::splat(simd, T::default()); ROWS];
        // SAFETY: rows and columns are clamped to the strip's, and k stays below its depth.
        unsafe {
            // Columns a power of two apart share a set of the cache, and a line that two loads split is fetched twice.
            let collides = (b.column_stride.unsigned_abs() * size_of::<T>()).is_multiple_of(COLLIDING_BYTES);
            let mut k = if collides && strip.depth >= 4 * lanes {
                b.pointer.align_offset(lanes * size_of::<T>()) % lanes
            } else {
                0
            };
            if k > 0 {
                advance(&mut chains, &strip, load_square(simd, b.pointer, b.column_stride, columns, lanes), 0, k);
            }
            while k + lanes <= strip.depth {
                let right = match columns >= lanes {
                    true => load_square(simd, b.at(k, 0), b.column_stride, lanes, lanes),
                    false => load_square(simd, b.at(k, 0), b.column_stride, columns, lanes),
                };
                // Short columns are fetched as the one run that the next vector's make.
                if strip.prefetch && b.column_stride.unsigned_abs() <= 2 * AHEAD_BYTES / size_of::<T>() {
                    (0..lanes).for_each(|lane| prefetch(b.at(0, 2 * lanes).wrapping_add((k + lane) * lanes)));
                } else if strip.prefetch {
                    (0..lanes).for_each(|lane| prefetch(b.at(k, lane).wrapping_byte_add(AHEAD_BYTES)));
                }
                advance(&mut chains, &strip, right, k, lanes);
                k += lanes;
            }
            if k < strip.depth {
                let steps = strip.depth - k;
                advance(&mut chains, &strip, load_square(simd, b.at(k, 0), b.column_stride, columns, steps), k, steps);
            }
            for row in 0..ROWS {
                strip.deliver(simd, chains[row], row, column, columns);
            }
        }
    }
}

/// Takes `steps` steps along each chain, from `k`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn advance<S: Simd, T: Sum, const ROWS: usize>(
    chains: &mut [Vector<S, T>; ROWS],
    strip: &Strip<T>,
    right: [Vector<S, T>; MAX_LANES],
    k: usize,
    steps: usize,
) {
    for step in 0..Vector::<S, T>::LEN {
        if step == steps {
            break;
        }
        for row in 0..ROWS {
            // SAFETY: the caller keeps these steps within the strip's depth.
            chains[row] = right[step].mul_add_precise(unsafe { *strip.a.at(strip.clamp(row), k + step) }, chains[row]);
        }
    }
}

/// Sums the first `count` segments of the dot products of `a` with some columns of `b`, one segment in each lane, since
/// so few chains would leave lanes idle. `deliver` takes each column's number and its sums.
///
/// # Safety
/// `count` is from 1 to the number of lanes, and that many whole segments are readable at `a` and in each column.
#[inline(never)]
pub(super) unsafe fn dot_segments<T: Sum>(
    level: Level,
    a: *const T,
    b: Matrix<T>,
    [count, columns]: [usize; 2],
    deliver: &dyn Fn(usize, &[T]),
) {
    /// The square at `k`, while its share of the segments at `next` is fetched in the order that they lie in memory.
    #[inline(always)]
    unsafe fn square<S: Simd, T: Sum>(
        simd: S,
        [first, next]: [*const T; 2],
        k: usize,
        count: usize,
    ) -> [Vector<S, T>; MAX_LANES] {
        let lanes = Vector::<S, T>::LEN;
        (0..lanes * lanes)
            .step_by(LINE_BYTES / size_of::<T>())
            .for_each(|at| prefetch(next.wrapping_add(lanes * k + at)));
        // SAFETY: the caller's promise.
        unsafe {
            match count == lanes {
                true => load_square(simd, first.add(k), SEGMENT as isize, lanes, lanes),
                false => load_square(simd, first.add(k), SEGMENT as isize, count, lanes),
            }
        }
    }

    #[inline(always)]
    unsafe fn on<S: Simd, T: Sum>(
        simd: S,
        a: *const T,
        b: Matrix<T>,
        [count, columns]: [usize; 2],
        deliver: &dyn Fn(usize, &[T]),
    ) {
        let (lanes, mut left) = (Vector::<S, T>::LEN, [const { MaybeUninit::uninit() }; SEGMENT]);
        // SAFETY: the caller's promise, and all of `left` is written first.
        unsafe {
            for k in (0..SEGMENT / lanes).map(|square| square * lanes) {
                let square = square(simd, [a, b.pointer], k, count);
                for step in 0..lanes {
                    left[k + step].write(square[step]);
                }
            }
            for column in 0..columns {
                let next = if column + 1 < columns { b.at(0, column + 1) } else { a.wrapping_add(lanes * SEGMENT) };
                let mut chains = Vector::<S, T>::splat(simd, T::default());
                for k in (0..SEGMENT / lanes).map(|square| square * lanes) {
                    let right = square(simd, [b.at(0, column), next], k, count);
                    for step in 0..lanes {
                        chains = right[step].mul_add_precise(left[k + step].assume_init(), chains);
                    }
                }
                deliver(column, &chains.as_slice()[..count]);
            }
        }
    }
    // SAFETY: the caller's promise.
    on_level!(level, simd => unsafe { on(simd, a, b, [count, columns], deliver) })
}

/// Loads `len` elements from each of `runs` runs that lie `stride` apart, and transposes them. Spare lanes repeat the last.
#[inline(always)]
unsafe fn load_square<S: Simd, T: Sum>(
    simd: S,
    mut source: *const T,
    stride: isize,
    runs: usize,
    len: usize,
) -> [Vector<S, T>; MAX_LANES] {
    let mut square = [Vector::<S, T>::splat(simd, T::default()); MAX_LANES];
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
    for run in 0..Vector::<S, T>::LEN {
        // SAFETY: the pointer stops at the last run, and the caller vouches for each.
        square[run] = unsafe { load_first(simd, source, len) };
        source = source.wrapping_offset(if run + 1 < runs { stride } else { 0 });
    }
    transpose(&mut square);
    square
}

impl<T: Sum> Strip<T> {
    #[inline(always)]
    fn clamp(&self, row: usize) -> usize {
        row.min(self.rows - 1)
    }

    #[inline(always)]
    unsafe fn deliver<S: Simd>(&self, simd: S, chains: Vector<S, T>, row: usize, column: usize, count: usize) {
        if row < self.rows {
            // SAFETY: the target has these lanes, and holds earlier sums when `add` is set.
            unsafe {
                let target = self.target.at(row, 0).add(column);
                let sums = if self.add { load_first::<S, Vector<S, T>>(simd, target, count) + chains } else { chains };
                store_first(sums, target, count);
            }
        }
    }
}
